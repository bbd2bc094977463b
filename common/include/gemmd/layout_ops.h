// Layouts that two strides cannot express, and the operation that copies to and from them. Usable
// from host and device code.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "gemmd/ops.h"

namespace gemmd {

// One axis of a matrix, split into coordinates of which the first varies fastest.
struct NestedAxis {
  static constexpr int kMostModes = 8;
  struct Mode {
    int64_t extent = 1;
    int64_t stride = 0;

    constexpr bool operator==(const Mode&) const = default;
  };

  int count = 1;
  std::array<Mode, kMostModes> modes = {};

  constexpr int64_t size() const {
    int64_t product = 1;
    for (int m = 0; m < count; ++m) product *= modes[m].extent;
    return product;
  }
  constexpr int64_t Offset(int64_t index) const {
    int64_t offset = 0;
    for (int m = 0; m < count - 1; ++m) {
      offset += index % modes[m].extent * modes[m].stride;
      index /= modes[m].extent;
    }
    return offset + index * modes[count - 1].stride;
  }

  constexpr bool operator==(const NestedAxis&) const = default;
};

// CuTe's Swizzle<bits, base, shift>, a permutation of offsets.
struct XorSwizzle {
  int bits = 0;
  int base = 0;
  int shift = 0;

  constexpr int64_t operator()(int64_t offset) const {
    const int64_t low = ((int64_t{1} << bits) - 1) << base;
    return offset ^ (shift >= 0 ? offset >> shift & low : (offset & low) << -shift);
  }
  // No offset leaves its aligned block of this many.
  constexpr int64_t block() const {
    return bits == 0 ? 1 : int64_t{1} << (bits + base + std::max(0, -shift));
  }

  constexpr bool operator==(const XorSwizzle&) const = default;
};

// A CuTe layout of rank 2. An interleaved layout is one with two modes along one axis.
struct NestedLayout {
  NestedAxis rows;
  NestedAxis cols;
  XorSwizzle swizzle;

  constexpr int64_t Index(int64_t i, int64_t j) const {
    return swizzle(rows.Offset(i) + cols.Offset(j));
  }

  constexpr bool operator==(const NestedLayout&) const = default;
};

// E2M1 elements that are contiguous along their rows, as the U8 that each pair of them is.
template <typename Matrix>
constexpr Matrix AsBytes(Matrix matrix) {
  matrix.type = DataType::kU8;
  matrix.cols /= 2;
  matrix.row_stride /= 2;
  matrix.batch_stride /= 2;
  return matrix;
}

namespace ops {

// Copies between `matrix` and `packed` bit for bit. Element (b, i, j) lies layout.Index(i, j) after
// the start of member b of `packed`, whose own rows and columns only cover those places. Where the
// layout has more rows or columns than `matrix`, packing makes them zero. Both sides have one type,
// which is not E2M1.
template <typename M>
struct Rearrange {
  NestedLayout layout;
  bool packs = false;  // Whether `packed` is the result.
  M matrix;
  M packed;

  // The batch, rows and columns to call Move for.
  constexpr Layout Walked() const {
    if (!packs) return matrix;
    return {matrix.type, matrix.batch, layout.rows.size(), layout.cols.size()};
  }
  // Copies one element of a tensor. `Word` is as large as it.
  template <typename Word>
  constexpr void Move(int64_t b, int64_t i, int64_t j) const {
    Word& there = static_cast<Word*>(packed.data)[b * packed.batch_stride + layout.Index(i, j)];
    if (i >= matrix.rows || j >= matrix.cols) {
      there = {};
      return;
    }
    Word& here = static_cast<Word*>(matrix.data)[matrix.Index(b, i, j)];
    (packs ? there : here) = packs ? here : there;
  }

  constexpr std::string_view name() const { return "rearrange"; }

  template <typename F>
  constexpr Rearrange<Mapped<M, F>> Map(F&& f) const {
    return {layout, packs, f(matrix, packs ? Access::kRead : Access::kWrite),
            f(packed, packs ? Access::kUpdate : Access::kReadWhole)};
  }
};

}  // namespace ops
}  // namespace gemmd
