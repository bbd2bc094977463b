// Residual add and RMS norm.
// Work: a team of threads owns a row and passes over it twice: for the sum of squares, and to
//       write. The row stays in registers if it fits, and otherwise comes again from cache. A
//       thread reads its own elements before it writes them, so either result may be either input.
#include "common/ops/element_math.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/teams.cuh"

namespace gemmd::kernels {
namespace {

using AddRmsNorm = ops::AddRmsNorm<Tensor>;

template <int N, int R>
__global__ void __launch_bounds__(TeamGrid<N>::kMostThreads)
    AddRmsNormKernel(const __grid_constant__ AddRmsNorm op, const TeamGrid<N, R> grid) {
  AwaitEarlierKernels();
  const Segment segment = grid.segment();
  float sums[R][N];
  auto load = [&](const Run& run) {
    LoadRuns<kCommonFloats>(op.x, run, sums);
    if (!op.residual) return;
    CombineWith<kCommonFloats>(sums, op.residual, run, [](float& x, float y) { x += y; });
    WithType<kCommonFloats>(op.x.type, [&]<DataType kType>() {
      ForEachElement(sums, [](float& x, int, int) { x = RoundedTo(kType, x); });
    });
  };
  // A thread may have a whole long row to itself, and its turns are then added up in F64.
  std::conditional_t<R == 1, double, float> squares = 0;
  grid.Pass(segment, /*first=*/true, load, [&](const Run&, int) {
    float part = 0;
    ForEachElement(sums, [&](float x, int, int) { part += x * x; });
    squares += part;
  });
  const float total = grid.Join(static_cast<float>(squares), std::plus());
  const float inverse_rms = 1 / sqrtf(total / op.x.cols + op.epsilon);

  grid.Pass(segment, /*first=*/false, load, [&](const Run& run, int) {
    if (op.sum) StoreRuns<kCommonFloats>(op.sum, run, sums);
    ForEachElement(sums, [&](float& x, int, int) { x *= inverse_rms; });
    if (op.weight)
      CombineWith<kCommonFloats>(sums, op.weight, run, [](float& x, float w) { x *= w; });
    StoreRuns<kCommonFloats>(op.output, run, sums);
  });
}

}  // namespace

cudaError_t Launch(const AddRmsNorm& op, cudaStream_t stream) {
  return WithFormForPasses<8>({op.x, op.residual, op.weight, op.output, op.sum},
                              [&]<int N, int R>() {
                                return TeamGrid<N, R>(op.x, 1, /*turns=*/R > 1 ? 1 : 2)
                                    .Launch(AddRmsNormKernel<N, R>, stream, op);
                              });
}

}  // namespace gemmd::kernels
