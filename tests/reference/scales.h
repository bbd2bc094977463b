// Quantization recipes, and where their scales lie in memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tests/reference/dense.h"

namespace gemmd::test {

using Recipe = v1::Recipe;
inline constexpr Recipe kNoRecipe = v1::RECIPE_UNSPECIFIED;
inline constexpr Recipe kPerTensor = v1::RECIPE_PER_TENSOR;
inline constexpr Recipe kPerLine = v1::RECIPE_PER_LINE;
inline constexpr Recipe kBlock1d = v1::RECIPE_BLOCK_1D;
inline constexpr Recipe kBlock2d = v1::RECIPE_BLOCK_2D;
inline constexpr Recipe kMxfp8 = v1::RECIPE_MXFP8;
inline constexpr Recipe kMxfp4 = v1::RECIPE_MXFP4;
inline constexpr Recipe kNvfp4 = v1::RECIPE_NVFP4;
inline constexpr Recipe kRecipes[] = {kPerTensor, kPerLine, kBlock1d, kBlock2d,
                                      kMxfp8,     kMxfp4,   kNvfp4};

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

Type ScaleType(Recipe recipe);
Type DefaultElementType(Recipe recipe);
inline bool CanSwizzle(Recipe recipe) { return ScaleType(recipe) != kF32; }

inline v1::Orientation OrientationOf(bool columnwise) {
  return columnwise ? v1::ORIENTATION_COLUMNWISE : v1::ORIENTATION_ROWWISE;
}

// The scales of one matrix of shape `data`: `lines` x `blocks`, padded and ordered as Transformer
// Engine does it.
struct ScaleGrid {
  ScaleGrid(Recipe recipe, bool columnwise, Shape data);

  int64_t padded_size() const { return padded_lines * padded_blocks; }

  // The scale of an element, as a position in a matrix of lines x blocks.
  At ScaleOf(At element) const;

  int64_t CompactIndex(int64_t line, int64_t block) const;
  int64_t SwizzledIndex(int64_t line, int64_t block) const;

  bool columnwise;
  bool lines_adjacent;
  int64_t lines_per_scale = 1;
  int64_t block_length = 1;
  int64_t lines;
  int64_t blocks;
  int64_t padded_lines;
  int64_t padded_blocks;
};

struct Quantized {
  Recipe recipe;
  bool columnwise;
  Dense elements;
  Dense scales;  // Lines x blocks.
  std::optional<Dense> multiplier;

  ScaleGrid grid() const { return {recipe, columnwise, elements.shape}; }
};

// Scales differ from each other; with small integers they are powers of two.
Quantized RandomQuantized(Recipe recipe, bool columnwise, Type type, Shape shape, Values values,
                          Rng& rng);

// `input` encoded as `type`. `given` is the value of `how.scale()`, as lines x 1.
Quantized Quantize(const Dense& input, const v1::Quantization& how, Type type,
                   const std::optional<Dense>& given = std::nullopt);

// The exact values, as the expected content of a matrix of `type`.
Dense Dequantize(const Quantized& matrix, Type type);

// The largest magnitude of each member, NaN skipped, as F32.
Dense Amax(const Dense& matrix);

// The scales as one padded array, compact or swizzled.
std::string ScaleBytes(const Quantized& matrix, bool swizzled, char padding);

}  // namespace gemmd::test
