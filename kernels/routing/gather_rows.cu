// Copies chosen rows of a matrix.
// Work: a thread owns one word of the output: an element or, where rows are contiguous, as many
//       bytes up to 16 as their alignment allows.
#include "common/ops/routing.h"
#include "gemmd/kernels/routing.h"
#include "kernels/device/words.cuh"

namespace gemmd::kernels {
namespace {

using GatherRows = ops::GatherRows<Tensor>;

// The columns and strides of both matrices count words.
template <typename Word>
__global__ void __launch_bounds__(kElementThreads)
    GatherRowsKernel(const __grid_constant__ GatherRows op) {
  if (IsSet(op.skip)) return;
  ForEachNumber(op.output.elements(), [&](int64_t i) {
    const int64_t j = SplitOff(i, op.output.cols);
    GatherElement<Word>(op, i, j);
  });
}

// Regroups contiguous rows into the widest words that fit, and returns the bytes in a word.
int64_t Widen(GatherRows& op) {
  const DataType type = op.input.type;
  if (op.input.col_stride != 1 || op.output.col_stride != 1) return BytesOf(type, 1);
  uint64_t low_bits = 16;
  for (const Tensor* side : {&op.input, &op.output}) {
    low_bits |= reinterpret_cast<uintptr_t>(side->data) | BytesOf(type, side->cols) |
                BytesOf(type, side->row_stride);
  }
  const int64_t word = int64_t{1} << std::countr_zero(low_bits);
  for (Tensor* side : {&op.input, &op.output}) {
    side->cols = BytesOf(type, side->cols) / word;
    side->row_stride = BytesOf(type, side->row_stride) / word;
  }
  return word;
}

}  // namespace

cudaError_t Launch(const GatherRows& given, cudaStream_t stream) {
  GatherRows op = given;
  return WithWord(Widen(op), [&]<typename Word>() {
    return LaunchForEach(GatherRowsKernel<Word>, op.output.elements(), stream, op);
  });
}

}  // namespace gemmd::kernels
