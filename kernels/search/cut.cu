// Work: a block owns a query's list. Entries lie there in no order, but no two candidates are
//       equal, so the result does not depend on timing.
#include "kernels/search/candidates.cuh"
#include "kernels/search/stage.cuh"

namespace gemmd::kernels::search {
namespace {

using namespace selection;
using Kept = Candidates<uint64_t>;

constexpr int kEach = 8;
constexpr int kTurn = kEach * kThreads;

// Leaves from k to `most` of the best among the candidates, and returns a bar that k reach.
__device__ uint64_t Collect(const Entry* entries, int count, int k, int most, Kept& kept) {
  auto load = [&](int first, Entry(&loaded)[kEach]) {
#pragma unroll
    for (int n = 0; n < kEach; ++n)
      loaded[n] = entries[min(first + n * kThreads + static_cast<int>(threadIdx.x), count - 1)];
  };
  uint64_t bar = 0;
  Entry next[kEach];
  load(0, next);
  for (int first = 0; first < count; first += kTurn) {
    uint64_t numbers[kEach];
    uint32_t hits = 0;
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      numbers[n] = Kept::Of(SortKey(next[n].score), next[n].column);
      hits |= (numbers[n] >= bar && first + n * kThreads + threadIdx.x < count) << n;
    }
    const bool last = first + kTurn >= count;
    if (!last) load(first + kTurn, next);
    int place = hits != 0 ? kept.Reserve(__popc(hits)) : 0;
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      if (hits >> n & 1) kept[place++] = numbers[n];
    }
    if (__syncthreads_or(place > CrowdOf(k)) || last)
      bar = std::max(bar, kept.Cut(k, last ? most : AboutOf(k)));
  }
  return bar;
}

__global__ void __launch_bounds__(kThreads, 4) CutKernel(const __grid_constant__ Stage stage) {
  extern __shared__ uint64_t numbers[];
  __shared__ Kept::Shared shared;
  const ops::Search<Tensor>& op = stage.op;
  const int k = op.k(), query = stage.first_query + blockIdx.x;
  List& list = stage.lists[blockIdx.x];
  Entry* const entries = stage.entries + blockIdx.x * stage.room;
  AwaitEarlierKernels();
  const int count = stage.first() ? stage.end : list.count;
  if (!stage.first() && !stage.last() && count <= CrowdOf(k)) return;

  Kept kept(numbers, shared);
  auto entry_at = [&](int place) {
    return Entry{Kept::ScoreAt<float>(kept[place]), kept.ColumnAt(place)};
  };
  const int sorted = SortedOf(k, op.table.cols);
  const uint64_t bar = Collect(entries, count, k, stage.last() ? sorted : AboutOf(k), kept);
  if (stage.last()) {
    kept.Sort(sorted);
    for (int rank = threadIdx.x; rank < k; rank += kThreads) {
      const Entry entry = entry_at(rank);
      FloatAt(op.scores, 0, query, rank) = entry.score;
      static_cast<int64_t*>(op.indices.data)[op.indices.Index(0, query, rank)] = entry.column;
    }
    return;
  }
  for (int place = threadIdx.x; place < kept.count(); place += kThreads)
    entries[place] = entry_at(place);
  if (threadIdx.x != 0) return;
  const float hidden = op.mask ? Load<float>(op.hidden, 0, query, 0) : NAN;
  list = {{static_cast<uint32_t>(bar >> 32), ~static_cast<uint32_t>(bar), SortKey(hidden)},
          kept.count()};
}

}  // namespace

cudaError_t Cut(const Stage& stage, cudaStream_t stream) {
  return LaunchWithSharedMemory<Start::kEarly>(CutKernel, stage.queries, kThreads,
                                               SharedBytesFor<uint64_t>(stage.op.k(), kTurn),
                                               stream, stage);
}

}  // namespace gemmd::kernels::search
