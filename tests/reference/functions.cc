#include "tests/reference/functions.h"

#include <cfloat>
#include <cmath>
#include <stdexcept>

namespace gemmd::test {
namespace {

using enum v1::Function;

bool IsBitwise(v1::Function function) {
  return function == FUNCTION_AND || function == FUNCTION_OR || function == FUNCTION_XOR;
}

// An I64 is rounded on its way into floating-point arithmetic.
Real AsF64(Number x) { return static_cast<double>(x.real()); }

// With the sign of y.
Real Remainder(Real x, Real y) {
  const Real rest = std::fmod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

Real OfReals(v1::Function function, Real x, Real y) {
  switch (function) {
    case FUNCTION_ADD:
      return x + y;
    case FUNCTION_SUBTRACT:
      return x - y;
    case FUNCTION_MULTIPLY:
      return x * y;
    case FUNCTION_DIVIDE:
      return x / y;
    case FUNCTION_SQRT:
      return std::sqrt(x);
    case FUNCTION_EXP:
      return std::exp(x);
    case FUNCTION_EXPM1:
      return std::expm1(x);
    case FUNCTION_LOG:
      return std::log(x);
    case FUNCTION_LOG1P:
      return std::log1p(x);
    case FUNCTION_TANH:
      return std::tanh(x);
    case FUNCTION_SIGMOID:
      return 1 / (1 + std::exp(-x));
    case FUNCTION_ERF:
      return std::erf(x);
    case FUNCTION_SIN:
      return std::sin(x);
    case FUNCTION_COS:
      return std::cos(x);
    case FUNCTION_RSQRT:
      return 1 / std::sqrt(x);
    case FUNCTION_NEGATE:
      return -x;
    case FUNCTION_ABS:
      return std::abs(x);
    case FUNCTION_SIGN:
      return x > 0 ? 1 : x < 0 ? -1 : x;
    case FUNCTION_FLOOR:
      return std::floor(x);
    case FUNCTION_CEIL:
      return std::ceil(x);
    case FUNCTION_ROUND:
      return std::nearbyint(x);
    case FUNCTION_POWER:
      return std::pow(x, y);
    case FUNCTION_FLOOR_DIVIDE: {
      if (y == 0) return x / y;
      const Real rest = std::fmod(x, y);
      return std::nearbyint((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0) ? 1 : 0);
    }
    case FUNCTION_REMAINDER:
      return Remainder(x, y);
    case FUNCTION_MINIMUM:
      return std::isunordered(x, y) ? kNan : std::fmin(x, y);
    case FUNCTION_MAXIMUM:
      return std::isunordered(x, y) ? kNan : std::fmax(x, y);
    case FUNCTION_EQUAL:
      return x == y;
    case FUNCTION_NOT_EQUAL:
      return x != y;
    case FUNCTION_LESS:
      return x < y;
    case FUNCTION_LESS_EQUAL:
      return x <= y;
    case FUNCTION_GREATER:
      return x > y;
    case FUNCTION_GREATER_EQUAL:
      return x >= y;
    case FUNCTION_NOT:
      return x == 0;
    default:
      throw std::invalid_argument(v1::Function_Name(function) + " of real numbers");
  }
}

Number OfComplex(v1::Function function, Number x, Number y) {
  if (function == FUNCTION_NEGATE) return -x;
  if (function == FUNCTION_ADD) return x + y;
  if (function == FUNCTION_SUBTRACT) return x - y;
  return function == FUNCTION_MULTIPLY ? x * y : x / y;
}

uint64_t Power(int64_t x, int64_t y) {
  if (y < 0 && x != 1 && x != -1) return 0;
  uint64_t power = 1;
  for (int bit = 63; bit >= 0; --bit) power *= power * (((y >> bit) & 1) != 0 ? x : 1);
  return power;
}

// The low 64 bits of the exact result.
uint64_t OfIntegers(v1::Function function, int64_t x, int64_t y) {
  const __int128 wide = x;
  switch (function) {
    case FUNCTION_ADD:
      return wide + y;
    case FUNCTION_SUBTRACT:
      return wide - y;
    case FUNCTION_MULTIPLY:
      return wide * y;
    case FUNCTION_NEGATE:
      return -wide;
    case FUNCTION_ABS:
      return x < 0 ? -wide : wide;
    case FUNCTION_POWER:
      return Power(x, y);
    case FUNCTION_FLOOR_DIVIDE:
      return y == 0 ? 0 : (wide - static_cast<int64_t>(Remainder(x, y))) / y;
    case FUNCTION_REMAINDER:
      return y == 0 ? 0 : BitsOf(Remainder(x, y));
    case FUNCTION_AND:
      return x & y;
    case FUNCTION_OR:
      return x | y;
    case FUNCTION_XOR:
      return x ^ y;
    default:
      return BitsOf(OfReals(function, x, y));
  }
}

// In units of the arithmetic's epsilon. A GPU's library is good to 4 units in the last place.
Real ErrorOf(v1::Function function, Type type) {
  if (IsComplex(type)) return 4;
  if (function <= FUNCTION_SQRT || function == FUNCTION_REMAINDER) return 1;
  if (function == FUNCTION_FLOOR_DIVIDE) return 2;
  return function <= FUNCTION_RSQRT || function == FUNCTION_POWER ? 6 : 0;
}

}  // namespace

bool IsBinary(v1::Function function) {
  return function <= FUNCTION_DIVIDE || (function >= FUNCTION_POWER && function != FUNCTION_NOT);
}

bool IsPredicate(v1::Function function) {
  return function >= FUNCTION_EQUAL && function <= FUNCTION_NOT;
}

bool Keeps(v1::Function function, Type type) {
  if (type == kBool) return function >= FUNCTION_MINIMUM;
  if (IsPredicate(function)) return false;
  if (IsComplex(type)) {
    return function <= FUNCTION_DIVIDE || function == FUNCTION_NEGATE || function == FUNCTION_WHERE;
  }
  if (!IsInteger(type)) return !IsBitwise(function);
  return function <= FUNCTION_MULTIPLY || function == FUNCTION_RELU || function >= FUNCTION_NEGATE;
}

Shape Broadcast(Shape x, Shape y) {
  const auto extent = [](int64_t left, int64_t right) { return left == 1 ? right : left; };
  return {extent(x.rows, y.rows), extent(x.cols, y.cols), extent(x.batch, y.batch)};
}

Expected Elementwise(v1::Function function, const Dense& x, const Dense& y, Type type) {
  const Dense& second = IsBinary(function) ? y : x;
  const Real epsilon = Epsilon(x.type, second.type, type);
  if (function >= FUNCTION_RELU && function <= FUNCTION_SILU) {
    return Activate({x},
                    static_cast<v1::Activation>(v1::ACTIVATION_RELU + (function - FUNCTION_RELU)),
                    epsilon, type);
  }
  const Real least_normal = epsilon == FLT_EPSILON ? FLT_MIN : DBL_MIN;
  // Where its exponential overflows, a sigmoid may be zero instead of subnormal.
  const Real floor = function == FUNCTION_SIGMOID ? least_normal : 0;
  Expected want;
  want.values = Exact(type, Broadcast(x.shape, second.shape), [&](At at) -> Number {
    if (IsPredicate(function)) return OfReals(function, x[at].real(), second[at].real());
    if (IsInteger(type) || type == kBool) {
      return Wrap(type, OfIntegers(function, BitsOf(x[at]), BitsOf(second[at])));
    }
    const Number value = IsComplex(type) ? OfComplex(function, x[at], second[at])
                                         : OfReals(function, AsF64(x[at]), AsF64(second[at]));
    want.tolerance.push_back(floor + std::fmax(std::abs(value), least_normal) * epsilon *
                                         ErrorOf(function, type));
    return value;
  });
  return want;
}

}  // namespace gemmd::test
