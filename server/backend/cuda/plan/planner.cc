#include "server/backend/cuda/plan/planner.h"

#include <algorithm>

#include "server/backend/cuda/plan/plan_builder.h"
#include "server/program/tiled_search.h"

namespace gemmd::server {
namespace {

// A long row is searched in segments of at least this length, until the GPU is busy.
constexpr int64_t kLeastSegment = 16384;

// A row is one thread block's work, so a few long rows are first searched in segments.
void PlanTopK(PlanBuilder& plan, ops::TopK<View> op) {
  const View input = op.input;
  const int64_t segments = std::min(input.cols / kLeastSegment,
                                    4 * plan.gpu().multiprocessors / (input.batch * input.rows));
  if (segments > 1) {
    ops::TopK<View> first = {.input = input, .labels = op.labels, .segments = segments};
    op.input = first.scores =
        plan.Temporary(Layout::RowMajor(input.type, input.rows, segments * op.k(), input.batch));
    op.labels = first.indices = plan.Temporary(
        Layout::RowMajor(DataType::kI64, input.rows, segments * op.k(), input.batch));
    plan.Emit(first);
  }
  plan.Emit(op);
}

}  // namespace

void PlanOp(PlanBuilder& plan, Op op) {
  if (const auto* gemm = std::get_if<Gemm>(&op)) {
    PlanGemm(plan, *gemm);
  } else if (const auto* grouped = std::get_if<GroupedGemm>(&op)) {
    PlanGroupedGemm(plan, *grouped);
  } else if (const auto* search = std::get_if<ops::TopK<View>>(&op)) {
    PlanTopK(plan, *search);
  } else {
    plan.Emit(std::move(op));
  }
}

std::vector<Launch> Plan(Program& program, const GpuTraits& gpu, LtOracle& oracle) {
  TileSearches(program);
  const bool any_shared = std::ranges::any_of(
      program.slots, [](const Slot& slot) { return slot.memory && slot.memory->on_host(); });
  PlanBuilder plan(program, gpu, oracle);
  for (Step& step : std::exchange(program.steps, {})) {
    plan.set_origin(step.origin);
    (any_shared ? PlanOnCopies : PlanOp)(plan, std::move(step.op));
  }
  return plan.TakeLaunches();
}

}  // namespace gemmd::server
