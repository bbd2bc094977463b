// The ops that combine or rescale the elements of each row.
#include <algorithm>
#include <limits>
#include <vector>

#include "common/ops/reductions.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/loops.h"

namespace gemmd::server::cpu {
namespace {

// Calls `f(b, i, segment, begin, end)` for each segment of each row.
template <typename F>
void ForEachSegment(const Layout& input, int64_t segments, F&& f) {
  const int64_t length = ops::SegmentLength(input.cols, segments);
  ForEachIndex({.batch = input.batch, .rows = input.rows, .cols = segments},
               [&](int64_t b, int64_t i, int64_t segment) {
                 f(b, i, segment, segment * length, std::min((segment + 1) * length, input.cols));
               });
}

template <typename Real>
Real LoadVisible(const ops::Normalize<Tensor>& op, int64_t b, int64_t i, int64_t j) {
  const Tensor& mask = op.visibility.mask;
  if (j >= op.visibility.Reach(i, op.input.cols)) return -std::numeric_limits<Real>::infinity();
  const Real x = Load<Real>(op.input, b, i, j);
  return mask ? Masked(x, mask.type, Load<Real>(mask, op.visibility.MaskMember(b), i, j)) : x;
}

template <typename Real>
void Normalize(const ops::Normalize<Tensor>& op) {
  ForEachSegment(op.input, 1, [&](int64_t b, int64_t i, int64_t, int64_t, int64_t cols) {
    double sum = 0;
    Real largest = -std::numeric_limits<Real>::infinity();
    for (int64_t j = 0; j < cols; ++j) {
      const Real x = LoadVisible<Real>(op, b, i, j);
      sum += x;
      largest = std::max(largest, x);
    }
    Normalizer<Real> row = {op.normalization};
    row.SetCentre(op, row.centres_on_mean() ? static_cast<Real>(sum / cols) : largest);
    double terms = 0;
    for (int64_t j = 0; j < cols; ++j) terms += row.Term(LoadVisible<Real>(op, b, i, j));
    row.SetSpread(op, static_cast<Real>(terms));
    for (int64_t j = 0; j < cols; ++j) {
      Real y = row.Result(LoadVisible<Real>(op, b, i, j));
      if (op.weight) y *= Load<Real>(op.weight, b, i, j);
      if (op.bias) y += Load<Real>(op.bias, b, i, j);
      Store(op.output, b, i, j, y);
    }
  });
}

}  // namespace

void Run(const ops::Reduce<Tensor>& op) {
  WithWideAccumulator(op.accumulator, [&]<typename Acc>() {
    ForEachSegment(op.input.elements, op.segments(),
                   [&](int64_t b, int64_t i, int64_t segment, int64_t begin, int64_t end) {
                     auto result = Partial<Acc>::OfNothing(op.reduction);
                     for (int64_t j = begin; j < end; ++j) {
                       result = result.Joined(
                           op.reduction,
                           Partial<Acc>::Of(op.reduction, LoadValue<Acc>(op.input, b, i, j), j));
                     }
                     StoreReduced(op, b, i, segment, result);
                   });
  });
}

void Run(const ops::RunningSum<Tensor>& op) {
  WithWideAccumulator(op.accumulator, [&]<typename Acc>() {
    ForEachSegment(op.output, op.segments(),
                   [&](int64_t b, int64_t i, int64_t segment, int64_t begin, int64_t end) {
                     Acc sum = segment > 0 ? Load<Acc>(op.ends, b, i, segment - 1) : Acc{};
                     for (int64_t j = begin; j < end; ++j) {
                       sum = sum + LoadValue<Acc>(op.input, b, i, j);
                       Store(op.output, b, i, j, sum);
                     }
                   });
  });
}

void Run(const ops::Normalize<Tensor>& op) {
  op.accumulator == DataType::kF64 ? Normalize<double>(op) : Normalize<float>(op);
}

}  // namespace gemmd::server::cpu
