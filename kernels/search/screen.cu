// Work:   a block stays on the GPU with one band of queries, and takes its share of the table's
//         tiles. One warp loads slabs of the depth, and two warp groups multiply 64 queries each.
// Memory: the queries are loaded once if they fit, and otherwise with each slab.
// Scores: a thread has two queries. It notes which of its scores reach their bars, and only then
//         asks for places in the lists, so it waits for memory once at most in a tile.
#include "common/ops/selection.h"
#include "common/tensor/elements.h"
#include "kernels/device/grid.cuh"
#include "kernels/gemm/hopper.cuh"
#include "kernels/search/stage.cuh"

namespace gemmd::kernels::search {
namespace {

using namespace hopper;

constexpr int kDepth = kBoxRowBytes / 2;
constexpr int kSlabs = 4;
constexpr int kMultipliers = 2 * kGroupThreads;
constexpr int kThreads = kMultipliers + 32;
constexpr int kSums = kTileCols / 2;
// A bit for each sum. Sum i is for the thread's query i / 2 % 2.
constexpr int kWords = kSums / 32;
constexpr uint32_t OfQuery(int q) { return 0x33333333U << 2 * q; }

// What a thread fetches for two adjacent columns, on behalf of its warp group.
struct Terms {
  float bias[2];
  float scale[2];
  uint32_t mask[2];
};

struct Shared {
  struct Columns {
    float4 terms[kGroupThreads];
    // Ballots of the even and the odd columns: those that the mask allows, and those that exist.
    uint4 ballots[kWords];
  };

  // The tensor cores read on beyond a short band, into sums that nothing uses.
  char queries[88 << 10];
  char table[kSlabs][kTileCols * kBoxRowBytes];
  Columns columns[2][2];  // For each warp group, and for tiles in turn.
  Barrier full[kSlabs];
  Barrier empty[kSlabs];
};

// What one block does.
struct Work {
  int slabs;
  int top;          // Its first query, of the stage's.
  int queries_end;  // Of the stage's too.
  int band_bytes;   // In one slab.
  bool keeps_queries;

  __device__ explicit Work(const Stage& stage)
      : slabs(CeilDiv(stage.op.table.rows, kDepth)),
        top(blockIdx.x % stage.bands() * stage.band),
        queries_end(min(top + stage.band, stage.queries)),
        band_bytes(stage.band * kBoxRowBytes),
        keeps_queries(slabs <= int{sizeof(Shared::queries)} / band_bytes) {}

  // `number` counts the slabs of all tiles.
  __device__ char* QueriesIn(Shared& shared, int slab, uint32_t number) const {
    return shared.queries + (keeps_queries ? slab : number % kSlabs) * band_bytes;
  }
};

// Calls `f(first position, first column)` for each of the block's tiles.
template <typename F>
__device__ __forceinline__ void ForEachTile(const Stage& stage, F&& f) {
  const uint32_t bands = stage.bands(), step = gridDim.x / bands;
  const uint32_t first = stage.begin / kTileCols + blockIdx.x / bands;
  const uint32_t leap = uint64_t{step} * stage.stride % stage.spread;
  uint32_t number = uint64_t{first} * stage.stride % stage.spread;
#pragma unroll 1
  for (uint32_t tile = first; tile * kTileCols < stage.end; tile += step) {
    const bool spread = tile >= kLeadingTiles && tile < stage.op.table.cols / kTileCols;
    f(tile * kTileCols, (spread ? kLeadingTiles + number : tile) * kTileCols);
    if ((number += leap) >= stage.spread) number -= stage.spread;
  }
}

__device__ __forceinline__ void LoadSlabs(const Stage& stage, Shared& shared) {
  const Work work(stage);
  uint32_t number = 0;
  ForEachTile(stage, [&](int /*position*/, int left) {
    const bool with_queries = number == 0 || !work.keeps_queries;
    for (int slab = 0; slab < work.slabs; ++slab, ++number) {
      const int s = number % kSlabs;
      shared.empty[s].wait(number / kSlabs % 2 ^ 1);
      shared.full[s].arrive_and_expect_tx(sizeof(shared.table[s]) + with_queries * work.band_bytes);
      LoadPanel<true>(stage.table_map, 0, left, slab * kDepth, shared.table[s], shared.full[s]);
      if (!with_queries) continue;
      LoadPanel<true>(stage.queries_map, 0, stage.first_query + work.top, slab * kDepth,
                      work.QueriesIn(shared, slab, number), shared.full[s]);
    }
  });
}

template <DataType kType>
class Group {
 public:
  __device__ Group(const Stage& stage, Shared& shared)
      : stage_(stage),
        shared_(shared),
        group_(__shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0)),
        work_(stage) {
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int query = first_query() + 8 * q;
      if (!stage.first() && query < work_.queries_end) bars_[q] = stage.lists[query].bar;
    }
  }

