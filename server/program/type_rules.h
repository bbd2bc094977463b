// The types that results have when a request does not say.
#pragma once

#include <algorithm>

#include "gemmd/ops.h"
#include "server/program/view.h"

namespace gemmd::server {

// Whether arithmetic can store its result as `type`. Narrower floats come only from quantizing.
constexpr bool IsResultType(DataType type) {
  return IsWideFloat(type) || IsInteger(type) || IsComplex(type);
}

// Whether values of `type` can enter arithmetic in `accumulator` without changing their kind.
constexpr bool CanEnter(DataType type, DataType accumulator) {
  return IsInteger(accumulator) ? IsInteger(type) : IsComplex(accumulator) || !IsComplex(type);
}

// Whether arithmetic in `accumulator` can store its result as `type`.
constexpr bool CanLeave(DataType accumulator, DataType type) {
  return IsResultType(type) && IsInteger(type) == IsInteger(accumulator) &&
         IsComplex(type) == IsComplex(accumulator);
}

// The narrowest result type that holds both.
constexpr DataType Promote(DataType a, DataType b) {
  if (BitsOf(a) < BitsOf(b)) std::swap(a, b);
  if (IsInteger(a) && IsInteger(b)) return a == b || BitsOf(a) > 8 ? a : DataType::kI16;
  if (IsWideFloat(a) && (a == b || BitsOf(b) <= 8)) return a;
  return ops::AccumulatorFor({a, b, DataType::kF32});
}

// The same where either may be boolean, which gives way to any other type.
constexpr DataType PromoteWithBooleans(DataType a, DataType b) {
  if (a == DataType::kBool) return b == a ? a : Promote(b, b);
  return Promote(a, b == DataType::kBool ? a : b);
}

// The type that an operand counts as: whatever its elements, a quantized one is a narrow float.
inline DataType ValueType(const Operand& operand) {
  return operand.quantized() ? DataType::kF8E4M3 : operand.elements.type;
}

constexpr DataType ProductType(DataType a, DataType b) {
  const bool bytes = IsInteger(a) && IsInteger(b) && std::max(BitsOf(a), BitsOf(b)) == 8;
  return bytes ? DataType::kI32 : Promote(a, b);
}

}  // namespace gemmd::server
