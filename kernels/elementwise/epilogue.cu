// Finishes a product that cuBLAS computed but could not finish. A thread owns one run of D.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/run_grid.cuh"

namespace gemmd::kernels {
namespace {

template <typename Acc, int N>
__global__ void __launch_bounds__(RunGrid<N>::kThreads)
    EpilogueKernel(const __grid_constant__ ops::Epilogue<Tensor> op, const RunGrid<N> grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](const Run& run) {
    Acc values[N];
    LoadRun(op.product, run, values);
    if constexpr (!std::is_integral_v<Acc>) {
#pragma unroll 1
      for (const Tensor& tensor : op.factors) {
        if (!tensor) continue;
        float factors[N];
        LoadRun<TypeSet{1} << static_cast<int>(DataType::kF32)>(tensor, run, factors);
#pragma unroll
        for (int n = 0; n < N; ++n) values[n] = values[n] * FromReal<Acc>(factors[n]);
      }
    }
    FinishRun(op.arithmetic, op.results, run, values);
  });
}

}  // namespace

cudaError_t Launch(const ops::Epilogue<Tensor>& given, cudaStream_t stream) {
  const auto op = AlongRowsOf(given.results.d, given);
  return WithAccumulator(op.arithmetic.accumulator, [&]<typename Acc>() {
    constexpr int N = kRunLength<Acc>;
    return RunGrid<N>(op.results.d).Launch(EpilogueKernel<Acc, N>, stream, op);
  });
}

}  // namespace gemmd::kernels