  __device__ __forceinline__ void Run(int position, int left) {
    const int query = first_query();
    const Terms terms = Fetch(left);
    Multiply();
    const Shared::Columns& columns = Share(terms, left);
    const uint32_t real = (query < work_.queries_end ? OfQuery(0) : 0) |
                          (query + 8 < work_.queries_end ? OfQuery(1) : 0);
    if (real == 0) return;

    const uint32_t all = stage_.first() ? ~0U : 0;
    uint32_t hidden = all;
    float least[2];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const bool loses_ties = static_cast<uint32_t>(left) >= bars_[q].column;
      const uint32_t key = max(bars_[q].key + loses_ties, SortKey(-INFINITY));
      least[q] = ValueOfKey<float>(key);
      if (bars_[q].hidden_key >= key) hidden |= OfQuery(q);
    }
    uint32_t hits[kWords], allowed[kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const uint4 ballots = columns.ballots[w];
      allowed[w] = BitsOfSums(ballots.x, ballots.y);
      hits[w] = ((Score(w, columns, least) | all) & allowed[w] | hidden & ~allowed[w]) & real &
                BitsOfSums(ballots.z, ballots.w);
    }
    if ((hits[0] | hits[1] | hits[2] | hits[3]) != 0) Append(query, position, left, hits, allowed);
  }

 private:
  __device__ int first_query() const {
    return work_.top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  }
  __device__ int cols() const { return stage_.op.table.cols; }
  __device__ static int FirstColumn(int left) { return left + threadIdx.x % kGroupThreads * 2; }

  __device__ static uint32_t BitsOfSums(uint32_t even, uint32_t odd) {
    const int lane = threadIdx.x % 4;
    return (even >> lane & 0x11111111) * 5 + (odd >> lane & 0x11111111) * 10;
  }

  __device__ __forceinline__ Terms Fetch(int left) const {
    const ops::Search<Tensor>& op = stage_.op;
    Terms terms;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int64_t j = min(FirstColumn(left) + e, cols() - 1);
      terms.bias[e] = op.bias ? FloatAt(op.bias, 0, 0, j) : -0.0F;
      terms.scale[e] = op.scale ? FloatAt(op.scale, 0, 0, j) : 1;
      terms.mask[e] = op.mask ? LoadRaw<8>(op.mask.data, op.mask.Index(0, 0, j)) : 1;
    }
    return terms;
  }

  __device__ __forceinline__ const Shared::Columns& Share(const Terms& terms, int left) {
    Shared::Columns& columns = shared_.columns[group_][turn_ ^= 1];
    const int thread = threadIdx.x % kGroupThreads;
    columns.terms[thread] = {terms.bias[0], terms.bias[1], terms.scale[0], terms.scale[1]};
    const uint4 ballots = {__ballot_sync(kAllLanes, terms.mask[0]),
                           __ballot_sync(kAllLanes, terms.mask[1]),
                           __ballot_sync(kAllLanes, FirstColumn(left) < cols()),
                           __ballot_sync(kAllLanes, FirstColumn(left) + 1 < cols())};
    if (thread % 32 == 0) columns.ballots[thread / 32] = ballots;
    NamedBarrier::sync(kGroupThreads, group_);
    return columns;
  }

  __device__ __forceinline__ void Release(uint32_t number) {
    if (threadIdx.x % 32 == 0) shared_.empty[number % kSlabs].arrive();
  }

  __device__ __forceinline__ void Multiply() {
#pragma unroll
    for (float& sum : sums_) cute::warpgroup_fence_operand(sum);
#pragma unroll 1
    for (int slab = 0; slab < work_.slabs; ++slab, ++number_) {
      shared_.full[number_ % kSlabs].wait(number_ / kSlabs % 2);
      cute::warpgroup_arrive();
      MultiplyPanels<kType, kTileCols, true, true>(
          cute::cast_smem_ptr_to_uint(work_.QueriesIn(shared_, slab, number_)) +
              group_ * kPanelBytes,
          cute::cast_smem_ptr_to_uint(shared_.table[number_ % kSlabs]), sums_, /*add=*/slab > 0);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (slab > 0) Release(number_ - 1);
    }
    cute::warpgroup_wait<0>();
    Release(number_ - 1);
#pragma unroll
    for (float& sum : sums_) cute::warpgroup_fence_operand(sum);
  }

  // Turns a word's sums into scores, and tells which reach their bars.
  __device__ __forceinline__ uint32_t Score(int word, const Shared::Columns& columns,
                                            const float (&least)[2]) {
    const auto alpha = static_cast<float>(stage_.op.alpha);
    uint32_t hits = 0;
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const int i = 32 * word + bit;
      const float4 terms = columns.terms[i / 4 * 4 + threadIdx.x % 4];
      sums_[i] = fmaf(alpha, sums_[i], i % 2 ? terms.y : terms.x) * (i % 2 ? terms.w : terms.z);
      if (sums_[i] >= least[i / 2 % 2]) hits |= 1U << bit;
    }
    return hits;
  }

  __device__ __forceinline__ void Append(int query, int position, int left,
                                         const uint32_t (&hits)[kWords],
                                         const uint32_t (&allowed)[kWords]) const {
    const uint32_t first_column = left + threadIdx.x % 4 * 2;
    int places[2] = {};
    float hidden[2] = {};
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      int count = 0;
      uint32_t masked = 0;
#pragma unroll
      for (int w = 0; w < kWords; ++w)
        count += __popc(hits[w] & OfQuery(q)), masked |= hits[w] & OfQuery(q) & ~allowed[w];
      if (count > 0 && !stage_.first())
        places[q] = atomicAdd(&stage_.lists[query + 8 * q].count, count);
      if (masked != 0)
        hidden[q] = Load<float>(stage_.op.hidden, 0, stage_.first_query + query + 8 * q, 0);
    }
    // Loops, since the code for each of the sums in turn would not stay in the cache.
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
#pragma unroll 1
      for (uint32_t rest = hits[w]; rest != 0; rest &= rest - 1) {
        const int bit = __ffs(rest) - 1;
        const bool second = bit & 2;
        const uint32_t column = first_column + 64 * w + bit / 4 * 8 + bit % 2;
        const int place = stage_.first() ? column - left + position
                          : second       ? places[1]++
                                         : places[0]++;
        const float score = Pick<32>(sums_ + 32 * w, bit);
        const float instead = second ? hidden[1] : hidden[0];
        Entry* const entries = stage_.entries + (query + 8 * second) * stage_.room;
        entries[place] = {allowed[w] >> bit & 1 ? score : instead, column};
      }
    }
  }

  // values[index], which leaves the values in their registers.
  template <int N>
  __device__ __forceinline__ static float Pick(const float* values, int index) {
    if constexpr (N == 1) {
      return values[0];
    } else {
      const float low = Pick<N / 2>(values, index), high = Pick<N / 2>(values + N / 2, index);
      return index & N / 2 ? high : low;
    }
  }

  const Stage& stage_;
  Shared& shared_;
  const int group_;
  const Work work_;
  uint32_t number_ = 0;  // Of the next slab.
  int turn_ = 0;
  Bar bars_[2] = {};
  float sums_[kSums] = {};
};

