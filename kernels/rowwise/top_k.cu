// The k largest elements of each segment of each row.
// Work: a block reads its segment once, from the left, and collects in shared memory the elements
//       that reach a bar. When the collection grows crowded, a radix selection cuts it back to
//       about k and raises the bar. On most data few elements qualify, and the pass runs at the
//       speed of the reads. The first bar comes from the best elements of a few groups, so that not
//       all of the first turn's are collected. Only the last k are sorted.
#include <bit>

#include "common/ops/selection.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/many_runs.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kThreads = 256;

using TopK = ops::TopK<Tensor>;

// Candidates beyond this many are cut back. It leaves room to sort k too.
constexpr int CrowdOf(int k) { return 2 * k + 256; }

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
    return Select(kCount * kThreads, k, k + k / 8 + 16, kept);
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

template <typename Acc, int R, int N>
__device__ __forceinline__ void LoadScores(const TopK& op, const Run& run, Acc (&scores)[R][N]) {
  constexpr TypeSet kTypes = R > 1 ? kCommonFloats : ~TypeSet{0};
  LoadRuns<kTypes>(op.input, run, scores);
  if constexpr (!std::is_integral_v<Acc>) {
    if (op.scale) {
      Acc scales[R][N];
      LoadRuns<kTypes>(op.scale, run, scales);
      ForEachElement(scores, [&](Acc& x, int r, int n) { x *= scales[r][n]; });
    }
    if (op.mask) {
      uint32_t mask[R][N];
      LoadRuns<kBooleans>(op.mask, run, mask);
      const Acc hidden = Load<Acc>(op.hidden, run.b, run.i, 0);
      ForEachElement(scores, [&](Acc& x, int r, int n) { x = mask[r][n] ? x : hidden; });
    }
  }
}

template <typename Acc, typename Number, int N, int R>
__global__ void __launch_bounds__(kThreads, 4)
    TopKKernel(const __grid_constant__ TopK op, int64_t blocks, int sorted) {
  constexpr int kTurn = kThreads * R * N;
  constexpr int kGroups = R * N / 4;
  using List = Candidates<Number>;
  extern __shared__ uint4 memory[];
  __shared__ typename List::Shared shared;
  const int k = op.k();
  const int64_t length = op.input.cols / op.segments;
  AwaitEarlierKernels();

  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t b = block;
    const int64_t segment = SplitOff(b, op.segments);
    const int64_t i = SplitOff(b, op.input.rows);
    const int64_t begin = segment * length;
    const int64_t end = segment == op.segments - 1 ? op.input.cols : begin + length;
    const int64_t start = begin / N * N;
    List candidates(reinterpret_cast<Number*>(memory), shared);

    Number bar = 0;
    for (int64_t first = start; first < end; first += kTurn) {
      const Run run = {b, i, first + threadIdx.x * N, 1, kThreads * N};
      if (threadIdx.x == 0)
        Prefetch(op.input, b, i, first + kTurn, std::min(first + 2 * kTurn, end));
      Acc scores[R][N];
      LoadScores(op, run, scores);
      const auto column = static_cast<typename List::Half>(run.j - start);
      auto number_of = [&](int r, int n) {
        return List::Of(SortKey(scores[r][n]), column + run.Offset(r, n));
      };
      if (R > 1 && first == start && first + kTurn <= end && 2 * k <= kGroups * kThreads) {
        // Fewer than four elements lie before `begin`, so every group has a best.
        Number best[kGroups] = {};
        ForEachElement(scores, [&](Acc, int r, int n) {
          Number& group = best[(r * N + n) / 4];
          if (run.j + run.Offset(r, n) >= begin) group = std::max(group, number_of(r, n));
        });
        bar = candidates.BarAmong(best, k);
      }
      // Most elements fall to one comparison.
      const Acc least = List::template ScoreAt<Acc>(bar);
      uint32_t hits = 0;
#pragma unroll
      for (int r = 0; r < R; ++r) {
        bool any = std::is_integral_v<Acc>;
#pragma unroll
        for (int n = 0; n < N; ++n) any |= !(scores[r][n] < least);
        if (!any) continue;
#pragma unroll
        for (int n = 0; n < N; ++n) hits |= (number_of(r, n) >= bar) << r * N + n;
      }
      if (first < begin || first + kTurn > end) {
        ForEachElement(scores, [&](Acc, int r, int n) {
          const int64_t j = run.j + run.Offset(r, n);
          hits &= ~((j < begin || j >= end) << r * N + n);
        });
      }
      int place = 0;
      if (hits != 0) {
        place = candidates.Reserve(__popc(hits));
        ForEachElement(scores, [&](Acc, int r, int n) {
          if (hits >> r * N + n & 1) candidates[place++] = number_of(r, n);
        });
      }
      const bool last = first + kTurn >= end;
      if (__syncthreads_or(place > CrowdOf(k)) || last)
        bar = std::max(bar, candidates.Cut(k, last ? sorted : k + k / 8 + 16));
    }
    candidates.Sort(sorted);

    for (int rank = threadIdx.x; rank < k; rank += kThreads) {
      const int64_t column = start + candidates.ColumnAt(rank);
      const int64_t place = segment * k + rank;
      const int64_t index =
          op.labels ? static_cast<const int64_t*>(op.labels.data)[op.labels.Index(b, i, column)]
                    : column;
      static_cast<int64_t*>(op.indices.data)[op.indices.Index(b, i, place)] =
          op.first_index + index;
      Store(op.scores, b, i, place, ScoreOf<Acc>(op, b, i, column));
    }
    __syncthreads();
  }
}

template <typename Acc, typename Number, int N, int R>
cudaError_t LaunchWith(const TopK& op, cudaStream_t stream) {
  const int64_t blocks = op.input.batch * op.input.rows * op.segments;
  const int k = op.k();
  auto bytes = [](int k) { return (CrowdOf(k) + kThreads * R * N) * sizeof(Number); };
  // A large request for shared memory must always be the same.
  const int shared_bytes = bytes(bytes(k) > 46 << 10 ? ops::kMaxTopK : k);
  const int sorted =
      std::bit_ceil<unsigned>(std::max<int64_t>(k, std::min<int64_t>(op.input.cols, 64)));
  return LaunchWithSharedMemory<Start::kEarly>(TopKKernel<Acc, Number, N, R>, blocks, kThreads,
                                               shared_bytes, stream, op, blocks, sorted);
}

}  // namespace

cudaError_t Launch(const TopK& op, cudaStream_t stream) {
  // A column takes half of a candidate's bits. The last segment also has the remainder.
  if (AreAllIn<kCommonFloats>({op.input, op.scale}) &&
      op.input.cols / op.segments + op.segments < int64_t{1} << 31) {
    return WithRunsFor<16, 4>({op.input, op.scale, op.mask}, [&]<int N, int R>() {
      return LaunchWith<float, uint64_t, N, R>(op, stream);
    });
  }
  return WithScoreType(op.input.type, [&]<typename Acc>() {
    return LaunchWith<Acc, unsigned __int128, 4, 1>(op, stream);
  });
}

}  // namespace gemmd::kernels
