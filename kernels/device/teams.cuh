// Kernels in which a team of threads works on one segment of one row.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "gemmd/ops/reduce.h"
#include "kernels/device/many_runs.cuh"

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
class TeamGrid : public Pieces {
 public:
  static constexpr int kMostThreads = 1024;

  // The longest row that a team can cover in one turn, and so keep in registers.
  static constexpr int kMostHeld = kMostThreads * R * N;

  // A team is large enough to cover its segment in `turns`, if it can be.
  TeamGrid(const Layout& guide, int64_t segments, int turns)
      : rows_(guide.rows),
        cols_(guide.cols),
        segments_(segments),
        length_(ops::SegmentLength(guide.cols, segments)),
        teams_(guide.batch * guide.rows * segments) {
    // Little work ends sooner if each thread has less of it.
    const bool little = teams_ * length_ <= CurrentGpu().multiprocessors * 4096;
    const int64_t each = little ? std::min(8, R * N) : turns * R * N;
    const int wanted = std::clamp<int64_t>(CeilDiv(length_, each), 1, int{kMostThreads});
    if (!ops::WalksAcrossRows(guide))
      size_ = wanted > 32 ? RoundUp(wanted, 32) : std::bit_ceil(static_cast<unsigned>(wanted));
    in_block_ = size_ > 32 ? 1 : 128 / size_;
  }

  template <typename Kernel, typename Op>
  cudaError_t Launch(Kernel kernel, cudaStream_t stream, const Op& op) const {
    return Pieces::Launch(*this, CeilDiv(teams_, in_block_), in_block_ * size_, kernel, stream, op);
  }

  __device__ int size() const { return size_; }
  __device__ int rank() const { return size_ > 32 ? threadIdx.x : threadIdx.x & (size_ - 1); }

  // That of this thread's team.
  __device__ __forceinline__ Segment segment() const {
    int64_t b = piece() * in_block_ + (size_ > 32 ? 0 : threadIdx.x >> __ffs(size_) - 1);
    const bool real = b < teams_;
    const int64_t i = SplitOff(b, rows_);
    const int64_t number = SplitOff(b, segments_);
    const int64_t begin = number * length_;
    return {b, i, number, begin, real ? std::min(begin + length_, cols_) : 0, real};
  }

  __device__ __forceinline__ Run FirstRun(const Segment& segment) const {
    return {segment.b, segment.i, segment.begin + rank() * N, 1, size_ * N};
  }

  // Calls `f(run, left)` for each turn in which `left` > 0 columns lie between this thread's first
  // run and the segment's end.
  template <typename F>
  __device__ __forceinline__ void ForEachTurn(const Segment& segment, F&& f) const {
    for (Run run = FirstRun(segment); run.j < segment.end; run = run[R])
      f(run, run.Before(segment.end));
  }

  // One of several passes over a row. It calls `f(run, left)` as above, after `load(run)` unless
  // the thread still holds its elements. With R above 1 it does: the launch has seen to that.
  template <typename Load, typename F>
  __device__ __forceinline__ void Pass(const Segment& row, bool first, Load&& load, F&& f) const {
    if constexpr (R == 1) {
      ForEachTurn(row, [&](const Run& run, int left) { load(run), f(run, left); });
    } else if (const Run run = FirstRun(row); run.j < row.end) {
      if (first) load(run);
      f(run, run.Before(row.end));
    }
  }

  // The same as ForEachTurn, but as often in every thread of the block, so `left` may be 0.
  template <typename F>
  __device__ __forceinline__ void ForEachTurnInStep(const Segment& segment, F&& f) const {
    Run run = FirstRun(segment);
    for (int64_t done = 0; done < length_; done += R * run.gap, run = run[R])
      f(run, run.Before(segment.end));
  }

  // The team's values, joined by a function that does not mind their order.
  template <typename T, typename F>
  __device__ __forceinline__ T Join(T value, F&& join) const {
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) {
      if (gap < size()) value = join(value, FromLane(value, threadIdx.x % 32 ^ gap));
    }
    if (size() <= 32) return value;
    const T* warps = ShareWithTeam(value);
    value = warps[0];
#pragma unroll 1
    for (int w = 1; w < size() / 32; ++w) value = join(value, warps[w]);
    return value;
  }

  // The sum of the values of the team's earlier threads, and in `total` that of all.
  template <typename T>
  __device__ __forceinline__ T Before(T value, T& total) const {
    const int lane = threadIdx.x % 32;
    const T before = BeforeInWarp(value, std::min(size(), 32), total, lane);
    if (size() <= 32) return before;
    const T* warps = ShareWithTeam(total);
    return BeforeInWarp(lane < size() / 32 ? warps[lane] : T{}, 32, total, rank() / 32) + before;
  }

 private:
  // The same among `width` lanes, for the lane `whose`.
  template <typename T>
  __device__ __forceinline__ static T BeforeInWarp(T value, int width, T& total, int whose) {
    const int lane = threadIdx.x % 32;
    for (int gap = 1; gap < width; gap *= 2) {
      const T earlier = FromLane(value, lane - gap);
      if ((lane & (width - 1)) >= gap) value = earlier + value;
    }
    const T before = FromLane(value, whose - 1);
    total = FromLane(value, lane | (width - 1));
    return (whose & (width - 1)) == 0 ? T{} : before;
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
  int size_ = 1;
  int in_block_;
};

// Sets the elements that lie `left` or more columns on.
template <typename Value, int R, int N>
__device__ __forceinline__ void Pad(Value (&values)[R][N], const Run& run, int left,
                                    Value padding) {
#pragma unroll
  for (int r = 0; r < R; ++r, left -= run.gap) {
    if (left >= N) continue;
#pragma unroll
    for (int n = 0; n < N; ++n) values[r][n] = n < left ? values[r][n] : padding;
  }
}

// Calls `f(values[r][n], that of tensor)` for each, half of the runs at a time to save registers.
template <TypeSet kSet, typename Value, int R, int N, typename F>
__device__ __forceinline__ void CombineWith(Value (&values)[R][N], const Tensor& tensor,
                                            const Run& run, F&& f) {
  constexpr int kPart = (R + 1) / 2;
#pragma unroll
  for (int first = 0; first < R; first += kPart) {
    if (first > 0 && run[first].j >= tensor.cols) return;
    Value others[kPart][N];
    LoadRuns<kSet>(tensor, run[first], others);
    ForEachElement(others, [&](Value other, int r, int n) { f(values[first + r][n], other); });
  }
}

// Calls `f.template operator()<N, R>()` with the form for passes over the rows of `tensors`: one
// that keeps a row in registers, if the types and its length allow, and else <kRun, 1>.
template <int kRun, typename F>
cudaError_t WithFormForPasses(std::initializer_list<Tensor> tensors, F&& f) {
  const Tensor& rows = *tensors.begin();
  if (AreAllIn<kCommonFloats | kBooleans>(tensors) && rows.cols <= TeamGrid<32>::kMostHeld &&
      !ops::WalksAcrossRows(rows))
    return WithRunsOrPairsFor<32>(tensors, f);
  return f.template operator()<kRun, 1>();
}

}  // namespace gemmd::kernels
