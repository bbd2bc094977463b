// Conversions between stored elements and the types that arithmetic is done in. Host and device.
//
// An accumulator ("Acc") is float, double, ComplexOf<float>, ComplexOf<double>, or, so that
// overflow wraps, uint32_t or uint64_t holding a two's-complement integer.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "gemmd/data_type.h"

#ifdef __CUDACC__
#define GEMMD_INLINE __host__ __device__ __forceinline__
#else
#define GEMMD_INLINE inline
#endif

namespace gemmd {

template <typename Real>
struct alignas(2 * sizeof(Real)) ComplexOf {
  using value_type = Real;
  Real re;
  Real im;

  friend GEMMD_INLINE ComplexOf operator+(ComplexOf a, ComplexOf b) {
    return {a.re + b.re, a.im + b.im};
  }
  friend GEMMD_INLINE ComplexOf operator-(ComplexOf a, ComplexOf b) {
    return {a.re - b.re, a.im - b.im};
  }
  friend GEMMD_INLINE ComplexOf operator*(ComplexOf a, ComplexOf b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  // Divides through by b's larger part first, so that |b|^2 never overflows.
  friend GEMMD_INLINE ComplexOf operator/(ComplexOf a, ComplexOf b) {
    if (b.im == 0) return {a.re / b.re, a.im / b.re};
    if (std::fabs(b.re) < std::fabs(b.im)) {
      a = {a.im, -a.re};
      b = {b.im, -b.re};
    }
    const Real ratio = b.im / b.re;
    const Real norm = b.re + b.im * ratio;
    return {(a.re + a.im * ratio) / norm, (a.im - a.re * ratio) / norm};
  }
  friend GEMMD_INLINE bool operator==(ComplexOf a, ComplexOf b) {
    return a.re == b.re && a.im == b.im;
  }
};

template <typename Acc>
inline constexpr bool kIsComplex = std::is_class_v<Acc>;

template <typename Acc>
GEMMD_INLINE Acc Conjugate(Acc x) {
  if constexpr (kIsComplex<Acc>) x.im = -x.im;
  return x;
}

// A real accumulator as a type that compares and divides as its value does.
template <typename Acc>
GEMMD_INLINE auto AsNumber(Acc x) {
  if constexpr (std::is_integral_v<Acc>) {
    return static_cast<std::make_signed_t<Acc>>(x);
  } else {
    return x;
  }
}

template <typename Acc, typename Number>
GEMMD_INLINE Acc FromReal(Number x) {
  if constexpr (kIsComplex<Acc>) {
    return {static_cast<typename Acc::value_type>(x), 0};
  } else {
    return static_cast<Acc>(x);
  }
}

// The bits of one element. An E2M1 element is held in the low half of a byte.
template <int kBits>
using RawOf = std::conditional_t<
    kBits <= 8, uint8_t,
    std::conditional_t<
        kBits == 16, uint16_t,
        std::conditional_t<kBits == 32, uint32_t,
                           std::conditional_t<kBits == 64, uint64_t, ComplexOf<double>>>>>;

template <DataType kType>
using IntegerOf =
    std::conditional_t<kType == DataType::kU8, uint8_t, std::make_signed_t<RawOf<BitsOf(kType)>>>;

GEMMD_INLINE float DecodeE8M0(uint8_t code) {
  if (code == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return code == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{code} << 23);
}

// CUDA's E2M1 casts go through double before Blackwell, too slowly for a memory-bound kernel.
GEMMD_INLINE float DecodeE2M1(uint8_t code) {
  // Under an F32's lowest exponent bits the code means the same, subnormals included, but 2^126
  // times smaller.
  return std::bit_cast<float>((code & 8U) << 28 | (code & 7U) << 22) * 0x1p126F;
}
// The code's low three bits follow the least of three straight lines. From 2^23 on, a float's last
// place is 1, so each sum rounds as E2M1 does. NaN becomes 6.
GEMMD_INLINE uint32_t MagnitudeAsE2M1(float x) {
  constexpr float kOffset = 0x1p23F;
  const float a = std::fabs(x) < 6 ? std::fabs(x) : 6;
  auto line = [a](float slope, float start) {
    return std::bit_cast<uint32_t>(a * slope + (kOffset + start));
  };
  return std::min({line(2, 0), line(1, 2), line(0.5F, 4)}) - std::bit_cast<uint32_t>(kOffset);
}
// In the top bit.
GEMMD_INLINE uint32_t SignAsE2M1(float x) { return std::bit_cast<uint32_t>(x < 6 ? x : 6); }
GEMMD_INLINE uint8_t EncodeE2M1(float x) { return MagnitudeAsE2M1(x) | (SignAsE2M1(x) >> 28 & 8); }

// A float that rounds to any narrower format as `x` itself would: truncated, with a sticky last
// bit.
GEMMD_INLINE float RoundToOdd(float x) { return x; }
GEMMD_INLINE float RoundToOdd(double x) {
  const auto nearest = static_cast<float>(x);
  if (nearest == x || x != x) return nearest;
  const uint32_t bits = std::bit_cast<uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(x));
  return std::bit_cast<float>(bits | 1);
}

template <typename Acc>
constexpr bool CanDecode(DataType type) {
  return std::is_integral_v<Acc> ? IsInteger(type) : kIsComplex<Acc> || !IsComplex(type);
}

template <typename Acc>
constexpr bool CanEncode(DataType type) {
  if (std::is_integral_v<Acc>) return IsInteger(type);
  return kIsComplex<Acc> == IsComplex(type);
}

template <typename Acc, DataType kType>
GEMMD_INLINE Acc Decode(RawOf<BitsOf(kType)> raw) {
  using enum DataType;
  if constexpr (IsComplex(kType)) {
    using Real = typename Acc::value_type;
    const auto z = std::bit_cast<ComplexOf<std::conditional_t<kType == kC64, float, double>>>(raw);
    return {static_cast<Real>(z.re), static_cast<Real>(z.im)};
  } else if constexpr (IsInteger(kType)) {
    return FromReal<Acc>(static_cast<IntegerOf<kType>>(raw));
  } else if constexpr (kType == kF64) {
    return FromReal<Acc>(std::bit_cast<double>(raw));
  } else if constexpr (kType == kF32) {
    return FromReal<Acc>(std::bit_cast<float>(raw));
  } else if constexpr (kType == kF16) {
    return FromReal<Acc>(__half2float(__ushort_as_half(raw)));
  } else if constexpr (kType == kBF16) {
    return FromReal<Acc>(std::bit_cast<float>(uint32_t{raw} << 16));
  } else if constexpr (IsFp8(kType)) {
    return FromReal<Acc>(
        __half2float(__nv_cvt_fp8_to_halfraw(raw, kType == kF8E4M3 ? __NV_E4M3 : __NV_E5M2)));
  } else {
    return FromReal<Acc>(kType == kF8E8M0 ? DecodeE8M0(raw) : DecodeE2M1(raw));
  }
}

// Floats round to nearest even, and FP8 and FP4 saturate. E8M0 keeps the exponent. A float becomes
// an integer by truncating and saturating, NaN becoming 0; an integer wraps.
template <DataType kType, typename Acc>
GEMMD_INLINE RawOf<BitsOf(kType)> Encode(Acc x) {
  using enum DataType;
  using Raw = RawOf<BitsOf(kType)>;
  if constexpr (IsComplex(kType)) {
    using Real = std::conditional_t<kType == kC64, float, double>;
    return std::bit_cast<Raw>(ComplexOf<Real>{static_cast<Real>(x.re), static_cast<Real>(x.im)});
  } else if constexpr (std::is_integral_v<Acc>) {
    return static_cast<Raw>(static_cast<std::make_signed_t<Acc>>(x));
  } else if constexpr (IsInteger(kType)) {
    using Limits = std::numeric_limits<IntegerOf<kType>>;
    if (x >= static_cast<Acc>(Limits::max())) return Limits::max();
    if (x <= static_cast<Acc>(Limits::min())) return static_cast<Raw>(Limits::min());
    return x != x ? 0 : static_cast<Raw>(static_cast<IntegerOf<kType>>(x));
  } else if constexpr (kType == kF64) {
    return std::bit_cast<Raw>(static_cast<double>(x));
  } else if constexpr (kType == kF32) {
    return std::bit_cast<Raw>(static_cast<float>(x));
  } else if constexpr (kType == kF16) {
    return __half_as_ushort(__float2half_rn(RoundToOdd(x)));
  } else if constexpr (kType == kBF16) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(RoundToOdd(x)));
  } else if constexpr (IsFp8(kType)) {
    return __nv_cvt_float_to_fp8(RoundToOdd(x), __NV_SATFINITE,
                                 kType == kF8E4M3 ? __NV_E4M3 : __NV_E5M2);
  } else if constexpr (kType == kF8E8M0) {
    return static_cast<Raw>(std::bit_cast<uint32_t>(static_cast<float>(x)) >> 23);
  } else {
    return EncodeE2M1(RoundToOdd(x));
  }
}

