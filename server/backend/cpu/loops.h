// What the CPU backend's ops share.
#pragma once

#include <cstdint>

#include "common/tensor/elements.h"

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

// Calls `f.template operator()<Raw>()` with a type that holds the bits of `type`, which is not
// E2M1.
template <typename F>
void WithRawType(DataType type, F&& f) {
  const int bits = BitsOf(type);
  if (bits == 8) return f.template operator()<RawOf<8>>();
  if (bits == 16) return f.template operator()<RawOf<16>>();
  if (bits == 32) return f.template operator()<RawOf<32>>();
  if (bits == 64) return f.template operator()<RawOf<64>>();
  f.template operator()<RawOf<128>>();
}

// element * scale * multiplier, in F32 if the matrix has either of those.
template <typename Acc>
Acc LoadValue(const ScaledTensor& matrix, int64_t b, int64_t i, int64_t j) {
  if (matrix.quantized()) return FromReal<Acc>(Dequantized(matrix, b, i, j));
  if (!matrix.multiplier) return Load<Acc>(matrix.elements, b, i, j);
  return FromReal<Acc>(Load<float>(matrix.elements, b, i, j) * MultiplierOf(matrix, b));
}

}  // namespace gemmd::server::cpu
