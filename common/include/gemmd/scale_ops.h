// The arguments of the scale swizzles, in the manner of ops.h.
#pragma once

#include <cstdint>

#include "gemmd/ops.h"

namespace gemmd::ops {

enum class ScaleMove : uint8_t {
  kSwizzle,         // Compact one-byte scales to tiles.
  kUnswizzle,       // And back.
  kBlock1dToMxfp8,  // Compact F32 scales to tiles of their exponents.
  kBlock2dToMxfp8,
};

// Whether the move's input is F32 block scales rather than one-byte scales.
constexpr bool ReadsFloats(ScaleMove move) {
  return move == ScaleMove::kBlock1dToMxfp8 || move == ScaleMove::kBlock2dToMxfp8;
}

// The scales of one matrix, or of a strided batch. Both sides are lines x blocks.
//
// The tiled side is described as if it were padded and row-major. The compact side has any strides.
// As an input it covers just the scales to read, and the rest of the tiles becomes zero; as an
// output it is as large as the tiled side.
template <typename M>
struct ScaleArray {
  M input;
  M output;
  // For the conversions to MXFP8: an optional I64 that gains the number of scales in the first
  // `counted_lines` lines that were not a power of two.
  M inexact;
  int64_t counted_lines = 0;

  template <typename F>
  constexpr ScaleArray<Mapped<M, F>> Map(F&& f) const {
    return {f(input, Access::kReadWhole), f(output, Access::kWrite), f(inexact, Access::kUpdate),
            counted_lines};
  }
};

// No dimension of a group, or sum of dimensions, may be larger.
inline constexpr int64_t kMaxGroupExtent = (int64_t{1} << 31) - 1;

// The scales of `count` matrices, back to back as Transformer Engine stores them, whose dimensions
// are read from memory when the operation runs.
template <typename M>
struct ScaleGroup {
  ScaleMove move = ScaleMove::kSwizzle;
  Recipe recipe = Recipe::kMxfp8;  // Of the input.
  bool columnwise = false;
  int64_t count = 0;
  // Each is every member's dimension, or a bound on the sum where the dimension varies.
  int64_t rows = 0;
  int64_t cols = 0;
  M member_rows;  // Optional 1 x count I64.
  M member_cols;
  M input;  // One packed row, whose length is the capacity.
  M output;
  M inexact;  // As in ScaleArray.
  M fault;    // An I32 that becomes 1 if the dimensions do not fit, when nothing is stored; else 0.

  constexpr std::string_view name() const { return "swizzle"; }

  template <typename F>
  constexpr ScaleGroup<Mapped<M, F>> Map(F&& f) const {
    constexpr Access kWhole = Access::kReadWhole;
    return {move,
            recipe,
            columnwise,
            count,
            rows,
            cols,
            f(member_rows, kWhole),
            f(member_cols, kWhole),
            f(input, kWhole),
            f(output, Access::kUpdate),
            f(inexact, Access::kUpdate),
            f(fault, Access::kWrite)};
  }
};

// Transformer Engine's compact array for scales of this shape, as lines x blocks.
constexpr Layout PaddedCompactLayout(Recipe recipe, bool columnwise, ScaleShape shape) {
  const ScaleShape padded = Padded(recipe, shape);
  return StoresLinesAdjacent(recipe, columnwise)
             ? Layout::ColumnMajor(ScaleTypeOf(recipe), padded.lines, padded.blocks)
             : Layout::RowMajor(ScaleTypeOf(recipe), padded.lines, padded.blocks);
}

// The tiles that a move reads or writes for data of `lines` x `depth`.
constexpr Layout TiledLayout(Recipe recipe, int64_t lines, int64_t depth) {
  const Recipe tiled = HasByteScales(recipe) ? recipe : Recipe::kMxfp8;
  const ScaleShape padded = Padded(tiled, ScaleShapeOf(tiled, lines, depth));
  return Layout::RowMajor(ScaleTypeOf(tiled), padded.lines, padded.blocks);
}

// Both sides of one `rows` x `cols` member of a group. Each side's batch stride is the room that
// the member takes there.
constexpr ScaleArray<Layout> GroupMember(ScaleMove move, Recipe recipe, bool columnwise,
                                         int64_t rows, int64_t cols) {
  const int64_t lines = columnwise ? cols : rows;
  const int64_t depth = columnwise ? rows : cols;
  const ScaleShape shape = ScaleShapeOf(recipe, lines, depth);
  const Layout tiled = TiledLayout(recipe, lines, depth);
  Layout compact = PaddedCompactLayout(recipe, columnwise, shape);
  if (move == ScaleMove::kUnswizzle) return {tiled, compact, {}, 0};
  compact.cols = shape.blocks;
  // Transformer Engine converts the padding lines of 1D block scales along with the real ones.
  if (move != ScaleMove::kBlock1dToMxfp8) compact.rows = shape.lines;
  return {compact, tiled, {}, shape.lines};
}

// The bytes that converting a group's block scales to MXFP8 may write. A dimension that varies is
// given as its sum; at most one does.
constexpr int64_t Mxfp8GroupBytes(int64_t count, int64_t rows, int64_t cols, bool rows_vary,
                                  bool cols_vary) {
  if (rows == 0 || cols == 0) return 0;
  const int64_t tiles_across = CeilDiv(cols, 128);
  if (rows_vary) return kTileBlocks * (rows + (kTileLines - 1) * count) * tiles_across;
  return kTileBlocks * RoundUp(rows, kTileLines) *
         (cols_vary ? tiles_across + count : tiles_across * count);
}

}  // namespace gemmd::ops
