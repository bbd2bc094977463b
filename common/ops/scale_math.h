// How scales are chosen, bit for bit as Transformer Engine chooses them. Host and device.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "common/tensor/elements.h"
#include "common/tensor/numbers.h"
#include "gemmd/ops.h"

namespace gemmd {

inline constexpr float kFloatMax = std::numeric_limits<float>::max();
// The largest E2M1 element under the largest E4M3 scale.
inline constexpr float kNvfp4Range = 6.0F * 448.0F;

constexpr float LargestOf(DataType type) {
  if (type == DataType::kF8E4M3) return 448;
  if (type == DataType::kF8E5M2) return 57344;
  return type == DataType::kI8 ? 127 : 6;
}

// Whether a recipe's scales depend on more than 128 elements of one line.
constexpr bool HasWideBlocks(Recipe recipe) {
  return !HasBlocks(recipe) || recipe == Recipe::kBlock2d;
}

// Whether they do, and nothing has looked at those elements beforehand.
constexpr bool FindsWideAmax(const ops::Quantize<Tensor>& op) {
  return HasWideBlocks(op.output.recipe) && !op.amax && !op.given;
}

struct BlockScale {
  uint32_t stored;  // The bits of the scale, in the recipe's scale type.
  float factor;     // What a value is multiplied by before it is cast.
};

// The factor that takes `amax` to `largest`.
GEMMD_INLINE float FactorFor(float largest, float amax) {
  return amax == 0 || amax > kFloatMax ? 1.0F : std::fmin(largest / amax, kFloatMax);
}

// The E8M0 code of the least power of two that is not below `t`.
GEMMD_INLINE uint32_t ExponentAbove(float t) {
  if (t <= 0x1p-127F) return 0;
  const uint32_t code = (std::bit_cast<uint32_t>(t) + 0x7FFFFF) >> 23;
  return code < 254 ? code : 254;
}

// What all NVFP4 scales of a member have in common, so that a thread with several divides once.
struct OuterScale {
  float factor = 1;
  float inverse = 1;

  GEMMD_INLINE OuterScale(const ops::Quantize<Tensor>& op, int64_t b) {
    if (op.output.recipe != Recipe::kNvfp4) return;
    factor = op.given ? std::fmin(1 / FloatAt(op.given, b), kFloatMax)
                      : FactorFor(kNvfp4Range, FloatAt(op.amax, b));
    inverse = 1 / factor;
  }
};

// The scale of (line, block), counted as the scale array counts them. `block_amax` is the largest
// magnitude under it, and is ignored if that is known from elsewhere.
GEMMD_INLINE BlockScale ChooseScale(const ops::Quantize<Tensor>& op, OuterScale outer, int64_t b,
                                    int64_t line, int64_t block, float block_amax) {
  const Recipe recipe = op.output.recipe;
  const DataType type = op.output.elements.type;
  if (recipe == Recipe::kMxfp8 || recipe == Recipe::kMxfp4) {
    const float inverse = type == DataType::kF8E4M3   ? 1 / LargestOf(DataType::kF8E4M3)
                          : type == DataType::kF8E5M2 ? 1 / LargestOf(DataType::kF8E5M2)
                                                      : 1 / LargestOf(DataType::kF4E2M1);
    const uint32_t code = ExponentAbove(block_amax * inverse);
    return {code, DecodeE8M0(254 - code)};
  }
  if (recipe == Recipe::kNvfp4) {
    const uint8_t code = Encode<DataType::kF8E4M3>(block_amax * (outer.factor * (1 / 6.0F)));
    const float scale = Decode<float, DataType::kF8E4M3>(code);
    return {code, std::fmin(1 / (scale * outer.inverse), kFloatMax)};
  }
  if (op.given) {
    const float scale = FloatAt(op.given, b, line);
    return {std::bit_cast<uint32_t>(scale), 1 / scale};
  }
  const float amax =
      HasWideBlocks(recipe) && op.amax ? FloatAt(op.amax, b, line, block) : block_amax;
  float factor = FactorFor(LargestOf(type), std::fmax(amax, op.amax_floor));
  if (op.power_of_two) factor = std::bit_cast<float>(std::bit_cast<uint32_t>(factor) & 0xFF800000);
  return {std::bit_cast<uint32_t>(1 / factor), factor};
}

// NVFP4's second-level scale.
GEMMD_INLINE float ChooseMultiplier(const ops::Quantize<Tensor>& op, int64_t b) {
  return op.given ? FloatAt(op.given, b) : FloatAt(op.amax, b) / kNvfp4Range;
}

GEMMD_INLINE void StoreScale(const ScaledTensor& matrix, int64_t b, int64_t line, int64_t block,
                             uint32_t stored) {
  const int64_t index = ScaleIndex(matrix, b, line, block);
  if (HasByteScales(matrix.recipe)) {
    static_cast<uint8_t*>(matrix.scales.data)[index] = stored;
  } else {
    static_cast<uint32_t*>(matrix.scales.data)[index] = stored;
  }
}

// For a kernel's thread that holds the elements from (i, j) on: stores their scale if they are the
// first under it, or a zero if they stand for its padding, and returns their factor. `real` is the
// shape of the scales without padding.
GEMMD_INLINE float SettleScale(const ops::Quantize<Tensor>& op, ScaleShape real, OuterScale outer,
                               int64_t b, int64_t i, int64_t j, float block_amax) {
  const ScaledTensor& output = op.output;
  const int64_t line = i >> LineShift(output.recipe);
  const int64_t block = j >> DepthShift(output.recipe);
  BlockScale scale = {0, 0};
  if (line < real.lines && block < real.blocks)
    scale = ChooseScale(op, outer, b, line, block, block_amax);
  const bool first =
      line << LineShift(output.recipe) == i && block << DepthShift(output.recipe) == j;
  if (first && line < output.scales.rows && block < output.scales.cols)
    StoreScale(output, b, line, block, scale.stored);
  return scale.factor;
}

// NaN is skipped.
template <int N>
GEMMD_INLINE float LargestMagnitude(const float (&values)[N]) {
  float largest = 0;
  for (const float value : values) largest = std::fmax(largest, std::fabs(value));
  return largest;
}

// What to encode for an I8 element: rounded rather than truncated, and symmetric about 0.
GEMMD_INLINE float NearestInt8(float x) { return x < -127 ? -127 : std::rint(x); }

// Whether an F32 scale differs from the MXFP8 scale that is its exponent field.
GEMMD_INLINE bool IsInexactAsE8M0(uint32_t bits) {
  // Exponents 0 and 255 are held as 2^-127 and 2^127, which only those very values match.
  const uint32_t nearest = std::min(std::max(bits & 0x7F800000U, 0x00400000U), 0x7F000000U);
  return bits != nearest;
}

}  // namespace gemmd
