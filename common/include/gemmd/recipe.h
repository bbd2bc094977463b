// Quantization recipes and the arithmetic of their scale arrays. Usable from host and device code.
//
// A "line" is a row of the data (row-wise) or a column (column-wise), and is cut into blocks that
// each have a scale. "Depth" is the length of a line.
#pragma once

#include <cstdint>

#include "gemmd/data_type.h"
#include "gemmd/layout.h"

namespace gemmd {

// The numbers are those of the API's Recipe.
enum class Recipe : uint8_t {
  kNone,
  kPerTensor,
  kPerLine,
  kBlock1d,
  kBlock2d,
  kMxfp8,
  kMxfp4,
  kNvfp4,
};

// A swizzled tile holds the one-byte scales of 128 lines x 4 blocks.
inline constexpr int kTileLines = 128;
inline constexpr int kTileBlocks = 4;
inline constexpr int kTileBytes = kTileLines * kTileBlocks;

constexpr bool HasByteScales(Recipe recipe) {
  return recipe == Recipe::kMxfp8 || recipe == Recipe::kMxfp4 || recipe == Recipe::kNvfp4;
}

constexpr bool HasFp4Elements(Recipe recipe) {
  return recipe == Recipe::kMxfp4 || recipe == Recipe::kNvfp4;
}
// Whether at most one scale applies to the whole matrix.
constexpr bool IsUniform(Recipe recipe) {
  return recipe == Recipe::kNone || recipe == Recipe::kPerTensor;
}
// Whether lines are cut into blocks, so that the scale changes along them.
constexpr bool HasBlocks(Recipe recipe) { return !IsUniform(recipe) && recipe != Recipe::kPerLine; }

constexpr DataType ScaleTypeOf(Recipe recipe) {
  if (recipe == Recipe::kNvfp4) return DataType::kF8E4M3;
  return HasByteScales(recipe) ? DataType::kF8E8M0 : DataType::kF32;
}

// An index shifted right by this is always 0: the whole axis shares a scale.
inline constexpr int kWholeAxis = 62;

// Element `d` of line `i` has the scale at (i >> LineShift, d >> DepthShift).
constexpr int LineShift(Recipe recipe) {
  if (recipe == Recipe::kPerTensor) return kWholeAxis;
  return recipe == Recipe::kBlock2d ? 7 : 0;
}
constexpr int DepthShift(Recipe recipe) {
  if (!HasBlocks(recipe)) return kWholeAxis;
  if (recipe == Recipe::kNvfp4) return 4;
  return HasByteScales(recipe) ? 5 : 7;
}

struct ScaleShape {
  int64_t lines = 0;
  int64_t blocks = 0;

  constexpr int64_t size() const { return lines * blocks; }
  constexpr bool operator==(const ScaleShape&) const = default;
};

// The scales that `lines` lines of `depth` elements have.
constexpr ScaleShape ScaleShapeOf(Recipe recipe, int64_t lines, int64_t depth) {
  auto count = [](int64_t extent, int shift) {
    return shift == kWholeAxis ? 1 : (extent + (1 << shift) - 1) >> shift;
  };
  return {count(lines, LineShift(recipe)), count(depth, DepthShift(recipe))};
}

// The same with the padding that Transformer Engine and cuBLASLt expect.
constexpr ScaleShape Padded(Recipe recipe, ScaleShape shape) {
  if (recipe == Recipe::kBlock1d) return {RoundUp(shape.lines, 4), shape.blocks};
  if (recipe == Recipe::kBlock2d) return {shape.lines, RoundUp(shape.blocks, 4)};
  if (!HasByteScales(recipe)) return shape;
  return {RoundUp(shape.lines, kTileLines), RoundUp(shape.blocks, kTileBlocks)};
}

// Whether Transformer Engine's compact array has the lines adjacent in memory, rather than the
// blocks of a line.
constexpr bool StoresLinesAdjacent(Recipe recipe, bool columnwise) {
  return recipe == Recipe::kBlock1d || (recipe == Recipe::kMxfp8 && columnwise);
}

// Where scale (line, block) lies in a swizzled array with `padded_blocks` blocks a line.
constexpr int64_t SwizzledIndex(int64_t line, int64_t block, int64_t padded_blocks) {
  const int64_t tile = (line >> 7) * (padded_blocks >> 2) + (block >> 2);
  return tile * kTileBytes + (line & 31) * 16 + ((line >> 5) & 3) * 4 + (block & 3);
}

}  // namespace gemmd
