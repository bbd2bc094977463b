// The functions of ops::Elementwise, shared by the kernels and the CPU backend.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/ops/element_math.h"

// For code that is too long to repeat for each element of a run.
#ifdef __CUDACC__
#define GEMMD_OUTLINE __host__ __device__ __noinline__
#else
#define GEMMD_OUTLINE
#endif

namespace gemmd {
namespace detail {

template <typename Acc>
GEMMD_OUTLINE Acc IntegerPower(Acc x, Acc y) {
  if (AsNumber(y) < 0 && AsNumber(x) != 1 && AsNumber(x) != -1) return 0;
  Acc power = 1;
  for (; y != 0; y >>= 1, x *= x) {
    if (y & 1) power *= x;
  }
  return power;
}

// The quotient rounded down, or what it leaves.
template <typename Acc>
GEMMD_OUTLINE Acc DivideDown(Acc x, Acc y, bool remainder) {
  if constexpr (std::is_integral_v<Acc>) {
    if (y == 0) return 0;
    if (AsNumber(y) == -1) return remainder ? 0 : 0 - x;  // Dividing the least integer would trap.
    const auto rest = AsNumber(x) % AsNumber(y);
    const bool too_high = rest != 0 && (rest < 0) != (AsNumber(y) < 0);
    return remainder ? rest + (too_high ? y : 0) : AsNumber(x) / AsNumber(y) - too_high;
  } else {
    // floor(x / y) would be wrong where the division rounds up to a whole number. fmod is exact.
    const Acc rest = std::fmod(x, y);
    if (y == 0) return remainder ? rest : x / y;
    const bool too_high = rest != 0 && (rest < 0) != (y < 0);
    if (remainder) return rest == 0 ? std::copysign(rest, y) : rest + (too_high ? y : 0);
    const Acc quotient = std::rint((x - rest) / y) - too_high;
    return quotient == 0 ? std::copysign(quotient, x / y) : quotient;
  }
}

// The same. Where a float holds the quotient exactly, one multiply-add does the work of fmod.
template <typename Acc>
GEMMD_INLINE Acc QuicklyDivideDown(Acc x, Acc y, bool remainder) {
  if constexpr (!std::is_integral_v<Acc>) {
    const Acc quotient = std::floor(x / y);
    // Rounded once, so its sign is right.
    const Acc rest = std::fma(-quotient, y, x);
    if (std::fabs(quotient) < Acc(0x1p22) && std::isfinite(rest) &&
        (rest == 0 || (rest < 0) == (y < 0)))
      return remainder ? std::copysign(rest, y) : quotient;
  }
  return DivideDown(x, y, remainder);
}

template <typename Real>
GEMMD_OUTLINE Real LongFunction(Function function, Real x, Real y) {
  if (function == Function::kSin) return std::sin(x);
  return function == Function::kCos ? std::cos(x) : std::pow(x, y);
}

template <typename Acc>
GEMMD_INLINE Acc ApplyToIntegers(Function function, Acc x, Acc y) {
  using enum Function;
  if (function == kAbs) return AsNumber(x) < 0 ? 0 - x : x;
  if (function == kPower) return IntegerPower(x, y);
  if (function == kAnd) return x & y;
  if (function == kOr) return x | y;
  if (function == kXor) return x ^ y;
  return Activate(InfoOf(function).activation, x);  // And rounding changes nothing.
}

template <typename Real>
GEMMD_INLINE Real ApplyToFloats(Function function, Real x, Real y) {
  using enum Function;
  if (function == kSqrt) return std::sqrt(x);
#ifdef __CUDA_ARCH__
  if (function == kRsqrt) return ::rsqrt(x);
#endif
  if (function == kRsqrt) return 1 / std::sqrt(x);
  if (function == kExp) return std::exp(x);
  if (function == kExpm1) return std::expm1(x);
  if (function == kLog) return std::log(x);
  if (function == kLog1p) return std::log1p(x);
  if (function == kTanh) return std::tanh(x);
  if (function == kSigmoid) return 1 / (1 + std::exp(-x));
  if (function == kErf) return std::erf(x);
  if (function == kAbs) return std::fabs(x);
  if (function == kFloor) return std::floor(x);
  if (function == kCeil) return std::ceil(x);
  if (function == kRound) return std::rint(x);
#ifdef __CUDA_ARCH__
  // Below this the compiler can leave out the long way of reducing the argument.
  if ((function == kSin || function == kCos) && sizeof(Real) == 4 && std::fabs(x) < 105615)
    return function == kSin ? std::sin(x) : std::cos(x);
#endif
  if (function == kSin || function == kCos || function == kPower)
    return LongFunction(function, x, y);
  return Activate(InfoOf(function).activation, x);
}

template <typename Acc>
GEMMD_INLINE Acc ApplyToReals(Function function, Acc x, Acc y) {
  using enum Function;
  const auto a = AsNumber(x);
  const auto b = AsNumber(y);
  if (function == kNegate) return -x;
  if (function == kSign) return a > 0 ? 1 : a < 0 ? Acc{} - 1 : a == 0 ? 0 : x;
  if (function == kMinimum) return a < b || a != a ? x : y;
  if (function == kMaximum) return a > b || a != a ? x : y;
  if (function == kEqual) return a == b;
  if (function == kNotEqual) return a != b;
  if (function == kLess) return a < b;
  if (function == kLessEqual) return a <= b;
  if (function == kGreater) return a > b;
  if (function == kGreaterEqual) return a >= b;
  if (function == kNot) return a == 0;
  if (function == kFloorDivide || function == kRemainder)
    return QuicklyDivideDown(x, y, function == kRemainder);
  if constexpr (std::is_integral_v<Acc>) {
    return ApplyToIntegers(function, x, y);
  } else {
    return ApplyToFloats(function, x, y);
  }
}

}  // namespace detail

// `y` is ignored by functions of one argument, and `condition` by all but kWhere.
template <typename Acc>
GEMMD_INLINE Acc Apply(Function function, Acc x, Acc y, bool condition = false) {
  using enum Function;
  if (function == kAdd) return x + y;
  if (function == kSubtract) return x - y;
  if (function == kMultiply) return x * y;
  if (function == kWhere) return condition ? x : y;
  if constexpr (!std::is_integral_v<Acc>) {
    if (function == kDivide) return x / y;
  }
  if constexpr (kIsComplex<Acc>) {
    return {-x.re, -x.im};  // No other function takes them.
  } else {
    return detail::ApplyToReals(function, x, y);
  }
}

}  // namespace gemmd
