// The table that the mixed kernel works through. The host writes it for a list of products, and
// another kernel for groups of rows.
#pragma once

#include <cstdint>

#include "kernels/gemm/forms.h"

namespace gemmd::kernels::mixed {

inline constexpr int kTile = 128;
// Keeps offsets within a tile in an int.
inline constexpr int64_t kMostStride = 1 << 22;

// A tile's part of A or B, as lines x k.
struct Side {
  const uint16_t* data;
  int ld;
  int16_t lines;
  bool along_k;
  bool aligned;

  // Unless the lines run along k, `first` is a multiple of 8.
  constexpr Side Part(int64_t first, int64_t count) const {
    return {data + first * (along_k ? ld : 1), ld, static_cast<int16_t>(count), along_k, aligned};
  }
};

struct alignas(16) Tile {
  Side sides[2];
  const char* c;
  char* d;
  int d_ld;
  int k;  // 0 for the end of a block's tiles.
  float multiplier;
  uint8_t d_bytes;  // Of an element.
  bool d_aligned;

  // `m` rows from row `i`, by `n` columns from column `j`, which is a multiple of 8.
  constexpr Tile Part(int64_t i, int64_t m, int64_t j, int64_t n) const {
    const int64_t offset = (i * d_ld + j) * d_bytes;
    Tile part = *this;
    part.sides[0] = sides[0].Part(i, m);
    part.sides[1] = sides[1].Part(j, n);
    part.c = c ? c + offset : nullptr;
    part.d = d + offset;
    return part;
  }
};

// Whether the rows of a matrix are contiguous and close enough together.
inline bool HasPlainRows(const Tensor& tensor) {
  return (tensor.cols == 1 || tensor.col_stride == 1) &&
         (tensor.rows == 1 || tensor.row_stride <= kMostStride);
}
inline bool HasPlainLines(const Tensor& tensor) {
  return HasPlainRows(tensor) || HasPlainRows(Transposed(tensor));
}
inline int LdOf(const Tensor& rows) {
  return rows.rows > 1 ? static_cast<int>(rows.row_stride) : 0;
}

inline Side SideOf(const Tensor& lines_by_k) {
  const bool along_k = HasPlainRows(lines_by_k);
  const Tensor stored = along_k ? lines_by_k : Transposed(lines_by_k);
  return {static_cast<const uint16_t*>(stored.data), LdOf(stored), 0, along_k,
          HasAlignedRows(stored)};
}

// An empty tile at the first row and column, of which the others are parts.
inline Tile CornerOf(const ops::Product<Tensor>& product) {
  const Tensor& d = product.results.d;
  return {.sides = {SideOf(product.a.elements), SideOf(Transposed(product.b.elements))},
          .c = static_cast<const char*>(product.results.c.data),
          .d = static_cast<char*>(d.data),
          .d_ld = LdOf(d),
          .k = static_cast<int>(product.k()),
          .multiplier = 1,
          .d_bytes = static_cast<uint8_t>(BytesOf(d.type, 1)),
          .d_aligned = HasAlignedRows(d) && d.cols % 8 == 0};
}

}  // namespace gemmd::kernels::mixed
