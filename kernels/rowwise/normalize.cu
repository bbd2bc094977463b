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

template <typename Real, int R, int N>
__device__ __forceinline__ void LoadVisible(const Normalize& op, const Run& run, Real (&x)[R][N]) {
  LoadRuns<kWideFloats>(op.input, run, x);
  const ops::Visibility<Tensor>& visibility = op.visibility;
  if (!visibility.attends) return;
  if (visibility.mask) {
    Run in_mask = run;
    in_mask.b = visibility.MaskMember(run.b);
    CombineWith<kWideFloats | kBooleans>(x, visibility.mask, in_mask, [&](Real& score, Real mask) {
      score = Masked(score, visibility.mask.type, mask);
    });
  }
  Pad(x, run, run.Before(visibility.Reach(run.i, op.input.cols)), Real{kHidden<Real>});
}

template <typename Real, bool kLayer, int N, int R>
__global__ void __maxnreg__(80)
    NormalizeKernel(const __grid_constant__ Normalize op, const TeamGrid<N, R> grid) {
  enum { kCentre, kSpread, kWrite };
  AwaitEarlierKernels();
  grid.ForEach([&](const Segment& segment) {
    Normalizer<Real> row = {kLayer ? Normalization::kLayer : op.normalization};
    if (!kLayer && row.centres_on_mean()) __builtin_unreachable();
    Real x[R][N];
    // Not unrolled, so that the loads appear once.
#pragma unroll 1
    for (int pass = kCentre; pass <= kWrite; ++pass) {
      const bool adds = kLayer || pass != kCentre;
      auto join = [adds](double a, double b) { return adds ? a + b : std::fmax(a, b); };
      // A thread may have a whole long row to itself, so its turns are added up in F64.
      double joined = adds ? 0 : kHidden<double>;
      grid.ForEachTurn(segment, [&](const Run& run, int left) {
        const bool loads = pass == kCentre || !grid.holds();
        if (loads) LoadVisible(op, run, x);
        if (pass != kWrite) Pad(x, run, left, kLayer ? row.centre : Real{kHidden<Real>});
        // A softmax keeps its terms in place of its elements.
        const bool keeps_terms = row.kind == Normalization::kSoftmax;
        Real part = adds ? 0 : kHidden<Real>;
        if (pass == kCentre) {
          ForEachElement(x, [&](Real e, int, int) { part = kLayer ? part + e : std::fmax(part, e); });
        } else if (pass == kSpread || (keeps_terms && loads)) {
#pragma unroll
          for (int r = 0; r < R; ++r) {
            if (run.Offset(r, 0) >= left) continue;
#pragma unroll
            for (Real& e : x[r]) {
              const Real term = row.Term(e);
              part += term;
              if (keeps_terms) e = term;
            }
          }
        }
        joined = join(joined, part);
        if (pass != kWrite) return;

        if (keeps_terms) {
          ForEachElement(x, [&](Real& e, int, int) { e *= row.spread; });
        } else {
          if (!kLayer && row.kind != Normalization::kLogSoftmax) __builtin_unreachable();
          ForEachElement(x, [&](Real& e, int, int) { e = row.Result(e); });
        }
        if (op.weight) CombineWith<kWideFloats>(x, op.weight, run, [](Real& e, Real w) { e *= w; });
        if (op.bias) CombineWith<kWideFloats>(x, op.bias, run, [](Real& e, Real b) { e += b; });
        StoreRuns<kWideFloats>(op.output, run, x);
      });
      if (pass == kWrite) break;
      joined = grid.Join(joined, join);
      if (pass == kCentre) row.SetCentre(op, kLayer ? joined / op.input.cols : joined);
      if (pass == kSpread) row.SetSpread(op, joined);
    }
  });
}

template <typename Real>
cudaError_t LaunchIn(const Normalize& op, cudaStream_t stream) {
  constexpr int N = kRunLength<Real>, R = kRunsOf<Real, 4>;
  return TeamGrid<N, R>(op.input, 1, /*turns=*/1)
      .Launch(op.normalization == Normalization::kLayer ? NormalizeKernel<Real, true, N, R>
                                                        : NormalizeKernel<Real, false, N, R>,
              op, stream);
}

}  // namespace

cudaError_t Launch(const Normalize& op, cudaStream_t stream) {
  return op.accumulator == DataType::kF64 ? LaunchIn<double>(op, stream)
                                          : LaunchIn<float>(op, stream);
}

}  // namespace gemmd::kernels
