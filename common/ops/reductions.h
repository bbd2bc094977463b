// The arithmetic of ops::Reduce and ops::Normalize, shared by the kernels and the CPU backend.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "common/tensor/elements.h"

namespace gemmd {

// Calls `f.template operator()<Acc>()` for F64, I64 or C128. Host only.
template <typename F>
decltype(auto) WithWideAccumulator(DataType type, F&& f) {
  if (type == DataType::kI64) return f.template operator()<uint64_t>();
  if (type == DataType::kC128) return f.template operator()<ComplexOf<double>>();
  return f.template operator()<double>();
}

// The reduction of some elements of a row. Partials can be joined in any order.
template <typename Acc>
struct Partial {
  static constexpr int64_t kNoColumn = std::numeric_limits<int64_t>::max();

  Acc value;
  int64_t column;  // Of the first extreme.

  GEMMD_INLINE static Partial OfNothing(Reduction reduction) {
    const bool one = reduction == Reduction::kProduct || reduction == Reduction::kAll;
    return {FromReal<Acc>(one), kNoColumn};
  }

  GEMMD_INLINE static Partial Of(Reduction reduction, Acc x, int64_t j) {
    if (reduction == Reduction::kSumOfSquares) return {x * x, j};
    const bool logical = reduction == Reduction::kAny || reduction == Reduction::kAll;
    return {logical ? FromReal<Acc>(!(x == Acc{})) : x, j};
  }

  GEMMD_INLINE Partial Joined(Reduction reduction, const Partial& other) const {
    if (reduction == Reduction::kProduct || reduction == Reduction::kAll)
      return {Times(other.value), column};
    if constexpr (!kIsComplex<Acc>) {
      if (reduction == Reduction::kAny) return {value == 0 ? other.value : value, column};
      if (reduction == Reduction::kMaximum || reduction == Reduction::kMinimum)
        return Beats(other, reduction == Reduction::kMaximum) ? *this : other;
    }
    return {value + other.value, column};
  }

 private:
  // A complex 1 would turn an infinite part of the other factor into NaN.
  GEMMD_INLINE Acc Times(Acc factor) const {
    if (kIsComplex<Acc> && value == FromReal<Acc>(1)) return factor;
    return kIsComplex<Acc> && factor == FromReal<Acc>(1) ? value : value * factor;
  }

  // NaN beats every number, and the earlier column wins a tie.
  GEMMD_INLINE bool Beats(const Partial& other, bool largest) const {
    const auto a = AsNumber(value);
    const auto b = AsNumber(other.value);
    if (column == kNoColumn || other.column == kNoColumn || a == b || (a != a && b != b))
      return column < other.column;
    return a != a || (largest ? a > b : a < b);
  }
};

template <typename Acc>
GEMMD_INLINE void StoreReduced(const ops::Reduce<Tensor>& op, int64_t b, int64_t i, int64_t segment,
                               Partial<Acc> result) {
  if constexpr (!std::is_integral_v<Acc>) {
    if (op.reduction == Reduction::kMean) result.value = result.value / FromReal<Acc>(op.count);
  }
  if (op.output) Store(op.output, b, i, segment, result.value);
  if (!op.indices) return;
  const uint64_t index = op.labels ? Load<uint64_t>(op.labels, b, i, result.column) : result.column;
  Store(op.indices, b, i, segment, index);
}

// A score of attention, once `mask` of the given type is applied.
template <typename Real>
GEMMD_INLINE Real Masked(Real score, DataType type, Real mask) {
  if (type != DataType::kU8) return score + mask;
  return mask != 0 ? score : -std::numeric_limits<Real>::infinity();
}

// A row is normalized in three passes: to find its centre, which is its mean or its largest
// element; to add up the terms of its spread; and to write it.
template <typename Real>
struct Normalizer {
  Normalization kind;
  Real centre = 0;
  Real spread = 0;

  GEMMD_INLINE bool centres_on_mean() const { return kind == Normalization::kLayer; }

  GEMMD_INLINE Real Term(Real x) const {
    return centres_on_mean() ? (x - centre) * (x - centre) : std::exp(x - centre);
  }

  GEMMD_INLINE void SetSpread(const ops::Normalize<Tensor>& op, Real terms) {
    if (centres_on_mean()) {
      spread = 1 / std::sqrt(terms / op.input.cols + static_cast<Real>(op.epsilon));
    } else if (kind == Normalization::kLogSoftmax) {
      spread = std::log(terms);
    } else {
      spread = terms == 0 ? 0 : 1 / terms;
    }
  }

  // Where attention sees nothing, every term is then 0 rather than NaN.
  GEMMD_INLINE void SetCentre(const ops::Normalize<Tensor>& op, Real value) {
    const bool sees_nothing =
        op.visibility.attends && value == -std::numeric_limits<Real>::infinity();
    centre = sees_nothing ? 0 : value;
  }

  // Before the weight and the bias.
  GEMMD_INLINE Real Result(Real x) const {
    if (kind == Normalization::kLogSoftmax) return x - centre - spread;
    return (centres_on_mean() ? x - centre : Term(x)) * spread;
  }
};

}  // namespace gemmd
