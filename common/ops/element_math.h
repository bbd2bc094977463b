// What ops do to one element, shared by the kernels and the CPU backend.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "common/tensor/numbers.h"
#include "gemmd/functions.h"

namespace gemmd {

// The standard normal distribution function.
template <typename Real>
GEMMD_INLINE Real NormalCdf(Real x) {
#ifdef __CUDA_ARCH__
  // erfc would take longer than memory does. The tail is t * 2^(p(t) - x^2 / (2 ln 2)), where p is
  // a minimax fit whose error, 1.6e-7 of the result, is below that of rounding x^2.
  if constexpr (std::is_same_v<Real, float>) {
    const float t = __fdividef(1, 1 + 0.375F * fabsf(x));
    float p = 0.197578847F;
    for (const float term : {-1.1425128F, 2.58726311F, -2.70276213F, 1.09343755F, -0.319292247F,
                             0.591437936F, 1.43532372F, -2.74047422F})
      p = p * t + term;
    const float tail = t * exp2f(fmaf(-0.7213475204F * x, x, p));
    return x < 0 ? tail : 1 - tail;
  }
#endif
  return std::erfc(x * Real(-0.7071067811865476)) / 2;
}

template <typename Acc>
GEMMD_INLINE Acc Activate(Activation activation, Acc x) {
  if constexpr (std::is_integral_v<Acc>) {
    if (activation == Activation::kRelu && static_cast<std::make_signed_t<Acc>>(x) < 0) return 0;
  } else if constexpr (std::is_floating_point_v<Acc>) {
    // Both GELUs are written so that they do not cancel for negative x: (1 + tanh(u)) / 2 is the
    // logistic function of 2u, and 1 + erf(u) is erfc(-u).
    if (activation == Activation::kRelu) return x < 0 ? 0 : x;
    if (activation == Activation::kGeluErf) return x * NormalCdf(x);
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
