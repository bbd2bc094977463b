// Softmax and layer norm.
// Work: a team of threads owns a row and passes over it three times. The row stays in registers
//       if it fits, and otherwise comes again from cache. A thread reads its own elements before it
//       writes them, so the output may be the input.
#include <limits>

#include "common/ops/reductions.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/teams.cuh"

namespace gemmd::kernels {
namespace {

using Normalize = ops::Normalize<Tensor>;

template <typename Real>
constexpr Real kHidden = -std::numeric_limits<Real>::infinity();

template <TypeSet kTypes, typename Real, int R, int N>
__device__ __forceinline__ void LoadVisible(const Normalize& op, const Run& run, Real (&x)[R][N]) {
  LoadRuns<kTypes>(op.input, run, x);
  const ops::Visibility<Tensor>& visibility = op.visibility;
  if (visibility.attends && visibility.mask) {
    Run in_mask = run;
    in_mask.b = visibility.MaskMember(run.b);
    CombineWith<kTypes | kBooleans>(x, visibility.mask, in_mask, [&](Real& score, Real mask) {
      score = Masked(score, visibility.mask.type, mask);
    });
  }
  const int64_t reach = visibility.attends ? visibility.Reach(run.i, op.input.cols) : op.input.cols;
  Pad(x, run, run.Before(reach), Real{kHidden<Real>});
}

template <typename Real, Normalization kKind, int N, int R>
__global__ void __launch_bounds__(TeamGrid<N>::kMostThreads)
    NormalizeKernel(const __grid_constant__ Normalize op, const TeamGrid<N, R> grid) {
  constexpr TypeSet kTypes = R > 1 ? kCommonFloats : kWideFloats;
  constexpr bool kLayer = kKind == Normalization::kLayer;
  // A softmax that holds its row keeps the terms in place of the elements.
  constexpr bool kKeepsTerms = R > 1 && kKind == Normalization::kSoftmax;
  // A thread may have a whole long row to itself, and its turns are then added up in F64.
  using Total = std::conditional_t<R == 1, double, Real>;
  AwaitEarlierKernels();
  const Segment segment = grid.segment();
  Normalizer<Real> row = {kKind};
  Real x[R][N];
  auto load = [&](const Run& run) {
    kLayer ? LoadRuns<kTypes>(op.input, run, x) : LoadVisible<kTypes>(op, run, x);
  };
  auto add = [](auto a, auto b) { return a + b; };
  auto centre_of = [](auto a, auto b) { return kLayer ? a + b : std::fmax(a, b); };

  constexpr Real kNothing = kLayer ? 0 : kHidden<Real>;
  Total centre = kNothing;
  grid.Pass(segment, /*first=*/true, load, [&](const Run&, int) {
    Real part = kNothing;
    ForEachElement(x, [&](Real e, int, int) { part = centre_of(part, e); });
    centre = centre_of(centre, Total{part});
  });
  centre = grid.Join(centre, centre_of);
  row.SetCentre(op, kLayer ? centre / op.input.cols : centre);

  Total terms = 0;
  grid.Pass(segment, /*first=*/false, load, [&](const Run& run, int left) {
    if (kLayer) Pad(x, run, left, row.centre);
    Real part = 0;
    ForEachElement(x, [&](Real& e, int, int) {
      const Real term = row.Term(e);
      part += term;
      if (kKeepsTerms) e = term;
    });
    terms += part;
  });
  row.SetSpread(op, grid.Join(terms, add));

  grid.Pass(segment, /*first=*/false, load, [&](const Run& run, int) {
    ForEachElement(x, [&](Real& e, int, int) { e = kKeepsTerms ? e * row.spread : row.Result(e); });
    if (op.weight) CombineWith<kTypes>(x, op.weight, run, [](Real& e, Real w) { e *= w; });
    if (op.bias) CombineWith<kTypes>(x, op.bias, run, [](Real& e, Real b) { e += b; });
    StoreRuns<kTypes>(op.output, run, x);
  });
}

template <typename Real, int N, int R>
cudaError_t LaunchForm(const Normalize& op, cudaStream_t stream) {
  using enum Normalization;
  const auto kernel = op.normalization == kLayer     ? NormalizeKernel<Real, kLayer, N, R>
                      : op.normalization == kSoftmax ? NormalizeKernel<Real, kSoftmax, N, R>
                                                     : NormalizeKernel<Real, kLogSoftmax, N, R>;
  return TeamGrid<N, R>(op.input, 1, /*turns=*/R > 1 ? 1 : 2).Launch(kernel, stream, op);
}

}  // namespace

cudaError_t Launch(const Normalize& op, cudaStream_t stream) {
  if (op.accumulator == DataType::kF64)
    return LaunchForm<double, kRunLength<double>, 1>(op, stream);
  return WithFormForPasses<kRunLength<float>>(
      {op.input, op.output, op.weight, op.bias, op.visibility.mask},
      [&]<int N, int R>() { return LaunchForm<float, N, R>(op, stream); });
}

}  // namespace gemmd::kernels
