// What ops do to one element, shared by the kernels and the CPU backend.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "common/tensor/numbers.h"
#include "gemmd/functions.h"

namespace gemmd {

template <typename Acc>
GEMMD_INLINE Acc Activate(Activation activation, Acc x) {
  if constexpr (std::is_integral_v<Acc>) {
    if (activation == Activation::kRelu && static_cast<std::make_signed_t<Acc>>(x) < 0) return 0;
  } else if constexpr (std::is_floating_point_v<Acc>) {
    // Both GELUs are written so that they do not cancel for negative x: (1 + tanh(u)) / 2 is the
    // logistic function of 2u, and 1 + erf(u) is erfc(-u).
    if (activation == Activation::kRelu) return x < 0 ? 0 : x;
    if (activation == Activation::kGeluErf) return x / 2 * std::erfc(x * Acc(-0.7071067811865476));
    if (activation == Activation::kSilu || activation == Activation::kGeluTanh) {
      const Acc u = activation == Activation::kSilu
                        ? x
                        : Acc(1.5957691216057308) * x * (1 + Acc(0.044715) * x * x);
      return x / (1 + std::exp(-u));
    }
  }
  return x;
}

// coefficient * x by the rules of BLAS: 0 drops x even if it is NaN, and 1 leaves it as it is even
// if one part of it is infinite.
template <typename Acc>
GEMMD_INLINE Acc Weighted(Acc coefficient, Acc x) {
  if (coefficient == Acc{}) return Acc{};
  if (kIsComplex<Acc> && coefficient == FromReal<Acc>(1)) return x;
  return coefficient * x;
}

// `x` as it would be after storing it as F32, F16 or BF16.
GEMMD_INLINE float RoundedTo(DataType type, float x) {
  using enum DataType;
  if (type == kF16) return Decode<float, kF16>(Encode<kF16>(x));
  return type == kBF16 ? Decode<float, kBF16>(Encode<kBF16>(x)) : x;
}

}  // namespace gemmd
