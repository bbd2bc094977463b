// Kernels in which a team of threads works on one segment of one row.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "gemmd/ops/reduce.h"
#include "kernels/device/run_grid.cuh"

namespace gemmd::kernels {

// Columns from `begin` to `end` of row i of member b.
struct Segment {
  int64_t b;
  int64_t i;
  int64_t number;
  int64_t begin;
  int64_t end;
  // A team beyond the last segment has no columns, but still meets the block's barriers.
  bool real;
};

// A team is a power of two of a warp's threads, or a whole block. They move along their segment
// together, each with R runs of N elements at a time. Every thread of a block calls Join and Before
// together.
template <int N, int R = 1>
class TeamGrid {
 public:
  static constexpr int kMostThreads = 512;

  // A team is large enough to cover its segment in `turns`, if it can be. The runs of a misaligned
  // `guide` are interleaved.
  TeamGrid(const Tensor& guide, int64_t segments, int turns, bool may_interleave = true)
      : rows_(guide.rows),
        cols_(guide.cols),
        segments_(segments),
        length_(ops::SegmentLength(guide.cols, segments)),
        teams_(guide.batch * guide.rows * segments) {
    // Little work ends sooner if each thread has one run.
    const bool little = teams_ * length_ <= CurrentGpu().multiprocessors * kMostThreads * N;
    const int64_t each = little ? N : turns * R * N;
    const int wanted = std::clamp<int64_t>(CeilDiv(length_, each), 1, int{kMostThreads});
    if (!ops::WalksAcrossRows(guide))
      size_ = wanted > 32 ? RoundUp(wanted, 32) : std::bit_ceil(static_cast<unsigned>(wanted));
    if (may_interleave) step_ = StepFor<N>(guide, size_);
    in_block_ = size_ > 32 ? 1 : 128 / size_;
    blocks_ = CeilDiv(teams_, in_block_);
  }

  template <typename Kernel, typename Op>
  cudaError_t Launch(Kernel kernel, const Op& op, cudaStream_t stream) const {
    return LaunchBlocks<Start::kEarly>(kernel, blocks_, in_block_ * size_, stream, op, *this);
  }

  __device__ int size() const { return size_; }
  __device__ int rank() const { return size_ > 32 ? threadIdx.x : threadIdx.x & (size_ - 1); }
  // Whether a thread has but one turn, and so can keep its elements in registers.
  __device__ bool holds() const { return length_ <= size_ * R * N; }

  // Calls `f(segment)` for each segment of this thread's team.
  template <typename F>
  __device__ __forceinline__ void ForEach(F&& f) const {
    for (int64_t block = blockIdx.x; block < blocks_; block += gridDim.x) {
      int64_t b = block * in_block_ + (size_ > 32 ? 0 : threadIdx.x >> __ffs(size_) - 1);
      const bool real = b < teams_;
      const int64_t i = SplitOff(b, rows_);
      const int64_t number = SplitOff(b, segments_);
      const int64_t begin = number * length_;
      f(Segment{b, i, number, begin, real ? std::min(begin + length_, cols_) : 0, real});
    }
  }

  // Calls `f(run, left)` for each turn in which `left` > 0 columns lie between this thread's first
  // run and the segment's end.
  template <typename F>
  __device__ __forceinline__ void ForEachTurn(const Segment& segment, F&& f) const {
    for (Run run = FirstRun(segment); run.j < segment.end; run = run[R])
      f(run, run.Before(segment.end));
  }

  // The same, but as often in every thread of the block, so `left` may be 0.
  template <typename F>
  __device__ __forceinline__ void ForEachTurnInStep(const Segment& segment, F&& f) const {
    Run run = FirstRun(segment);
    for (int64_t done = 0; done < length_; done += R * run.gap, run = run[R])
      f(run, run.Before(segment.end));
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
  __device__ __forceinline__ Run FirstRun(const Segment& segment) const {
    return {segment.b, segment.i, segment.begin + FirstColumnOf<N>(rank(), step_), step_,
            size_ * N};
  }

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
    __shared__ T warps[kMostThreads / 32];
    __syncthreads();  // The last exchange has been read.
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warps;
  }

  int64_t rows_;
  int64_t cols_;
  int64_t segments_;
  int64_t length_;
  int64_t teams_;
  int64_t blocks_;
  int size_ = 1;
  int in_block_;
  int step_ = 1;
};

// Sets the elements that lie `left` or more columns on.
template <typename Value, int R, int N>
__device__ __forceinline__ void Pad(Value (&values)[R][N], const Run& run, int left, Value padding) {
  if (run.Offset(R - 1, N - 1) < left) return;
  ForEachElement(values, [&](Value& x, int r, int n) { x = run.Offset(r, n) < left ? x : padding; });
}

// Calls `f(values[r][n], that of tensor)` for each. Two runs are loaded at a time, to save
// registers.
template <TypeSet kSet, typename Value, int R, int N, typename F>
__device__ __forceinline__ void CombineWith(Value (&values)[R][N], const Tensor& tensor, const Run& run,
                                        F&& f) {
  constexpr int kPart = std::min(R, 2);
#pragma unroll
  for (int first = 0; first < R; first += kPart) {
    if (first > 0 && run[first].j >= tensor.cols) return;
    Value others[kPart][N];
    LoadRuns<kSet>(tensor, run[first], others);
    ForEachElement(others, [&](Value other, int r, int n) { f(values[first + r][n], other); });
  }
}

}  // namespace gemmd::kernels
