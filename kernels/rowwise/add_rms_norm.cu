// Residual add and RMS norm.
// Work: a team of threads owns a row and passes over it twice: for the sum of squares, and to
//       write. The row stays in registers if it fits, and otherwise comes again from cache. A thread
//       reads its own elements before it writes them, so either result may be either input.
#include "common/ops/element_math.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/teams.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kRun = 8;
constexpr int kRuns = 4;
constexpr TypeSet kTypes =
    TypesWhere([](DataType type) { return IsWideFloat(type) && type != DataType::kF64; });

using AddRmsNorm = ops::AddRmsNorm<Tensor>;
using Grid = TeamGrid<kRun, kRuns>;

__device__ __forceinline__ void LoadSum(const AddRmsNorm& op, const Run& run,
                                        float (&sum)[kRuns][kRun]) {
  LoadRuns<kTypes>(op.x, run, sum);
  if (!op.residual) return;
  CombineWith<kTypes>(sum, op.residual, run, [](float& x, float residual) { x += residual; });
  WithType<kTypes>(op.x.type, [&]<DataType kType>() {
    ForEachElement(sum, [](float& x, int, int) { x = RoundedTo(kType, x); });
  });
}

__global__ void __maxnreg__(80)
    AddRmsNormKernel(const __grid_constant__ AddRmsNorm op, const Grid grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](const Segment& segment) {
    float values[kRuns][kRun];
    // A thread may have a whole long row to itself, so its turns are added up in F64.
    double squares = 0;
    grid.ForEachTurn(segment, [&](const Run& run, int) {
      LoadSum(op, run, values);
      float part = 0;
      ForEachElement(values, [&](float x, int, int) { part += x * x; });
      squares += part;
    });
    const float total = grid.Join(static_cast<float>(squares), std::plus());
    const float inverse_rms = 1 / sqrtf(total / op.x.cols + op.epsilon);

    grid.ForEachTurn(segment, [&](const Run& run, int) {
      if (!grid.holds()) LoadSum(op, run, values);
      if (op.sum) StoreRuns<kTypes>(op.sum, run, values);
      ForEachElement(values, [&](float& x, int, int) { x *= inverse_rms; });
      if (op.weight) CombineWith<kTypes>(values, op.weight, run, [](float& x, float w) { x *= w; });
      StoreRuns<kTypes>(op.output, run, values);
    });
  });
}

}  // namespace

cudaError_t Launch(const AddRmsNorm& op, cudaStream_t stream) {
  return Grid(op.x, 1, /*turns=*/1).Launch(AddRmsNormKernel, op, stream);
}

}  // namespace gemmd::kernels
