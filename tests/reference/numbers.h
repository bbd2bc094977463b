// The API's number formats, written from their definitions. Like the rest of this folder, it
// shares no code with the server, so that the two cannot be wrong in the same way.
#pragma once

#include <complex>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "gemmd/v1/matrix.pb.h"

namespace gemmd::test {

// Holds every element of every type exactly, and has 11 bits more than F64.
using Real = long double;
using Number = std::complex<Real>;
static_assert(std::numeric_limits<Real>::digits >= 64);

inline constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();
inline constexpr Real kInf = std::numeric_limits<Real>::infinity();

using Type = v1::DataType;
inline constexpr Type kNoType = v1::DATA_TYPE_UNSPECIFIED;
inline constexpr Type kF64 = v1::DATA_TYPE_F64;
inline constexpr Type kF32 = v1::DATA_TYPE_F32;
inline constexpr Type kF16 = v1::DATA_TYPE_F16;
inline constexpr Type kBf16 = v1::DATA_TYPE_BF16;
inline constexpr Type kE4m3 = v1::DATA_TYPE_F8_E4M3;
inline constexpr Type kE5m2 = v1::DATA_TYPE_F8_E5M2;
inline constexpr Type kE8m0 = v1::DATA_TYPE_F8_E8M0;
inline constexpr Type kE2m1 = v1::DATA_TYPE_F4_E2M1;
inline constexpr Type kI8 = v1::DATA_TYPE_I8;
inline constexpr Type kI16 = v1::DATA_TYPE_I16;
inline constexpr Type kI32 = v1::DATA_TYPE_I32;
inline constexpr Type kI64 = v1::DATA_TYPE_I64;
inline constexpr Type kU8 = v1::DATA_TYPE_U8;
inline constexpr Type kC64 = v1::DATA_TYPE_C64;
inline constexpr Type kC128 = v1::DATA_TYPE_C128;
inline constexpr Type kBool = v1::DATA_TYPE_BOOL;

// Such as "F32".
std::string Name(Type type);
int Bits(Type type);
bool IsInteger(Type type);
bool IsComplex(Type type);
bool IsFp8(Type type);

// The bytes that `count` packed elements take.
int64_t Bytes(Type type, int64_t count);

// The largest finite value of a real type.
Real Largest(Type type);

// The value of `type` that `x` becomes. Floats round to nearest even, and FP8 and FP4 saturate.
// Integers drop the fraction and saturate, NaN becoming 0. E8M0 takes only its own values. BOOL is
// 1 for all but zero.
Number Round(Type type, Number x);

// The integer of `type` with the low bits of `bits`.
Real Wrap(Type type, uint64_t bits);

// The two's complement of an integer.
inline uint64_t BitsOf(Number integer) { return static_cast<int64_t>(integer.real()); }

// Element `index` of a packed array. Both throw if it is out of range.
Number Load(Type type, std::string_view bytes, int64_t index);
void Store(Type type, std::string& bytes, int64_t index, Number x);

// The activation of a real number.
Real Relu(Real x);
Real GeluTanh(Real x);
Real GeluErf(Real x);
Real Silu(Real x);

}  // namespace gemmd::test
