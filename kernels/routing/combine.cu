// Adds up each token's weighted products. A thread owns one run of the output and takes its terms
// in order, so the bits do not depend on how the launch is scheduled.
#include "common/ops/routing.h"
#include "gemmd/kernels/routing.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/run_grid.cuh"

namespace gemmd::kernels {
namespace {

template <typename Acc, int N>
__global__ void __launch_bounds__(RunGrid<N>::kThreads)
    CombineKernel(const __grid_constant__ ops::Combine<Tensor> op, const RunGrid<N> grid) {
  AwaitEarlierKernels();
  if (IsSet(op.skip)) return;
  grid.ForEach([&](const Run& run) {
    Acc sums[N] = {};
    ForEachTerm<Acc>(op, run.i, [&](int64_t row, Acc weight) {
      Acc terms[N];
      LoadRun<kTypesOfWidth<8 * sizeof(Acc)>>(op.terms, Run{0, row, run.j, run.step}, terms);
#pragma unroll
      for (int n = 0; n < N; ++n) sums[n] = sums[n] + weight * terms[n];
    });
    StoreRun(op.output, run, sums);
  });
}

}  // namespace

cudaError_t Launch(const ops::Combine<Tensor>& op, cudaStream_t stream) {
  return WithAccumulator(op.accumulator, [&]<typename Acc>() {
    constexpr int N = kRunLength<Acc>;
    return RunGrid<N>(op.output).Launch(CombineKernel<Acc, N>, stream, op);
  });
}

}  // namespace gemmd::kernels
