// Matrices in memory, as kernels take them. Usable from host and device code.
#pragma once

#include <cstdint>

#include "gemmd/layout.h"
#include "gemmd/recipe.h"

namespace gemmd {

// A batch of matrices at an address that is a multiple of the element size. It owns nothing.
struct Tensor : Layout {
  void* data = nullptr;  // Null for an optional tensor that is absent.

  constexpr explicit operator bool() const { return data != nullptr; }
};

// A matrix whose values are element * scale * multiplier. `Matrix` is Tensor, or another type
// derived from Layout that converts to false when absent.
template <typename Matrix>
struct Scaled {
  Matrix elements;
  Recipe recipe = Recipe::kNone;
  bool columnwise = false;  // Whether a line is a column of `elements`.
  bool swizzled = false;
  // Lines x blocks, whichever the orientation; padding is allowed. Swizzled scales are described
  // as if they were padded and row-major.
  Matrix scales;
  Matrix multiplier;  // Optional; 1 x 1 F32 for each member of the batch.

  constexpr int64_t lines() const { return columnwise ? elements.cols : elements.rows; }
  constexpr int64_t depth() const { return columnwise ? elements.rows : elements.cols; }
  constexpr bool quantized() const { return recipe != Recipe::kNone; }
};

template <typename Matrix>
constexpr Scaled<Matrix> Transposed(const Scaled<Matrix>& matrix) {
  Scaled<Matrix> result = matrix;
  result.elements = Transposed(matrix.elements);
  result.columnwise = !matrix.columnwise;
  return result;
}

using ScaledTensor = Scaled<Tensor>;

}  // namespace gemmd
