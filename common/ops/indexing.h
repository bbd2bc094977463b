// What the ops of gemmd/ops/indexing.h do to one element, shared by the kernels and the CPU
// backend.
#pragma once

#include <cstdint>

#include "common/ops/routing.h"
#include "common/tensor/elements.h"

namespace gemmd {

template <typename Word>
GEMMD_INLINE Word& WordAt(const Tensor& tensor, int64_t b, int64_t i, int64_t j) {
  return static_cast<Word*>(tensor.data)[tensor.Index(b, i, j)];
}

// Every element that is out of range writes the same fault, so they may do so at once.
GEMMD_INLINE void CheckIndex(const ops::CheckIndices<Tensor>& op, int64_t b, int64_t i, int64_t j) {
  int64_t index = AsNumber(Load<uint64_t>(op.indices, b, i, j));
  if (index < 0 && op.wrap_negative) index += op.extent;
  if (index < 0 || index >= op.extent) {
    index = ops::kNowhere;
    WordAt<int64_t>(op.fault, 0, 0, 0) = 1;
  }
  WordAt<int64_t>(op.checked, b, i, j) = index;
}

// For an input without scales, the word in the row that an index names; null if it is zero. The
// columns and strides of the input and output count words.
template <typename Word>
GEMMD_INLINE const Word* GatheredWord(const ops::Gather<Tensor>& op, int64_t b, int64_t row,
                                      int64_t j) {
  return row == ops::kNowhere ? nullptr : &WordAt<Word>(op.input.elements, b, row, j);
}

GEMMD_INLINE void GatherValue(const ops::Gather<Tensor>& op, int64_t b, int64_t i, int64_t j) {
  const int64_t row = WordAt<int64_t>(op.indices, b, i, j);
  Store<float, kWideFloats>(op.output, b, i, j,
                            row == ops::kNowhere ? 0 : Dequantized(op.input, b, row, j));
}

}  // namespace gemmd
