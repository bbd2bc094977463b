// For kernels that move elements without looking at them.
#pragma once

#include <bit>
#include <cstdint>

#include "gemmd/tensor.h"
#include "kernels/device/run_grid.cuh"

namespace gemmd::kernels {

inline constexpr int kElementThreads = 256;

// Calls `f.template operator()<Word>()` with a type of 1, 2, 4, 8 or 16 `bytes`.
template <typename F>
cudaError_t WithWord(int64_t bytes, F&& f) {
  if (bytes == 1) return f.template operator()<uint8_t>();
  if (bytes == 2) return f.template operator()<uint16_t>();
  if (bytes == 4) return f.template operator()<uint32_t>();
  if (bytes == 8) return f.template operator()<uint64_t>();
  return f.template operator()<uint4>();
}

// Regroups two tensors of one type, if their rows are contiguous, into the widest words that fit.
// Their columns and strides then count words. Returns the bytes in a word.
inline int64_t WidenRows(Tensor& a, Tensor& b) {
  const DataType type = a.type;
  if (a.col_stride != 1 || b.col_stride != 1) return BytesOf(type, 1);
  uint64_t low_bits = 16;
  for (const Tensor* side : {&a, &b}) {
    low_bits |= reinterpret_cast<uintptr_t>(side->data) | BytesOf(type, side->cols) |
                BytesOf(type, side->row_stride) |
                (side->batch > 1 ? BytesOf(type, side->batch_stride) : 0);
  }
  const int64_t word = int64_t{1} << std::countr_zero(low_bits);
  for (Tensor* side : {&a, &b}) {
    for (int64_t* count : {&side->cols, &side->row_stride, &side->batch_stride})
      *count = BytesOf(type, *count) / word;
  }
  return word;
}

// Calls `f(n)` for this thread's share of the numbers below `count`.
template <typename F>
__device__ __forceinline__ void ForEachNumber(int64_t count, F&& f) {
  const int64_t step = int64_t{gridDim.x} * kElementThreads;
  for (int64_t n = int64_t{blockIdx.x} * kElementThreads + threadIdx.x; n < count; n += step) f(n);
}

// Launches a kernel that calls AwaitEarlierKernels, and ForEachNumber with this `count`.
template <typename Kernel, typename... Arguments>
cudaError_t LaunchForEach(Kernel kernel, int64_t count, cudaStream_t stream,
                          const Arguments&... arguments) {
  return LaunchBlocks<Start::kEarly>(kernel, CeilDiv(count, kElementThreads), kElementThreads,
                                     stream, arguments...);
}

// One word's journey. Without `from` it is zero, and without `to` there is none.
template <typename Word>
struct Move {
  const Word* from = nullptr;
  Word* to = nullptr;
};

template <typename Word>
inline constexpr int kMovesOf = sizeof(Word) >= 8 ? 4 : 8;

// Gives each thread a few words, which follow the contiguous axis of a layout that counts words.
template <typename Word>
class MoveGrid : RunGrid<1, kMovesOf<Word>> {
  static constexpr int kMoves = kMovesOf<Word>;
  using Grid = RunGrid<1, kMoves>;
  friend class Pieces;

 public:
  explicit MoveGrid(const Layout& layout)
      : Grid({layout.RunsAlongRows() ? layout : Transposed(layout)}),
        along_rows_(layout.RunsAlongRows()),
        length_(along_rows_ ? layout.cols : layout.rows) {}

  template <typename Kernel, typename Op>
  cudaError_t Launch(Kernel kernel, cudaStream_t stream, const Op& op) const {
    return Pieces::Launch(*this, Grid::blocks(), Grid::kThreads, kernel, stream, op);
  }

  // Makes this thread's share of the moves `move_of(b, i, j)`.
  template <typename F>
  __device__ __forceinline__ void ForEach(F&& move_of) const {
    // Apart, so that what the moves of one line share is worked out once.
    if (along_rows_) return Walk(move_of);
    Walk([&](int64_t b, int64_t j, int64_t i) { return move_of(b, i, j); });
  }

 private:
  template <typename F>
  __device__ __forceinline__ void Walk(F&& move_of) const {
    Grid::ForEach([&](const Run& run) {
      if (run.j >= length_) return;
      Word words[kMoves] = {};
      Word* targets[kMoves];
#pragma unroll
      for (int m = 0; m < kMoves; ++m) {
        // A thread with too few repeats its first, so that no branch holds up the loads.
        const Move<Word> move = move_of(run.b, run.i, run[m].j < length_ ? run[m].j : run.j);
        if (move.from) words[m] = *move.from;
        targets[m] = run[m].j < length_ ? move.to : nullptr;
      }
#pragma unroll
      for (int m = 0; m < kMoves; ++m) {
        if (targets[m]) *targets[m] = words[m];
      }
    });
  }

  bool along_rows_;
  int64_t length_;
};

}  // namespace gemmd::kernels
