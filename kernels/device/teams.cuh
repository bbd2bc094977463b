// Kernels in which a team of threads works on one segment of one row.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "gemmd/ops/reduce.h"
#include "kernels/device/runs.cuh"

namespace gemmd::kernels {

// Columns from `begin` to `end` of row i of member b.
struct Segment {
  int64_t b;
  int64_t i;
  int64_t number;
  int64_t begin;
  int64_t end;
  bool
      real;  // A team beyond the last segment has no columns, but still meets the block's barriers.
};

// A team is a power of two of neighbouring threads, from one up to a block. They move along their
// segment together, each with a run of N elements. Every thread of a block calls Join and Before
// together.
template <int N>
class TeamGrid {
 public:
  static constexpr int kThreads = 256;

  TeamGrid(const Layout& layout, int64_t segments)
      : rows_(layout.rows),
        cols_(layout.cols),
        segments_(segments),
        length_(ops::SegmentLength(layout.cols, segments)),
        teams_(layout.batch * layout.rows * segments) {
    // Two runs a thread keep loads in flight, where the rows are short.
    const auto wanted = static_cast<uint64_t>(std::min<int64_t>(length_ / (2 * N), kThreads));
    if (!ops::WalksAcrossRows(layout)) size_log2_ = std::countr_zero(std::bit_ceil(wanted));
    blocks_ = CeilDiv(teams_, kThreads >> size_log2_);
  }

  int64_t blocks() const { return blocks_; }
  __device__ int size() const { return 1 << size_log2_; }
  __device__ int rank() const { return threadIdx.x & (size() - 1); }

  // Calls `f(segment)` for each segment of this thread's team.
  template <typename F>
  __device__ __forceinline__ void ForEach(F&& f) const {
    for (int64_t block = blockIdx.x; block < blocks_; block += gridDim.x) {
      int64_t b = block * (kThreads >> size_log2_) + (threadIdx.x >> size_log2_);
      const bool real = b < teams_;
      const int64_t i = SplitOff(b, rows_);
      const int64_t number = SplitOff(b, segments_);
      const int64_t begin = number * length_;
      f(Segment{b, i, number, begin, real ? std::min(begin + length_, cols_) : 0, real});
    }
  }

  // Calls `f(run, count)` for each run of this thread that has `count` > 0 elements in the segment.
  template <typename F>
  __device__ __forceinline__ void ForEachRun(const Segment& segment, F&& f) const {
    for (int64_t j = segment.begin + rank() * N; j < segment.end; j += size() * N)
      f(Run{segment.b, segment.i, j}, static_cast<int>(std::min<int64_t>(segment.end - j, N)));
  }

  // The same, but as often in every thread of the block, so `count` may be 0.
  template <typename F>
  __device__ __forceinline__ void ForEachRunInStep(const Segment& segment, F&& f) const {
    for (int64_t first = 0; first < length_; first += size() * N) {
      const int64_t j = segment.begin + first + rank() * N;
      f(Run{segment.b, segment.i, j}, static_cast<int>(std::clamp<int64_t>(segment.end - j, 0, N)));
    }
  }

  // The team's values, joined by a function that does not mind their order.
  template <typename T, typename F>
  __device__ __forceinline__ T Join(T value, F&& join) const {
    for (int gap = 1; gap < size() && gap < 32; gap *= 2)
      value = join(value, FromLane(value, threadIdx.x % 32 ^ gap));
    if (size() <= 32) return value;
    const T* warps = ShareWithTeam(value);
    value = warps[0];
    for (int w = 1; w < size() / 32; ++w) value = join(value, warps[w]);
    return value;
  }

  // The sum of the values of the team's earlier threads, and in `total` that of all.
  template <typename T>
  __device__ __forceinline__ T Before(T value, T& total) const {
    const int lane = threadIdx.x % 32;
    const int width = std::min(size(), 32);
    const int place = lane & (width - 1);
    for (int gap = 1; gap < width; gap *= 2) {
      const T earlier = FromLane(value, lane - gap);
      if (place >= gap) value = earlier + value;
    }
    T before = FromLane(value, lane - 1);
    if (place == 0) before = T{};
    total = FromLane(value, lane | (width - 1));
    if (size() <= 32) return before;
    const T* warps = ShareWithTeam(total);
    total = T{};
    for (int w = 0; w < size() / 32; ++w) {
      if (w == rank() / 32) before = total + before;
      total = total + warps[w];
    }
    return before;
  }

 private:
  template <typename T>
  __device__ __forceinline__ static T FromLane(const T& value, int lane) {
    auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane & 31);
    return std::bit_cast<T>(words);
  }

  // The value of each of the team's warps.
  template <typename T>
  __device__ __forceinline__ const T* ShareWithTeam(const T& value) const {
    __shared__ T warps[kThreads / 32];
    __syncthreads();  // The last exchange has been read.
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warps + (threadIdx.x - rank()) / 32;
  }

  int64_t rows_;
  int64_t cols_;
  int64_t segments_;
  int64_t length_;
  int64_t teams_;
  int64_t blocks_;
  int size_log2_ = 0;
};

}  // namespace gemmd::kernels
