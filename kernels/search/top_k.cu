// The k largest elements of each segment of each row.
// Work: a block reads its segment once, from the left, and collects in shared memory the elements
//       that reach a bar. When the collection grows crowded, a radix selection cuts it back to
//       about k and raises the bar. On most data few elements qualify, and the pass runs at the
//       speed of the reads. The first bar comes from the best elements of a few groups, so that not
//       all of the first turn's are collected. Only the last k are sorted.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/many_runs.cuh"
#include "kernels/search/candidates.cuh"

namespace gemmd::kernels {
namespace {

using namespace selection;
using TopK = ops::TopK<Tensor>;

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
        bar = std::max(bar, candidates.Cut(k, last ? sorted : AboutOf(k)));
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
  const int shared_bytes = SharedBytesFor<Number>(k, kThreads * R * N);
  return LaunchWithSharedMemory<Start::kEarly>(TopKKernel<Acc, Number, N, R>, blocks, kThreads,
                                               shared_bytes, stream, op, blocks,
                                               SortedOf(k, op.input.cols));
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
