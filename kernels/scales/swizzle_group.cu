// Scale moves for a group whose dimensions are in device memory.
// Work: the host knows only the capacities, so it launches about as many blocks as the GPU holds.
//       Each block sums the members' sizes for itself, a page of 256 members at a time, which saves
//       a launch and a workspace. All blocks therefore agree on whether the group fits before any
//       of them stores; then block i moves chunks i, i + blocks, and so on.
#include <cub/warp/warp_scan.cuh>

#include "gemmd/kernels/swizzle.h"
#include "kernels/device/grid.cuh"
#include "kernels/scales/scale_tiles.cuh"

namespace gemmd::kernels {
namespace {

using Group = ops::ScaleGroup<Tensor>;
using ops::ScaleMove;
using scale_tiles::Entry;
using scale_tiles::kThreads;

constexpr int kBlocksPerSm = 4;
constexpr int kWarps = kThreads / 32;

// What members take up. Each field saturates, so no sum wraps around to look small. A tiled array
// is a multiple of 512 bytes and a compact one of 16.
struct Extent {
  static constexpr uint32_t kTooLarge = UINT32_MAX;

  uint32_t rows;
  uint32_t cols;
  uint32_t tiles;
  uint32_t compact_vectors;
  uint32_t chunks;

  __device__ static uint32_t Clamp(uint64_t n) { return min(n, uint64_t{kTooLarge}); }
  __device__ static uint32_t Add(uint32_t a, uint32_t b) { return a + min(b, ~a); }
  __device__ Extent operator+(const Extent& o) const {
    return {Add(rows, o.rows), Add(cols, o.cols), Add(tiles, o.tiles),
            Add(compact_vectors, o.compact_vectors), Add(chunks, o.chunks)};
  }
  __device__ bool FitsIn(const Extent& room) const {
    return rows <= room.rows && cols <= room.cols && tiles <= room.tiles &&
           compact_vectors <= room.compact_vectors;
  }
};

__device__ __forceinline__ uint64_t Dimension(const Tensor& varying, int64_t fixed,
                                              int64_t member) {
  return varying ? static_cast<const int64_t*>(varying.data)[member * varying.col_stride] : fixed;
}

// Describes a member as if it were the group's first.
template <ScaleMove kMove>
__device__ __forceinline__ Extent Measure(const Group& group, int64_t member, Entry& entry) {
  // A negative dimension is a huge one here.
  const uint64_t rows = Dimension(group.member_rows, group.rows, member);
  const uint64_t cols = Dimension(group.member_cols, group.cols, member);
  if ((rows | cols) > ops::kMaxGroupExtent) return {.tiles = Extent::kTooLarge};

  // A recipe that is known when compiling, or nearly, folds most of the arithmetic away.
  const Recipe recipe = kMove == ScaleMove::kBlock1dToMxfp8   ? Recipe::kBlock1d
                        : kMove == ScaleMove::kBlock2dToMxfp8 ? Recipe::kBlock2d
                                                              : group.recipe;
  constexpr bool kFromFloats = ops::ReadsFloats(kMove);
  __builtin_assume(kFromFloats || HasByteScales(recipe));
  const auto layouts = ops::GroupMember(kMove, recipe, group.columnwise,
                                        static_cast<uint32_t>(rows), static_cast<uint32_t>(cols));
  entry = scale_tiles::Prepare(kMove, {{layouts.input, group.input.data},
                                       {layouts.output, group.output.data},
                                       group.inexact,
                                       layouts.counted_lines});
  return {group.member_rows ? static_cast<uint32_t>(rows) : 0,
          group.member_cols ? static_cast<uint32_t>(cols) : 0,
          Extent::Clamp(entry.tiled_batch_stride / kTileBytes),
          Extent::Clamp(entry.compact_batch_stride / 16), entry.chunks()};
}

// Up to kThreads members, in shared memory.
struct Page {
  Entry entries[kThreads];
  uint32_t chunk_ends[kThreads];
  Extent warp_sums[kWarps];
  Extent total;  // Of these members and all before them.
  cub::WarpScan<Extent>::TempStorage storage[kWarps];

