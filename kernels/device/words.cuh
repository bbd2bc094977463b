// For kernels that move elements without looking at them.
#pragma once

#include <bit>
#include <cstdint>

#include "gemmd/tensor.h"
#include "kernels/device/grid.cuh"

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
  return LaunchBlocks<Start::kEarly>(kernel, CeilDiv(count, kElementThreads), kElementThreads, stream,
                      arguments...);
}

// One word's journey. Without `from` it is zero, and without `to` there is none.
template <typename Word>
struct Move {
  const Word* from = nullptr;
  Word* to = nullptr;
};
inline constexpr int kMovesInFlight = 4;

// Makes this thread's share of the moves `move_of(n)` for n below `count`.
template <typename Word, typename F>
__device__ __forceinline__ void MoveWords(int64_t count, F&& move_of) {
  constexpr int64_t kEach = kMovesInFlight * kElementThreads;
  for (int64_t n = blockIdx.x * kEach + threadIdx.x; n < count; n += gridDim.x * kEach) {
    Move<Word> moves[kMovesInFlight];
    Word words[kMovesInFlight] = {};
#pragma unroll
    for (int m = 0; m < kMovesInFlight; ++m) {
      // A thread with too few repeats its first, so that no branch holds up the loads of indices.
      moves[m] = move_of(n + m * kElementThreads < count ? n + m * kElementThreads : n);
    }
#pragma unroll
    for (int m = 0; m < kMovesInFlight; ++m) {
      if (moves[m].from) words[m] = *moves[m].from;
    }
#pragma unroll
    for (int m = 0; m < kMovesInFlight; ++m) {
      if (moves[m].to) *moves[m].to = words[m];
    }
  }
}

// Launches a kernel that calls MoveWords with this `count`.
template <typename Kernel, typename... Arguments>
cudaError_t LaunchMoves(Kernel kernel, int64_t count, cudaStream_t stream,
                        const Arguments&... arguments) {
  return LaunchForEach(kernel, CeilDiv(count, kMovesInFlight), stream, arguments...);
}

}  // namespace gemmd::kernels
