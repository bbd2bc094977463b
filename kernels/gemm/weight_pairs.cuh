// Decodes 8-bit and 4-bit weights into pairs of 16-bit floats, in registers. Every step is exact.
#pragma once

#include "gemmd/recipe.h"
#include "kernels/device/halves.cuh"

namespace gemmd::kernels {

// NVFP4 scales take as much of an E2M1 code's shrinkage as they can without overflowing, which
// saves a multiplication. Sums of such weights are still to be multiplied by this.
constexpr float SumFactor(DataType type, Recipe recipe) {
  return recipe != Recipe::kNvfp4 ? 1 : type == DataType::kF16 ? 0x1p7F : 0x1p8F;
}

// The lower or upper two of the four 8-bit values in `word`.
template <DataType kType, DataType kElement>
__device__ __forceinline__ uint32_t PairFromBytes(uint32_t word, bool upper) {
  __half2 pair;
  if constexpr (kElement == DataType::kF8E4M3) {
    pair = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(word >> 16 * upper), __NV_E4M3);
  } else if constexpr (kElement == DataType::kF8E5M2) {
    reinterpret_cast<uint32_t&>(pair) = __byte_perm(word, 0, upper ? 0x3424 : 0x1404);
  } else {
    // From 1024 on, F16's mantissa counts in ones.
    reinterpret_cast<uint32_t&>(pair) =
        __byte_perm(word ^ 0x80808080, 0x64, upper ? 0x4342 : 0x4140);
    pair -= __float2half2_rn(1024 + 128);
  }
  if constexpr (kType == DataType::kF16) return BitsOfPair(pair);
  const float2 wide = __half22float2(pair);
  return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
}

// Under a type's lowest exponent bits an E2M1 code means the same but this many times smaller.
template <DataType kType>
inline constexpr float kE2M1Shrinkage = kType == DataType::kF16 ? 0x1p14F : 0x1p126F;

// Elements `index` and `index + 4` of the eight E2M1 values in `word`, divided by kE2M1Shrinkage.
template <DataType kType>
__device__ __forceinline__ uint32_t ShrunkPairFromE2M1(uint32_t word, int index) {
  if constexpr (kType == DataType::kF16) {
    word >>= 4 * index;
    return (word & 0x00080008) << 12 | (word & 0x00070007) << 9;
  } else {
    // One multiplication makes both copies of the code: that for the sign and that for the rest.
    const int shift = index % 2 * 4;
    return (word >> index / 2 * 8 & 0x000F000F << shift) * (0x1040 >> shift) & 0x81C081C0;
  }
}

// An E8M0 scale in both halves of a pair of BF16.
__device__ __forceinline__ uint32_t PairFromE8M0(uint32_t code) {
  const bool special = ((code + 1) & 0xFE) == 0;  // 2^-127 or NaN.
  return code * 0x00800080 | (special ? 0x00400040 : 0);
}

// The `pair`-th two of up to 32 adjacent weights, which lie in `word`. Of 8-bit weights they are
// neighbours, and of 4-bit ones four apart. `scale` holds the 32 weights' one or two byte scales.
// kRecipe is kNone if they have F32 scales or none.
template <DataType kType, DataType kElement, Recipe kRecipe>
__device__ __forceinline__ uint32_t WeightPair(uint32_t word, uint32_t scale, int pair) {
  if constexpr (!HasFp4Elements(kRecipe)) {
    const uint32_t values = PairFromBytes<kType, kElement>(word, pair % 2);
    if constexpr (kRecipe == Recipe::kNone) return values;
    return MultiplyPairs<kType>(values, PairFromE8M0(scale));
  } else {
    const uint32_t shrunk = ShrunkPairFromE2M1<kType>(word, pair % 4);
    constexpr float kGrowth = kE2M1Shrinkage<kType> / SumFactor(kType, kRecipe);
    const uint32_t growth = PackPair<kType>(kGrowth, kGrowth);
    if constexpr (kRecipe == Recipe::kMxfp4)
      return MultiplyPairs<kType>(MultiplyPairs<kType>(shrunk, growth), PairFromE8M0(scale));
    const uint32_t both = MultiplyPairs<kType>(
        PairFromBytes<kType, DataType::kF8E4M3>(scale & 0x7F7F, false), growth);
    return MultiplyPairs<kType>(shrunk, __byte_perm(both, 0, pair < 8 ? 0x1010 : 0x3232));
  }
}

}  // namespace gemmd::kernels