template <DataType kType>
__global__ void __launch_bounds__(kThreads, 1) ScreenKernel(const __grid_constant__ Stage stage) {
  Shared& shared = SharedMemory<Shared>();
  const Work work(stage);
  const int multipliers = CeilDiv(work.queries_end - work.top, kPanelLines) * kGroupThreads;
  if (threadIdx.x < kSlabs) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(multipliers / 32);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  AwaitEarlierKernels();
  if (threadIdx.x >= multipliers) {
    if (threadIdx.x == kMultipliers) LoadSlabs(stage, shared);
    return;
  }
  Group<kType> group(stage, shared);
  ForEachTile(stage, [&](int position, int left) {
    group.Run(position, left);
    __syncwarp();
  });
}

}  // namespace

cudaError_t Screen(const Stage& stage, cudaStream_t stream) {
  const int64_t across = std::clamp<int64_t>(MultiprocessorsOf(stream) / stage.bands(), 1,
                                             CeilDiv(stage.end - stage.begin, kTileCols));
  return LaunchWithSharedMemory<Start::kEarly>(
      stage.op.table.type == DataType::kF16 ? ScreenKernel<DataType::kF16>
                                            : ScreenKernel<DataType::kBF16>,
      across * stage.bands(), kThreads, sizeof(Shared) + kBoxAlignment, stream, stage);
}

}  // namespace gemmd::kernels::search
