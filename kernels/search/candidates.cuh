// The elements of a row that may be among its best k, which a block keeps in shared memory.
#pragma once

#include <algorithm>
#include <bit>

#include "common/ops/selection.h"
#include "kernels/device/grid.cuh"

namespace gemmd::kernels::selection {

inline constexpr int kThreads = 256;

// Candidates beyond this many are cut back. It leaves room to sort k too.
constexpr int CrowdOf(int k) { return 2 * k + 256; }
// A cut that is not the last may leave this many, which spares it the last digits.
constexpr int AboutOf(int k) { return k + k / 8 + 16; }
// The places that are sorted in the end, of a row with `cols` elements.
constexpr int SortedOf(int k, int64_t cols) {
  return std::bit_ceil<unsigned>(std::max<int64_t>(k, std::min<int64_t>(cols, 64)));
}

// For a block that adds up to `turn` candidates between two looks at their number.
template <typename Number>
constexpr int SharedBytesFor(int k, int turn) {
  auto bytes = [turn](int k) { return (CrowdOf(k) + turn) * int{sizeof(Number)}; };
  // A large request for shared memory must always be the same.
  return bytes(bytes(k) > 46 << 10 ? ops::kMaxTopK : k);
}

// A candidate is one number: its key, then its inverted column within the segment. So no two are
// equal, and the larger is the better.
template <typename Number>
class Candidates {
 public:
  static constexpr int kHalf = 4 * sizeof(Number);
  using Half = RawOf<kHalf>;

  struct Shared {
    int count;
    int bins[kThreads];
    int digit;  // Of the last bin that a selection needs.
    int above;  // Candidates in higher bins.
  };

  __device__ Candidates(Number* numbers, Shared& shared) : numbers_(numbers), shared_(shared) {
    if (threadIdx.x == 0) shared_.count = 0;
    __syncthreads();
  }

  __device__ static Number Of(Half key, Half column) { return Number{key} << kHalf | ~column; }
  // What a score must not be under if it is to reach `bar`. It may be NaN.
  template <typename Acc>
  __device__ static Acc ScoreAt(Number bar) {
    return ValueOfKey<Acc>(static_cast<decltype(SortKey(Acc{}))>(bar >> kHalf));
  }
  __device__ int count() const { return shared_.count; }
  __device__ Half ColumnAt(int place) const { return ~static_cast<Half>(numbers_[place]); }

  // Makes room for `count` more, and returns the place of the first.
  __device__ int Reserve(int count) { return atomicAdd(&shared_.count, count); }
  __device__ Number& operator[](int place) { return numbers_[place]; }

  // Keeps the best k at least and `most` at most, and returns a bar that just those reach. The
  // whole block calls this and the next two.
  __device__ Number Cut(int k, int most) {
    const int count = shared_.count;
    int kept = 0;
    const Number bar = Select(count, k, most, kept);
    if (kept == count) return bar;

    if (threadIdx.x == 0) shared_.count = 0;
    for (int first = 0; first < count; first += kThreads) {
      const bool real = first + threadIdx.x < count;
      const Number number = real ? numbers_[first + threadIdx.x] : 0;
      __syncthreads();
      if (real && number >= bar) numbers_[Reserve(1)] = number;
    }
    __syncthreads();
    return bar;
  }

  // A bar that at least k of the threads' `numbers` reach, if there are so many. It is called while
  // there are no candidates, and leaves none.
  template <int kCount>
  __device__ Number BarAmong(const Number (&numbers)[kCount], int k) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) numbers_[n * kThreads + threadIdx.x] = numbers[n];
    __syncthreads();
    int kept = 0;
    return Select(kCount * kThreads, k, AboutOf(k), kept);
  }

  // A bitonic sort, best first, of `size` places, a power of two.
  __device__ void Sort(int size) {
    for (int i = shared_.count + threadIdx.x; i < size; i += kThreads) numbers_[i] = 0;
    __syncthreads();
    for (int length = 2; length <= size; length *= 2) {
      for (int gap = length / 2; gap > 0; gap /= 2) {
        for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
          const int left = 2 * pair - (pair & (gap - 1));
          const Number a = numbers_[left], b = numbers_[left + gap];
          if ((b > a) == !(left & length)) numbers_[left] = b, numbers_[left + gap] = a;
        }
        __syncthreads();
      }
    }
  }

 private:
  // Finds such a bar among the first `count`, settling its digits from the top.
  __device__ Number Select(int count, int k, int most, int& kept) {
    Number bar = 0;
    int above = 0;  // Candidates that beat the bar in the settled digits.
    kept = count;
    for (int shift = 2 * kHalf - 8; kept > most; shift -= 8) {
      shared_.bins[threadIdx.x] = 0;
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += kThreads) {
        const Number digit = (numbers_[i] ^ bar) >> shift;
        if (digit < kThreads) atomicAdd(&shared_.bins[static_cast<int>(digit)], 1);
      }
      __syncthreads();
      if (threadIdx.x < 32) FindBin(k - above);
      __syncthreads();
      bar |= Number(shared_.digit) << shift;
      above += shared_.above;
      kept = above + shared_.bins[shared_.digit];
      __syncthreads();
    }
    return bar;
  }

  // The bin that holds the `wanted`-th best. A warp calls this.
  __device__ void FindBin(int wanted) {
    constexpr int kEach = kThreads / 32;
    const int top = kThreads - 1 - threadIdx.x * kEach;
    int own = 0;
#pragma unroll
    for (int n = 0; n < kEach; ++n) own += shared_.bins[top - n];
    int above = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, above, distance);
      if (threadIdx.x >= distance) above += before;
    }
    above -= own;
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int bin = shared_.bins[top - n];
      if (above < wanted && wanted <= above + bin) shared_.digit = top - n, shared_.above = above;
      above += bin;
    }
  }

  Number* numbers_;
  Shared& shared_;
};

}  // namespace gemmd::kernels::selection