  // The whole block calls this, but warps without a member only keep the barriers.
  template <ScaleMove kMove>
  __device__ void Read(const Group& group, int64_t first, int count) {
    const int warp = threadIdx.x / 32;
    const bool mine = threadIdx.x < count;
    Extent own = {};
    Extent end = {};
    if (warp * 32 < count) {
      if (mine) own = Measure<kMove>(group, first + threadIdx.x, entries[threadIdx.x]);
      cub::WarpScan<Extent>(storage[warp]).InclusiveScan(own, end, cuda::std::plus<>());
      if (threadIdx.x % 32 == 31) warp_sums[warp] = end;
      if (first > 0) end = end + total;
    }
    __syncthreads();
    if (mine) {
      for (int earlier = 0; earlier < warp; ++earlier) end = end + warp_sums[earlier];
      entries[threadIdx.x].compact += int64_t{end.compact_vectors - own.compact_vectors} * 16;
      entries[threadIdx.x].tiled += int64_t{end.tiles - own.tiles} * kTileBytes;
      chunk_ends[threadIdx.x] = end.chunks;
      if (threadIdx.x == count - 1) total = end;
    }
    __syncthreads();
  }

  // Each warp finds the member for itself, so that none waits for another between chunks.
  __device__ int MemberOf(uint32_t chunk, int count) const {
    int member = 0;
    for (int i = threadIdx.x % 32; i < count; i += 32) member += chunk_ends[i] <= chunk;
    return __reduce_add_sync(kAllLanes, member);
  }
};

template <ScaleMove kMove>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    GroupKernel(const __grid_constant__ Group group, const Extent capacity) {
  __shared__ Page page;
  AwaitEarlierKernels();
  // The first pass only checks. A group of one page, the usual case, needs no second.
  const bool one_page = group.count <= kThreads;
  uint32_t chunk = blockIdx.x;
#pragma unroll 1
  for (int moving = one_page; moving < 2; ++moving) {
    for (int64_t first = 0; first < group.count; first += kThreads) {
      const int count = min(group.count - first, int64_t{kThreads});
      page.Read<kMove>(group, first, count);
      const bool fits = page.total.FitsIn(capacity);
      if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<int32_t*>(group.fault.data) = !fits;
      if (!fits) return;
      for (; moving && chunk < page.total.chunks; chunk += gridDim.x) {
        const int member = page.MemberOf(chunk, count);
        const Entry& entry = page.entries[member];
        scale_tiles::MoveChunk<kMove>(entry, 0, chunk - (page.chunk_ends[member] - entry.chunks()));
      }
      if (!one_page) __syncthreads();
    }
  }
}

}  // namespace

cudaError_t Launch(const Group& group, cudaStream_t stream) {
  const bool from_tiles = group.move == ScaleMove::kUnswizzle;
  const int64_t tiles = (from_tiles ? group.input : group.output).SpanBytes() / kTileBytes;
  const int64_t vectors = (from_tiles ? group.output : group.input).SpanBytes() / 16;
  auto clamp = [](int64_t n) -> uint32_t { return std::min<int64_t>(n, Extent::kTooLarge - 1); };
  const Extent capacity = {clamp(group.rows), clamp(group.cols), clamp(tiles), clamp(vectors), 0};
  const int64_t blocks =
      std::min<int64_t>(tiles / 32 + group.count, CurrentGpu().multiprocessors * kBlocksPerSm);
  return scale_tiles::WithMove(group.move, [&]<ScaleMove kMove>() {
    return LaunchBlocks<Start::kEarly>(GroupKernel<kMove>, blocks, kThreads, stream, group,
                                       capacity);
  });
}

}  // namespace gemmd::kernels
