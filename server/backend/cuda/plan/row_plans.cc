// A row is the work of one thread block at most, so a few long rows are first worked on in
// segments, until the GPU is busy. Other ops on rows need a pass or memory of their own.
#include <algorithm>

#include "gemmd/kernels/matrix_ops.h"
#include "gemmd/kernels/search.h"
#include "server/backend/cuda/plan/plan_builder.h"

namespace gemmd::server {
namespace {

// The least length of a segment, and how many a multiprocessor needs at once.
struct Sharing {
  int64_t least_length;
  int64_t per_multiprocessor;
};
constexpr Sharing kBlockEach = {16384, 4};
constexpr Sharing kThreadEach = {64, 1024};

// On less, writing and reading all scores takes less time than the stages of a Search do.
constexpr int64_t kLeastSearchRows = 1 << 15;
constexpr double kLeastSearchScores = 1 << 21;
// More would keep the GPU for over a tenth of a second, while tiles can be cancelled.
constexpr double kMostSearchScores = 0x1p36;
constexpr double kMostSearchWork = 35e12;

int64_t SegmentsFor(const PlanBuilder& plan, const View& input, Sharing sharing) {
  return std::min(
      input.cols / sharing.least_length,
      sharing.per_multiprocessor * plan.gpu().multiprocessors / (input.batch * input.rows));
}

int64_t SegmentsFor(const PlanBuilder& plan, const View& input) {
  return SegmentsFor(plan, input, ops::WalksAcrossRows(input) ? kThreadEach : kBlockEach);
}

View ForEachRow(PlanBuilder& plan, const View& input, DataType type, int64_t cols) {
  return plan.Temporary(Layout::RowMajor(type, input.rows, cols, input.batch));
}

}  // namespace

void PlanRows(PlanBuilder& plan, ops::TopK<View> op) {
  const View input = op.input;
  // A segment leaves at most an eighth of its elements.
  const int64_t segments = SegmentsFor(plan, input, {std::max<int64_t>(8192, 8 * op.k()), 8});
  if (segments <= 1) return plan.Emit(op);
  ops::TopK<View> first = op;
  first.first_index = 0;
  first.segments = segments;
  first.scores = ForEachRow(plan, input, input.type, segments * op.k());
  first.indices = ForEachRow(plan, input, DataType::kI64, segments * op.k());
  plan.Emit(first);
  PlanRows(plan,
           ops::TopK<View>{first.scores, first.indices, op.scores, op.indices, op.first_index});
}

void PlanRows(PlanBuilder& plan, ops::Reduce<View> op) {
  const View input = op.input.elements;
  if (const int64_t most = SegmentsFor(plan, input); most > 1) {
    // An empty segment would have no extreme.
    const int64_t segments = CeilDiv(input.cols, ops::SegmentLength(input.cols, most));
    ops::Reduce<View> first = op;
    if (op.reduction == Reduction::kMean) first.reduction = Reduction::kSum;
    if (op.reduction == Reduction::kSumOfSquares) op.reduction = Reduction::kSum;
    first.output = ForEachRow(plan, input, op.accumulator, segments);
    if (op.indices) op.labels = first.indices = ForEachRow(plan, input, DataType::kI64, segments);
    op.input = {first.output};
    plan.Emit(first);
  }
  plan.Emit(op);
}

void PlanRows(PlanBuilder& plan, ops::RunningSum<View> op) {
  const View input = op.input.elements;
  if (const int64_t segments = SegmentsFor(plan, input); segments > 1) {
    const View sums = ForEachRow(plan, input, op.accumulator, segments);
    op.ends = ForEachRow(plan, input, op.accumulator, segments);
    plan.Emit(ops::Reduce<View>{.accumulator = op.accumulator, .input = op.input, .output = sums});
    plan.Emit(ops::RunningSum<View>{op.accumulator, {sums}, {}, op.ends});
  }
  plan.Emit(op);
}

void PlanRows(PlanBuilder& plan, ops::Scatter<View> op) {
  if (const View& indices = op.indices; indices.rows > 1) {
    op.winners = plan.Temporary(Layout::RowMajor(DataType::kI64, op.output.rows,
                                                 indices.col_stride != 0 ? indices.cols : 1,
                                                 indices.batch_stride != 0 ? indices.batch : 1));
    if (op.winners.batch == 1) op.winners.batch_stride = 0;
    if (op.winners.cols == 1) op.winners.col_stride = 0;
  }
  plan.Emit(op);
}

void PlanRows(PlanBuilder& plan, ops::Quantize<View> op) {
  if (!kernels::QuantizeTakes(op.Map(Unplaced))) {
    const View lines = op.output.columnwise ? Transposed(op.input) : op.input;
    const ScaleShape shape = ScaleShapeOf(op.output.recipe, lines.rows, lines.cols);
    op.amax =
        plan.Temporary(Layout::RowMajor(DataType::kF32, shape.lines, shape.blocks, lines.batch));
    if (!op.amax.empty()) plan.Emit(ops::Amax<View>{op.output.recipe, lines, op.amax});
  }
  plan.Emit(op);
}

void PlanRows(PlanBuilder& plan, const ops::Search<View>& op) {
  plan.Emit(op, {.kernel = Launch::Kernel::kSearch,
                 .workspace_bytes = kernels::SearchWorkspaceBytes(op.Map(Unplaced))});
}

bool SuitsSearch(const GpuTraits& gpu, const ops::Search<View>& op) {
  const double scores = static_cast<double>(op.queries.rows) * op.table.cols;
  return gpu.capability == 90 && op.table.cols >= kLeastSearchRows &&
         scores >= kLeastSearchScores && scores <= kMostSearchScores &&
         scores * op.table.rows <= kMostSearchWork && kernels::SearchTakes(op.Map(Unplaced));
}

}  // namespace gemmd::server
