#include "server/backend/cuda/plan/lt_method.h"

namespace gemmd::server {
namespace {

using Scaling = LtMethod::Scaling;

bool HasLineScales(const Operand& m) { return m.recipe == Recipe::kPerLine && !m.columnwise; }
bool HasBlockScales(const Operand& m) {
  return m.recipe == Recipe::kBlock2d || (m.recipe == Recipe::kBlock1d && !m.columnwise);
}
Scaling PlainScaling(const Operand& m) {
  return IsUniform(m.recipe) || HasLineScales(m) ? Scaling::kAfter : Scaling::kBefore;
}

// Whether a 16-bit float holds every value that would reach the tensor cores. An MX value has few
// bits but F32's range; an NVFP4 value has six bits and lies within 2^-10 and 2688; a product with
// an F32 scale has all 24.
bool ExactIn(DataType type, const Operand& m) {
  if (PlainScaling(m) == Scaling::kBefore) {
    return m.recipe == Recipe::kNvfp4 || (HasByteScales(m.recipe) && type == DataType::kBF16);
  }
  if (m.elements.type == DataType::kF8E8M0) return type == DataType::kBF16;
  return m.elements.type == type || BitsOf(m.elements.type) <= 8;
}

LtMethod FloatMethod(const ops::Arithmetic<View>& arithmetic, const Operand& a, const Operand& b) {
  using enum DataType;
  auto in = [&](DataType type, Precision precision) {
    return LtMethod{
        {type, PlainScaling(a)}, {type, PlainScaling(b)}, arithmetic.accumulator, precision};
  };
  if (arithmetic.accumulator != kF32) return in(arithmetic.accumulator, arithmetic.precision);
  for (const DataType type : {kBF16, kF16}) {
    if (ExactIn(type, a) && ExactIn(type, b)) return in(type, Precision::kFull);
  }
  // TF32 has the mantissa of the one and the exponent of the other.
  auto short_float = [](const Operand& m) { return ExactIn(kBF16, m) || ExactIn(kF16, m); };
  return in(kF32, short_float(a) && short_float(b) ? Precision::kTf32 : arithmetic.precision);
}

}  // namespace

absl::InlinedVector<LtMethod, 3> MethodsFor(const ops::Arithmetic<View>& arithmetic,
                                            const Operand& a, const Operand& b,
                                            const GpuTraits& gpu) {
  using enum DataType;
  absl::InlinedVector<LtMethod, 3> methods;
  const DataType a_type = a.elements.type;
  const DataType b_type = b.elements.type;
  auto add_narrow = [&](Scaling scaling, DataType accumulator) {
    methods.push_back(
        {{a_type, scaling}, {b_type, scaling}, accumulator, Precision::kFull, /*narrow=*/true});
  };
  const bool scales_after =
      PlainScaling(a) == Scaling::kAfter && PlainScaling(b) == Scaling::kAfter;

  if (IsFp8(a_type) && IsFp8(b_type) && arithmetic.accumulator == kF32 && gpu.capability >= 89) {
    const bool native =
        (HasLineScales(a) && HasLineScales(b)) || (HasBlockScales(a) && HasBlockScales(b));
    if (native && gpu.capability == 90) add_narrow(Scaling::kNative, kF32);
    if (scales_after) add_narrow(Scaling::kAfter, kF32);
  }
  if (a_type == kI8 && b_type == kI8 && scales_after && !IsComplex(arithmetic.accumulator))
    add_narrow(Scaling::kAfter, kI32);
  if (!IsInteger(arithmetic.accumulator)) methods.push_back(FloatMethod(arithmetic, a, b));
  return methods;
}

}  // namespace gemmd::server
