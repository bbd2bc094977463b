// output = function(x, y). A thread owns one run of the output and reads its inputs before it
// writes, so the output may be one of them.
#include "common/ops/element_math.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/runs.cuh"

namespace gemmd::kernels {
namespace {

template <typename Acc, int N>
__global__ void __launch_bounds__(RunGrid<N>::kThreads)
    ElementwiseKernel(const __grid_constant__ ops::Elementwise<Tensor> op, const RunGrid<N> grid) {
  grid.ForEach([&](const Run& run) {
    Acc x[N];
    Acc y[N] = {};
    LoadRun(op.x, run, x);
    if (op.y) LoadRun(op.y, run, y);
#pragma unroll
    for (int n = 0; n < N; ++n) x[n] = Apply(op.function, x[n], y[n]);
    StoreRun<kResultTypes<Acc>>(op.output, run, x);
  });
}

}  // namespace

cudaError_t Launch(const ops::Elementwise<Tensor>& given, cudaStream_t stream) {
  const auto op = AlongRowsOf(given.output, given);
  return WithAccumulator(op.accumulator, [&]<typename Acc>() {
    constexpr int N = kRunLength<Acc>;
    const RunGrid<N> grid(op.output);
    return LaunchBlocks(ElementwiseKernel<Acc, N>, grid.blocks(), grid.kThreads, stream, op, grid);
  });
}

}  // namespace gemmd::kernels
