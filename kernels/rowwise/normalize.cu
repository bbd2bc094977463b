// Softmax and layer norm.
// Work: a team of threads owns a row and passes over it three times, the later two from cache. A
//       thread reads its own elements before it writes them, so the output may be the input.
#include <limits>

#include "common/ops/reductions.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/teams.cuh"

namespace gemmd::kernels {
namespace {

using Normalize = ops::Normalize<Tensor>;

template <typename Real, int N>
__device__ __forceinline__ void LoadVisible(const Normalize& op, const Run& run, Real (&x)[N]) {
  LoadRun<kWideFloats>(op.input, run, x);
  const ops::Visibility<Tensor>& visibility = op.visibility;
  if (!visibility.attends) return;
  if (visibility.mask) {
    Real mask[N];
    LoadRun<kWideFloats | kBooleans>(visibility.mask,
                                     Run{visibility.MaskMember(run.b), run.i, run.j}, mask);
#pragma unroll
    for (int n = 0; n < N; ++n) x[n] = Masked(x[n], visibility.mask.type, mask[n]);
  }
  const int64_t reach = visibility.Reach(run.i, op.input.cols);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (run.j + n >= reach) x[n] = -std::numeric_limits<Real>::infinity();
  }
}

template <typename Real, int N>
__global__ void __launch_bounds__(TeamGrid<N>::kThreads)
    NormalizeKernel(const __grid_constant__ Normalize op, const TeamGrid<N> grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](const Segment& segment) {
    Normalizer<Real> row = {op.normalization};
    // A thread may have a whole long row to itself, so its runs are added up in F64.
    auto pass = [&](Real start, auto term, auto join) {
      double joined = start;
      grid.ForEachRun(segment, [&](const Run& run, int count) {
        Real x[N];
        LoadVisible(op, run, x);
        Real part = start;
#pragma unroll
        for (int n = 0; n < N; ++n) {
          if (n < count) part = join(part, term(x[n]));
        }
        joined = join(joined, static_cast<double>(part));
      });
      return grid.Join(joined, join);
    };
    auto itself = [](Real x) { return x; };
    auto add = [](auto a, auto b) { return a + b; };
    auto larger = [](auto a, auto b) { return std::fmax(a, b); };
    row.SetCentre(op, row.centres_on_mean()
                          ? pass(0, itself, add) / op.input.cols
                          : pass(-std::numeric_limits<Real>::infinity(), itself, larger));
    row.SetSpread(op, pass(0, [&](Real x) { return row.Term(x); }, add));

    grid.ForEachRun(segment, [&](const Run& run, int) {
      Real x[N];
      Real other[N];
      LoadVisible(op, run, x);
#pragma unroll
      for (int n = 0; n < N; ++n) x[n] = row.Result(x[n]);
      if (op.weight) {
        LoadRun<kWideFloats>(op.weight, run, other);
#pragma unroll
        for (int n = 0; n < N; ++n) x[n] *= other[n];
      }
      if (op.bias) {
        LoadRun<kWideFloats>(op.bias, run, other);
#pragma unroll
        for (int n = 0; n < N; ++n) x[n] += other[n];
      }
      StoreRun<kWideFloats>(op.output, run, x);
    });
  });
}

template <typename Real>
cudaError_t LaunchIn(const Normalize& op, cudaStream_t stream) {
  constexpr int N = kRunLength<Real>;
  const TeamGrid<N> grid(op.input, 1);
  return LaunchBlocks<Start::kEarly>(NormalizeKernel<Real, N>, grid.blocks(), grid.kThreads, stream,
                                     op, grid);
}

}  // namespace

cudaError_t Launch(const Normalize& op, cudaStream_t stream) {
  return op.accumulator == DataType::kF64 ? LaunchIn<double>(op, stream)
                                          : LaunchIn<float>(op, stream);
}

}  // namespace gemmd::kernels