// A set of types that is known when compiling, so that code is made only for those. None has kBool,
// which is read and written as its StoredType.
using TypeSet = uint32_t;

template <typename Predicate>
constexpr TypeSet TypesWhere(Predicate predicate) {
  TypeSet set = 0;
  for (int t = 1; t <= static_cast<int>(DataType::kC128); ++t) {
    set |= TypeSet{predicate(static_cast<DataType>(t))} << t;
  }
  return set;
}

template <typename Acc>
inline constexpr TypeSet kDecodable = TypesWhere(CanDecode<Acc>);
template <typename Acc>
inline constexpr TypeSet kEncodable = TypesWhere(CanEncode<Acc>);
template <int kBits>
inline constexpr TypeSet kTypesOfWidth = TypesWhere([](DataType t) { return BitsOf(t) == kBits; });
inline constexpr TypeSet kBooleans = TypeSet{1} << static_cast<int>(StoredType(DataType::kBool));
inline constexpr TypeSet kWideFloats = TypesWhere(IsWideFloat);
// What the elements of a quantized matrix can be.
inline constexpr TypeSet kQuantizedTypes =
    TypesWhere([](DataType t) { return IsFp8(t) || t == DataType::kF4E2M1 || t == DataType::kI8; });

// Calls `f.template operator()<type>()`. `type` must be in `kSet`.
template <TypeSet kSet, typename F>
GEMMD_INLINE void WithType(DataType type, F&& f) {
  constexpr auto kFirst = static_cast<DataType>(std::countr_zero(kSet));
  constexpr TypeSet kRest = kSet & (kSet - 1);
  if constexpr (kRest != 0) {
    if (type != kFirst) return WithType<kRest>(type, f);
  }
  f.template operator()<kFirst>();
}

// Calls `f.template operator()<type>()` for every type of `kSet`. Host only.
template <TypeSet kSet, typename F>
void ForEachType(F&& f) {
  if constexpr (kSet != 0) {
    f.template operator()<static_cast<DataType>(std::countr_zero(kSet))>();
    ForEachType<kSet&(kSet - 1)>(f);
  }
}

// Calls `f.template operator()<Acc>()` for a result of AccumulatorFor. Host only.
template <typename F>
decltype(auto) WithAccumulator(DataType type, F&& f) {
  if (type == DataType::kI32) return f.template operator()<uint32_t>();
  if (type == DataType::kI64) return f.template operator()<uint64_t>();
  if (type == DataType::kC64) return f.template operator()<ComplexOf<float>>();
  if (type == DataType::kC128) return f.template operator()<ComplexOf<double>>();
  if (type == DataType::kF64) return f.template operator()<double>();
  return f.template operator()<float>();
}

}  // namespace gemmd
