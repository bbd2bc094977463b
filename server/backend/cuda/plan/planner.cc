#include "server/backend/cuda/plan/planner.h"

#include <algorithm>
#include <functional>

#include "server/backend/cuda/plan/plan_builder.h"
#include "server/program/tiled_search.h"

namespace gemmd::server {
namespace {

// A plan takes host memory, so it may not be out of all proportion to its request.
constexpr int64_t kSpareSteps = 1 << 16;
constexpr int64_t kStepsPerPart = 16;

// Selection has a fixed cost for each query in each tile. A product that needs much scratch for its
// table is cut up by itself.
constexpr SearchTile kSearchTile = {.scores = 1 << 27, .table_elements = int64_t{1} << 40};

constexpr double kGeneralFlops = 10e12;
constexpr double kSecondsPerTerm = 20e-9;

}  // namespace

void PlanOp(PlanBuilder& plan, Op op) {
  std::visit(Overloaded{[&](const Gemm& gemm) { PlanGemm(plan, gemm); },
                        [&](const GroupedGemm& gemm) { PlanGroupedGemm(plan, gemm); },
                        [&]<typename Kind>(const Kind& kind) {
                          if constexpr (requires { PlanRows(plan, kind); }) {
                            PlanRows(plan, kind);
                          } else {
                            plan.Emit(std::move(op));
                          }
                        }},
             op);
}

Operand InAlignedRows(PlanBuilder& plan, Operand operand, DataType type) {
  const View multiplier = std::exchange(operand.multiplier, {});
  const View elements = operand.elements;
  View rows = elements;
  if (operand.quantized() || elements.type != type || elements.col_stride != 1 ||
      !IsVectorAligned(elements)) {
    rows =
        Slice(plan.Temporary(Layout::RowMajor(
                  type, elements.rows, RoundUp(elements.cols, 128 / BitsOf(type)), elements.batch)),
              {0, elements.rows}, {0, elements.cols});
    plan.Emit(ops::Convert<View>{operand, rows});
  }
  return {.elements = rows, .multiplier = multiplier};
}

absl::StatusOr<std::vector<Launch>> Plan(Dataflow& flow, const GpuTraits& gpu, LtOracle& oracle,
                                         Interrupt interrupt) {
  TileSearches(flow, kSearchTile, std::bind_front(SuitsSearch, gpu));
  int64_t parts = 0;
  for (const Step& step : flow.steps) {
    const auto* grouped = std::get_if<GroupedGemm>(&step.op);
    parts += PartsOf(step.op) + (grouped != nullptr ? std::ssize(grouped->known_offsets) : 0);
  }
  const bool any_shared = std::ranges::any_of(flow.slots, &Slot::on_host);
  PlanBuilder plan(flow, gpu, oracle, interrupt, kSpareSteps + kStepsPerPart * parts);
  for (Step& step : std::exchange(flow.steps, {})) {
    if (plan.Stopped()) break;
    plan.set_origin(step.origin);
    (any_shared ? PlanOnCopies : PlanOp)(plan, std::move(step.op));
  }
  return plan.TakeLaunches();
}

std::string_view FamilyOf(const Op& op, const Launch& launch) {
  using enum Launch::Kernel;
  switch (launch.kernel) {
    case kOurs:
    case kSearch:
      break;
    case kCopy:
      return "copy";
    case kCublasLt:
      return "cublaslt";
    case kCublasBatched:
      return "cublas_batched";
    case kTiny:
      return "tiny_gemm";
    case kMixed:
      return "mixed_gemm";
    case kFewRows:
      return "few_rows_gemm";
    case kSplit:
      return "split_gemm";
    case kGrouped:
      return "grouped_gemm";
    case kWeights:
      return "weights_gemm";
  }
  return NameOf(op);
}

// The kernel has no tensor cores, works in whole tiles, and one block walks a tile's whole k.
double LeastSecondsOf(const Op& op, const Launch& launch) {
  const std::optional<GemmWork> work = GemmWorkOf(op, kGeneralTile);
  if (!work || launch.kernel != Launch::Kernel::kOurs) return 0;
  int64_t depth = 0;
  if (const auto* grouped = std::get_if<GroupedGemm>(&op)) {
    depth = grouped->rows.a.elements.cols;
  } else {
    depth = std::ranges::max(std::get<Gemm>(op).products, {}, &Product::k).k();
  }
  return std::max(work->flops / kGeneralFlops, static_cast<double>(depth) * kSecondsPerTerm);
}

}  // namespace gemmd::server
