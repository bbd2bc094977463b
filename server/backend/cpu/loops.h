// What the CPU backend's ops share.
#pragma once

#include <cstdint>

#include "common/elements.h"

namespace gemmd::server::cpu {

// Calls `f(b, i, j)` for every element.
template <typename F>
void ForEachIndex(const Layout& layout, F&& f) {
  if (layout.empty()) return;
  for (int64_t b = 0; b < layout.batch; ++b) {
    for (int64_t i = 0; i < layout.rows; ++i) {
      for (int64_t j = 0; j < layout.cols; ++j) f(b, i, j);
    }
  }
}

// For a quantized matrix, element * scale * multiplier in F32.
template <typename Acc>
Acc LoadValue(const ScaledTensor& matrix, int64_t b, int64_t i, int64_t j) {
  if (!matrix.quantized()) return Load<Acc>(matrix.elements, b, i, j);
  return FromReal<Acc>(Load<float, kQuantizedTypes>(matrix.elements, b, i, j) *
                       ScaleOf(matrix, b, i, j) * MultiplierOf(matrix, b));
}

}  // namespace gemmd::server::cpu
