// Scale moves for a group whose dimensions are in device memory.
// Work: the host knows only the capacities, so it launches about as many blocks as the GPU holds.
//       Each block sums the members' sizes for itself, 256 members at a time, which saves a launch
//       and a workspace. All blocks therefore agree on whether the group fits before any of them
//       stores; then block i moves chunks i, i + blocks, and so on.
#include <cub/block/block_scan.cuh>

#include "gemmd/kernels/swizzle.h"
#include "kernels/grid.cuh"
#include "kernels/scale_tiles.cuh"

namespace gemmd::kernels {
namespace {

using Group = ops::ScaleGroup<Tensor>;
using ops::ScaleMove;
using scale_tiles::Entry;
using scale_tiles::kThreads;

constexpr int kBlocksPerSm = 6;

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
};

__device__ __forceinline__ uint64_t Dimension(const Tensor& varying, int64_t fixed,
                                              int64_t member) {
  return varying ? static_cast<const int64_t*>(varying.data)[member * varying.col_stride] : fixed;
}

// Describes a member as if it were the group's first. `entry` is left alone if there is none.
template <ScaleMove kMove>
__device__ __forceinline__ Extent Measure(const Group& group, int64_t member, Entry& entry) {
  if (member >= group.count) return {};
  // A negative dimension is a huge one here.
  const uint64_t rows = Dimension(group.member_rows, group.rows, member);
  const uint64_t cols = Dimension(group.member_cols, group.cols, member);
  if (rows > ops::kMaxGroupExtent || cols > ops::kMaxGroupExtent)
    return {.tiles = Extent::kTooLarge};

  const auto layouts = ops::GroupMember(kMove, group.recipe, group.columnwise, rows, cols);
  entry = scale_tiles::Prepare(kMove, {{layouts.input, group.input.data},
                                       {layouts.output, group.output.data},
                                       group.inexact,
                                       layouts.counted_lines});
  return {group.member_rows ? static_cast<uint32_t>(rows) : 0,
          group.member_cols ? static_cast<uint32_t>(cols) : 0,
          Extent::Clamp(entry.tiled_batch_stride / kTileBytes),
          Extent::Clamp(entry.compact_batch_stride / 16), entry.chunks()};
}

template <ScaleMove kMove>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    GroupKernel(const __grid_constant__ Group group, const Extent capacity) {
  using Scan = cub::BlockScan<Extent, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ Entry entries[kThreads];
  __shared__ uint32_t first_chunks[kThreads];

  // Describes members `first` onwards in shared memory, and returns what they take up with
  // `before`.
  auto describe = [&](int64_t first, const Extent& before) {
    Entry& entry = entries[threadIdx.x];
    Extent start, all;
    Scan(storage).ExclusiveScan(Measure<kMove>(group, first + threadIdx.x, entry), start, before,
                                cuda::std::plus<>(), all);
    entry.compact += int64_t{start.compact_vectors} * 16;
    entry.tiled += int64_t{start.tiles} * kTileBytes;
    first_chunks[threadIdx.x] = start.chunks;
    __syncthreads();
    return before + all;
  };

  // The first pass only checks. A group of one batch of members, the usual case, needs no second.
  const bool one_batch = group.count <= kThreads;
  uint32_t chunk = blockIdx.x;
#pragma unroll 1
  for (int pass = 0; pass < (one_batch ? 1 : 2); ++pass) {
    Extent total = {};
    for (int64_t first = 0; first < group.count; first += kThreads) {
      total = describe(first, total);
      const bool fits = total.rows <= capacity.rows && total.cols <= capacity.cols &&
                        total.tiles <= capacity.tiles &&
                        total.compact_vectors <= capacity.compact_vectors;
      if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<int32_t*>(group.fault.data) = !fits;
      if (!fits) return;
      for (; (one_batch || pass == 1) && chunk < total.chunks; chunk += gridDim.x) {
        const int member = __syncthreads_count(first_chunks[threadIdx.x] <= chunk) - 1;
        scale_tiles::MoveChunk<kMove>(entries[member], chunk - first_chunks[member]);
      }
      if (!one_batch) __syncthreads();
    }
  }
}

}  // namespace

cudaError_t Launch(const Group& group, cudaStream_t stream) {
  int device = 0;
  int sms = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (const cudaError_t error =
          cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device)) {
    return error;
  }
  const bool from_tiles = group.move == ScaleMove::kUnswizzle;
  const int64_t tiles = (from_tiles ? group.input : group.output).SpanBytes() / kTileBytes;
  const int64_t vectors = (from_tiles ? group.output : group.input).SpanBytes() / 16;
  auto clamp = [](int64_t n) -> uint32_t { return std::min<int64_t>(n, Extent::kTooLarge - 1); };
  const Extent capacity = {clamp(group.rows), clamp(group.cols), clamp(tiles), clamp(vectors), 0};
  const int64_t blocks = std::min<int64_t>(tiles / 32 + group.count, sms * kBlocksPerSm);
  return scale_tiles::WithMove(group.move, [&]<ScaleMove kMove>() {
    return LaunchBlocks(GroupKernel<kMove>, blocks, kThreads, stream, group, capacity);
  });
}

}  // namespace gemmd::kernels
