// Finishes a product that cuBLAS computed but could not finish. A thread owns some runs of D.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/run_grid.cuh"

namespace gemmd::kernels {
namespace {

constexpr TypeSet kF32 = TypeSet{1} << static_cast<int>(DataType::kF32);
constexpr TypeSet kCommonSums = kF32 | TypeSet{1} << static_cast<int>(DataType::kI32);

template <typename Acc, int N, int R>
__global__ void __launch_bounds__(RunGrid<N>::kThreads)
    EpilogueKernel(const __grid_constant__ ops::Epilogue<Tensor> op, const RunGrid<N, R> grid) {
  constexpr TypeSet kAll = ~TypeSet{0};
  AwaitEarlierKernels();
  grid.ForEach([&](const Run& run) {
    Acc values[R][N];
    LoadRuns<(R > 1 ? kCommonSums : kAll)>(op.product, run, values);
    if constexpr (!std::is_integral_v<Acc>) {
#pragma unroll 1
      for (const Tensor& tensor : op.factors) {
        if (!tensor) continue;
        float factors[R][N];
        LoadRuns<kF32>(tensor, run, factors);
        ForEachElement(values, [&](Acc& x, int r, int n) { x = x * FromReal<Acc>(factors[r][n]); });
      }
    }
    FinishRuns<(R > 1 ? kCommonFloats : kAll)>(op.arithmetic, op.results, run, values);
  });
}

}  // namespace

cudaError_t Launch(const ops::Epilogue<Tensor>& given, cudaStream_t stream) {
  const auto op = AlongRowsOf(given.results.d, given);
  const auto& [c, bias, d, pre_activation] = op.results;
  const auto& factors = op.factors;
  auto launch = [&]<typename Acc, int N, int R>() {
    return RunGrid<N, R>(op.results.d).Launch(EpilogueKernel<Acc, N, R>, stream, op);
  };
  if (op.arithmetic.accumulator == DataType::kF32 && AreAllIn<kCommonSums>({op.product}) &&
      AreAllIn<kCommonFloats>(
          {c, bias, d, pre_activation, op.arithmetic.alpha.matrix, op.arithmetic.beta.matrix})) {
    return WithRunsOrPairsFor<16>(
        {op.product, factors[0], factors[1], factors[2], factors[3], c, bias, d, pre_activation},
        [&]<int N, int R>() { return launch.template operator()<float, N, R>(); });
  }
  return WithAccumulator(op.arithmetic.accumulator, [&]<typename Acc>() {
    return launch.template operator()<Acc, kRunLength<Acc>, 1>();
  });
}

}  // namespace gemmd::kernels
