#include "tests/reference/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <stdexcept>

namespace gemmd::test {
namespace {

// A float of at most 16 bits. Codes are without the sign bit.
struct SmallFloat {
  int mantissa_bits;
  int bias;
  uint64_t largest;   // Codes above it are infinity or NaN.
  uint64_t infinity;  // 0: there is none.
  uint64_t overflow;  // What a value beyond the largest becomes.
  uint64_t nan;       // What NaN becomes.
};

SmallFloat FormatOf(Type type) {
  switch (type) {
    case kF16:
      return {10, 15, 0x7BFF, 0x7C00, 0x7C00, 0x7E00};
    case kBf16:
      return {7, 127, 0x7F7F, 0x7F80, 0x7F80, 0x7FC0};
    case kE4m3:
      return {3, 7, 0x7E, 0, 0x7E, 0x7F};
    case kE5m2:
      return {2, 15, 0x7B, 0x7C, 0x7B, 0x7F};
    case kE2m1:
      return {1, 1, 7, 0, 7, 7};
    default:
      throw std::invalid_argument(Name(type) + " is not a small float");
  }
}

Type PartOf(Type type) { return type == kC64 ? kF32 : type == kC128 ? kF64 : type; }

Real Decode(Type type, uint64_t code) {
  if (type == kF64) return std::bit_cast<double>(code);
  if (type == kF32) return std::bit_cast<float>(static_cast<uint32_t>(code));
  if (type == kE8m0) return code == 255 ? kNan : std::ldexp(1.0, static_cast<int>(code) - 127);
  if (IsInteger(type) || type == kBool) return Wrap(type, code);

  const SmallFloat format = FormatOf(type);
  const uint64_t sign_bit = uint64_t{1} << (Bits(type) - 1);
  const double sign = (code & sign_bit) != 0 ? -1 : 1;
  code &= ~sign_bit;
  if (code > format.largest) return code == format.infinity ? sign * kInf : kNan;
  const int exponent = static_cast<int>(code >> format.mantissa_bits);
  const int one = 1 << format.mantissa_bits;
  const double fraction = static_cast<double>(code % one) / one;
  return sign * (exponent == 0 ? std::ldexp(fraction, 1 - format.bias)
                               : std::ldexp(1 + fraction, exponent - format.bias));
}

uint64_t Encode(Type type, Real x) {
  if (type == kF64) return std::bit_cast<uint64_t>(static_cast<double>(x));
  if (type == kF32) return std::bit_cast<uint32_t>(static_cast<float>(x));
  if (type == kE8m0) return std::isnan(x) ? 255 : std::ilogb(x) + 127;
  if (type == kBool) return x != 0 ? 1 : 0;
  if (IsInteger(type)) {
    const Real least = type == kU8 ? 0 : -Largest(type) - 1;
    return std::isnan(x) ? 0 : BitsOf(std::clamp(x, least, Largest(type)));
  }

  const SmallFloat format = FormatOf(type);
  if (std::isnan(x)) return format.nan;
  const uint64_t sign = std::signbit(x) ? uint64_t{1} << (Bits(type) - 1) : 0;
  const double magnitude = std::abs(static_cast<double>(x));
  if (std::isinf(magnitude)) return sign | format.overflow;
  // Codes count the steps up from zero, so a mantissa that rounds up carries into the exponent.
  const int least_exponent = 1 - format.bias;
  const int exponent = std::max(std::ilogb(magnitude), least_exponent);
  const auto steps =
      static_cast<uint64_t>(std::rint(std::ldexp(magnitude, format.mantissa_bits - exponent)));
  const uint64_t code =
      (static_cast<uint64_t>(exponent - least_exponent) << format.mantissa_bits) + steps;
  return sign | (code > format.largest ? format.overflow : code);
}

void CheckIndex(Type type, std::string_view bytes, int64_t index) {
  if (Bytes(type, index + 1) > std::ssize(bytes)) {
    throw std::out_of_range("element " + std::to_string(index) + " of " + Name(type) + " is past " +
                            std::to_string(bytes.size()) + " bytes");
  }
}

}  // namespace

std::string Name(Type type) { return v1::DataType_Name(type).substr(std::strlen("DATA_TYPE_")); }

int Bits(Type type) {
  switch (type) {
    case kE2m1:
      return 4;
    case kF16:
    case kBf16:
    case kI16:
      return 16;
    case kF32:
    case kI32:
      return 32;
    case kF64:
    case kI64:
    case kC64:
      return 64;
    case kC128:
      return 128;
    default:
      return 8;
  }
}

bool IsInteger(Type type) {
  return type == kI8 || type == kI16 || type == kI32 || type == kI64 || type == kU8;
}

bool IsComplex(Type type) { return type == kC64 || type == kC128; }

bool IsFp8(Type type) { return type == kE4m3 || type == kE5m2; }

int64_t Bytes(Type type, int64_t count) { return (count * Bits(type) + 7) / 8; }

Real Largest(Type type) {
  if (type == kF64) return std::numeric_limits<double>::max();
  if (type == kF32) return std::numeric_limits<float>::max();
  if (type == kU8) return 255;
  if (IsInteger(type)) return static_cast<Real>((uint64_t{1} << (Bits(type) - 1)) - 1);
  return Decode(type, FormatOf(type).largest);
}

Number Round(Type type, Number x) {
  const Type part = PartOf(type);
  return {Decode(part, Encode(part, x.real())),
          IsComplex(type) ? Decode(part, Encode(part, x.imag())) : 0};
}

Real Wrap(Type type, uint64_t bits) {
  if (type == kU8 || type == kBool) return static_cast<uint8_t>(bits);
  const int unused = 64 - Bits(type);
  return static_cast<Real>(static_cast<int64_t>(bits << unused) >> unused);
}

Number Load(Type type, std::string_view bytes, int64_t index) {
  CheckIndex(type, bytes, index);
  if (IsComplex(type)) {
    return {Load(PartOf(type), bytes, 2 * index).real(),
            Load(PartOf(type), bytes, 2 * index + 1).real()};
  }
  uint64_t code = 0;
  std::memcpy(&code, &bytes[index * Bits(type) / 8], Bytes(type, 1));
  return Decode(type, type == kE2m1 ? (code >> (4 * (index % 2))) & 15 : code);
}

void Store(Type type, std::string& bytes, int64_t index, Number x) {
  CheckIndex(type, bytes, index);
  if (IsComplex(type)) {
    Store(PartOf(type), bytes, 2 * index, x.real());
    Store(PartOf(type), bytes, 2 * index + 1, x.imag());
    return;
  }
  char* at = &bytes[index * Bits(type) / 8];
  uint64_t code = Encode(type, x.real());
  if (type == kE2m1) code = index % 2 == 0 ? (*at & 0xF0) | code : (*at & 0x0F) | (code << 4);
  std::memcpy(at, &code, Bytes(type, 1));
}

Real Relu(Real x) { return x < 0 ? 0 : x; }

Real GeluTanh(Real x) {
  return x / 2 *
         (1 + std::tanh(std::sqrt(2 / std::numbers::pi_v<Real>) * (x + 0.044715L * x * x * x)));
}

Real GeluErf(Real x) { return x / 2 * (1 + std::erf(x / std::numbers::sqrt2_v<Real>)); }

Real Silu(Real x) { return x / (1 + std::exp(-x)); }

}  // namespace gemmd::test
