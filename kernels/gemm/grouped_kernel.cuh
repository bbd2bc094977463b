// Work:   pairs of blocks stay on the GPU and draw tiles from a counter. A block takes 128 of a
//         tile's columns, and each of its two multiplying warp groups 64. The weights are the
//         tensor cores' fixed-size operand and the rows their flexible one, so a tile is only as
//         tall as it needs to be.
// Memory: one warp of each block loads its weights, and half of the rows for both blocks. Slabs
//         pass through a ring in which each takes only its own size, so that short tiles, which
//         wait on memory, have more slabs in flight.
// FP8:    the tensor cores sum one slab of 128, which is then scaled and added in ordinary
//         arithmetic. Three more warps take turns at fetching the scales.
// Edges:  a tile may load rows of the next group, whose results are not stored.
#pragma once

#include "kernels/device/halves.cuh"
#include "kernels/gemm/grouped_tiles.cuh"
#include "kernels/gemm/hopper.cuh"

namespace gemmd::kernels::grouped {

using namespace hopper;

inline constexpr int kPair = 2;
inline constexpr int kBlockCols = kTileCols / kPair;
inline constexpr int kMultipliers = 2 * kGroupThreads;
inline constexpr int kThreads = kMultipliers + kGroupThreads;
inline constexpr int kScaleWarps = 3;

// FP8 needs registers for a second set of sums, and for their scales.
constexpr int MostRows(DataType type) { return IsFp8(type) ? 160 : 256; }

// The F32 scales of lines x k, with strides of 0 where they do not vary.
struct Scales {
  const float* data = nullptr;
  int64_t member_stride = 0;
  int64_t line_stride = 0;
  int64_t slab_stride = 0;
  int line_shift = 0;

  // The first scale of a line; null if there are none.
  __device__ const float* Of(int member, int line) const {
    return data ? data + member * member_stride + (line >> line_shift) * line_stride : nullptr;
  }
};

struct Expert {
  CUtensorMap weights;
  Scales scales;
  Scales multiplier;
};

struct Job {
  CUtensorMap half_tiles[MostRows(DataType::kBF16) / kRowUnit];  // Of A, for each height of tile.
  Expert stack;
  const Expert* list;  // If set, one for each group, instead of the stack.
  Scales row_scales;
  Tensor d;
  const int64_t* offsets;
  const int64_t* skip;
  uint32_t* counter;
  int groups;
  int slabs;
  bool multiplies;  // Whether any expert has a multiplier.

  __device__ const Expert& ExpertOf(int group) const { return list ? list[group] : stack; }
  __device__ int MemberOf(int group) const { return list ? 0 : group; }
};

struct Shared {
  static constexpr int kRingBytes = 200 << 10;
  static constexpr int kSlots = 8;  // Slabs in the ring at most.
  // A tile has at least one slab, so no warp can fall this many tiles behind the loads.
  static constexpr int kTiles = 2 * kSlots;
  static constexpr int kStagedRows = 64;

  char ring[kRingBytes];
  // Results on their way out, turned to row-major. The padding staggers the banks.
  uint16_t staged[2][kStagedRows][kPanelLines + 8];
  // For each 16 rows, the four that each of a quad's lanes has sums for.
  float4 scales[kSlots][MostRows(DataType::kF8E4M3) / kRowUnit][4];
  Tile tiles[kTiles];
  Barrier announced[kTiles];
  Barrier full[kSlots];
  Barrier empty[kSlots];
  Barrier scales_read[kSlots];  // Unlike a slab, they are this block's alone.

  __device__ Tile AwaitTile(uint32_t index) const {
    announced[index % kTiles].wait(index / kTiles % 2);
    return tiles[index % kTiles];
  }
};

// Where the slabs lie in the ring. Each warp follows it by itself, and all agree.
struct Cursor {
  uint32_t slab = 0;
  uint32_t offset = 0;

  __device__ static uint32_t SlabBytes(int units) {
    return 2 * kPanelBytes + units * kRowUnit * kBoxRowBytes;
  }
  __device__ int slot() const { return slab % Shared::kSlots; }
  __device__ uint32_t phase() const { return slab / Shared::kSlots % 2; }
  // Goes back to the start if a slab does not fit before the end, and returns the bytes left out.
  __device__ uint32_t MakeRoom(uint32_t bytes) {
    return offset + bytes > Shared::kRingBytes ? Shared::kRingBytes - std::exchange(offset, 0) : 0;
  }
  __device__ void Pass(uint32_t bytes) { ++slab, offset += bytes; }
};

// Gives both blocks their `index`-th tile. A whole warp calls this.
__device__ __forceinline__ void Announce(const Tile& tile, uint32_t index, Shared& shared) {
  const int lane = threadIdx.x % 32, block = lane / 4, field = lane % 4;
  if (block >= kPair) return;
  Barrier& barrier = shared.announced[index % Shared::kTiles];
  if (field == 0) barrier.arrive_and_expect_tx(sizeof(Tile), block);
  cute::store_shared_remote(
      field == 0   ? tile.group
      : field == 1 ? tile.first_row
      : field == 2 ? tile.rows
                   : tile.first_col,
      cute::cast_smem_ptr_to_uint(&shared.tiles[index % Shared::kTiles]) + 4 * field,
      cute::cast_smem_ptr_to_uint(&barrier), block);
}

template <DataType kType, bool kAlongK>
__device__ __forceinline__ void LoadSlabs(const Job& job, Shared& shared) {
  constexpr int kDepth = kBoxRowBytes * 8 / BitsOf(kType);
  // The next tile is drawn late, so that tiles start in the order of their numbers.
  constexpr int kDrawAhead = 3;
  const int lane = threadIdx.x % 32;
  const int rank = cute::block_rank_in_cluster();
  TileOrder<MostRows(kType)> order(job.offsets, job.groups, CeilDiv(job.d.cols, kTileCols));
  uint32_t number = blockIdx.x / kPair;
  Cursor cursor;
  uint32_t oldest = 0;    // The first slab that may still be in use.
  uint32_t position = 0;  // Bytes of the ring that have been passed.
  uint32_t start = 0;     // In lane i, the position of the slab in slot i.

  for (uint32_t index = 0;; ++index) {
    if (rank == 0) Announce(order.Find(__shfl_sync(kAllLanes, number, 0)), index, shared);
    const Tile tile = shared.AwaitTile(index);
    if (tile.rows == 0) return;
    const CUtensorMap& weights = job.ExpertOf(tile.group).weights;
    // An earlier launch may have had another map at this address.
    if (job.list)
      asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&weights)
                   : "memory");
    const uint32_t bytes = Cursor::SlabBytes(tile.units());
    const int half = tile.units() * kRowUnit / kPair * rank;

#pragma unroll 1
    for (int slab = 0; slab < job.slabs; ++slab, position += bytes, cursor.Pass(bytes)) {
      position += cursor.MakeRoom(bytes);
      for (; oldest != cursor.slab; ++oldest) {
        const uint32_t used =
            position + bytes - __shfl_sync(kAllLanes, start, oldest % Shared::kSlots);
        if (cursor.slab - oldest < Shared::kSlots && used <= Shared::kRingBytes) break;
        shared.empty[oldest % Shared::kSlots].wait(oldest / Shared::kSlots % 2);
      }
      if (lane == cursor.slot()) start = position;
      if (lane != 0) continue;
      if (rank == 0 && slab == max(job.slabs - kDrawAhead, 0)) number = atomicAdd(job.counter, 1);
      Barrier& full = shared.full[cursor.slot()];
      char* panels = shared.ring + cursor.offset;
      full.arrive_and_expect_tx(bytes);
#pragma unroll
      for (int p = 0; p < 2; ++p) {
        LoadPanel<kAlongK>(weights, job.MemberOf(tile.group),
                           tile.first_col + rank * kBlockCols + p * kPanelLines, slab * kDepth,
                           panels + p * kPanelBytes, full);
      }
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(
          &job.half_tiles[tile.units() - 1], WordOf(full), (1 << kPair) - 1, kCacheHint,
          panels + 2 * kPanelBytes + half * kBoxRowBytes, slab * kDepth, tile.first_row + half, 0);
    }
    // Each pair's first tile needed no drawing.
    number += gridDim.x / kPair;
  }
}

// Leaves the product of a row's scale and the weights' for every third slab.
__device__ __forceinline__ void LoadScales(const Job& job, Shared& shared, int turn) {
  constexpr int kRowsEach = MostRows(DataType::kF8E4M3) / 32;
  const int lane = threadIdx.x % 32;
  const int place = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
  Cursor cursor = {.slab = static_cast<uint32_t>(turn)};
  for (uint32_t index = 0;; ++index, turn -= job.slabs) {
    const Tile tile = shared.AwaitTile(index);
    if (tile.rows == 0) return;
    const int col =
        std::min<int>(tile.first_col + cute::block_rank_in_cluster() * kBlockCols, job.d.cols - 1);
    const Scales& of_expert = job.ExpertOf(tile.group).scales;
    const float* weights = of_expert.Of(job.MemberOf(tile.group), col);
    const int64_t weights_step = of_expert.slab_stride;
    const float* rows[kRowsEach];
#pragma unroll
    for (int r = 0; r < kRowsEach; ++r)
      rows[r] = job.row_scales.Of(0, tile.first_row + min(32 * r + lane, tile.rows - 1));
#pragma unroll 1
    for (; turn < job.slabs; turn += kScaleWarps, cursor.slab += kScaleWarps) {
      const float common = weights ? __ldg(weights + turn * weights_step) : 1;
      float own[kRowsEach];
#pragma unroll
      for (int r = 0; r < kRowsEach; ++r)
        own[r] = job.row_scales.data ? __ldg(rows[r] + turn * job.row_scales.slab_stride) : 1;
      shared.scales_read[cursor.slot()].wait(cursor.phase() ^ 1);
#pragma unroll
      for (int r = 0; r < kRowsEach; ++r)
        reinterpret_cast<float*>(shared.scales[cursor.slot()])[32 * r + place] = own[r] * common;
      shared.full[cursor.slot()].arrive();
    }
  }
}

template <DataType kType, bool kAlongK, int kUnits>
__device__ __forceinline__ void MultiplyTile(const Job& job, int group, Shared& shared,
                                             Cursor& cursor, float* sums) {
  constexpr int kRows = kUnits * kRowUnit;
  constexpr int kSums = kRows / 2;
  const uint32_t bytes = Cursor::SlabBytes(kUnits);
  [[maybe_unused]] float part[kSums];
  if constexpr (IsFp8(kType)) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = part[i] = 0;
  }
#pragma unroll 1
  for (int slab = 0; slab < job.slabs; ++slab, cursor.Pass(bytes)) {
    cursor.MakeRoom(bytes);
    const uint32_t panels = cute::cast_smem_ptr_to_uint(shared.ring) + cursor.offset;
    float* target = IsFp8(kType) ? part : sums;
    shared.full[cursor.slot()].wait(cursor.phase());
    [[maybe_unused]] float4 scales[kUnits];
    if constexpr (IsFp8(kType)) AwaitTurn(group);
    RunProducts<kSums>(target, [&] {
      MultiplyPanels<kType, kRows, kAlongK, true>(panels + group * kPanelBytes,
                                                  panels + 2 * kPanelBytes, target,
                                                  /*add=*/!IsFp8(kType) && slab > 0);
      if constexpr (IsFp8(kType)) {
        PassTurn(group);
        // Read while the tensor cores work, so that this group is soon ready for them again.
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit)
          scales[unit] = shared.scales[cursor.slot()][unit][threadIdx.x % 4];
      }
    });
    __syncwarp();
    shared.empty[cursor.slot()].arrive(threadIdx.x % 32, threadIdx.x % 32 < kPair);
    if constexpr (IsFp8(kType)) shared.scales_read[cursor.slot()].arrive();
    if constexpr (IsFp8(kType)) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const float4& four = scales[i / 8];
        sums[i] += part[i] * (i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z));
      }
    }
  }
}

// Calls `f.template operator()<units>()`.
template <int kLeast, int kMost, typename F>
__device__ __forceinline__ void WithUnits(int units, F&& f) {
  if constexpr (kLeast == kMost) {
    f.template operator()<kLeast>();
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    units <= kMiddle ? WithUnits<kLeast, kMiddle>(units, f)
                     : WithUnits<kMiddle + 1, kMost>(units, f);
  }
}

// Eight lanes hold adjacent columns, which in F32 fill a sector as they are.
template <int kSums>
__device__ __forceinline__ void StoreWide(const Tensor& d, const Tile& tile, int first_col,
                                          const float (&sums)[kSums]) {
  const int col = first_col + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  const int top = threadIdx.x % 4 * 2;
  const int rows = col < d.cols ? tile.rows - top : 0;
  const bool both = col + 8 < d.cols;
  float* to = static_cast<float*>(d.data) + (tile.first_row + top) * d.row_stride + col;
#pragma unroll
  for (int i = 0; i < kSums; i += 4, to += 8 * d.row_stride) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (2 * i + e >= rows) continue;
      to[e * d.row_stride] = sums[i + e];
      if (both) to[e * d.row_stride + 8] = sums[i + 2 + e];
    }
  }
}

template <DataType kResult, int kSums>
__device__ __forceinline__ void StoreHalves(const Tensor& d, const Tile& tile, int first_col,
                                            int group, Shared& shared, const float (&sums)[kSums]) {
  const int thread = threadIdx.x % kGroupThreads, lane = thread % 32;
  auto& staged = shared.staged[group];
  const int col = first_col + thread % 8 * 8;
  const int rows = col < d.cols ? tile.rows - thread / 8 : 0;
  uint16_t* to =
      static_cast<uint16_t*>(d.data) + (tile.first_row + thread / 8) * d.row_stride + col;
#pragma unroll
  for (int top = 0; top < 2 * kSums; top += Shared::kStagedRows) {
    if (top >= tile.rows) break;
    NamedBarrier::sync(kGroupThreads, group);
#pragma unroll
    for (int row = 0; row < Shared::kStagedRows && top + row < 2 * kSums; row += kRowUnit) {
      auto pair = [&](int i) {
        return PackPair<kResult>(sums[(top + row) / 2 + 2 * i], sums[(top + row) / 2 + 2 * i + 1]);
      };
      cute::SM90_U16x8_STSM_T::copy(
          pair(0), pair(1), pair(2), pair(3),
          reinterpret_cast<cute::uint128_t&>(
              staged[row + lane / 16 * 8 + lane % 8][thread / 32 * 16 + (lane & 8)]));
    }
    NamedBarrier::sync(kGroupThreads, group);
#pragma unroll
    for (int row = 0; row < Shared::kStagedRows; row += kRowUnit, to += kRowUnit * d.row_stride) {
      if (top + row < rows)
        *reinterpret_cast<uint4*>(to) =
            reinterpret_cast<const uint4&>(staged[row + thread / 8][thread % 8 * 8]);
    }
  }
}

__device__ __forceinline__ void ClearRowsAfterGroups(const Job& job) {
  const int64_t vectors = BytesOf(job.d.type, job.d.cols) / 16;
  for (int64_t row = job.offsets[job.groups] + blockIdx.x; row < job.d.rows; row += gridDim.x) {
    auto* to = reinterpret_cast<uint4*>(static_cast<char*>(job.d.data) +
                                        BytesOf(job.d.type, row * job.d.row_stride));
    for (int64_t v = threadIdx.x; v < vectors; v += kMultipliers) to[v] = {};
  }
}

template <DataType kType, bool kAlongK>
__device__ __forceinline__ void MultiplyTiles(const Job& job, Shared& shared, int group) {
  ClearRowsAfterGroups(job);
  Cursor cursor;
  float sums[MostRows(kType) / 2] = {};
  if constexpr (IsFp8(kType)) BeginTurns(group);

  for (uint32_t index = 0;; ++index) {
    const int units = __shfl_sync(kAllLanes, shared.AwaitTile(index).units(), 0);
    if (units == 0) return;
    const Tile tile = shared.tiles[index % Shared::kTiles];
    WithUnits<1, MostRows(kType) / kRowUnit>(units, [&]<int kUnits>() {
      MultiplyTile<kType, kAlongK, kUnits>(job, group, shared, cursor, sums);
    });
    const int first_col =
        tile.first_col + cute::block_rank_in_cluster() * kBlockCols + group * kPanelLines;
    if (const float* multiplier =
            job.multiplies ? job.ExpertOf(tile.group).multiplier.Of(job.MemberOf(tile.group), 0)
                           : nullptr) {
      const float factor = *multiplier;
#pragma unroll
      for (float& sum : sums) sum *= factor;
    }
    if (job.d.type == DataType::kF32) {
      StoreWide(job.d, tile, first_col, sums);
    } else if (job.d.type == DataType::kF16) {
      StoreHalves<DataType::kF16>(job.d, tile, first_col, group, shared, sums);
    } else {
      StoreHalves<DataType::kBF16>(job.d, tile, first_col, group, shared, sums);
    }
  }
}

template <DataType kType, bool kAlongK>
__global__ void __cluster_dims__(kPair, 1, 1) __launch_bounds__(kThreads, 1)
    GroupedGemmKernel(const __grid_constant__ Job job) {
  if (job.skip && *job.skip != 0) return;
  Shared& shared = SharedMemory<Shared>();
  if (threadIdx.x < Shared::kTiles) shared.announced[threadIdx.x].init(1);
  if (threadIdx.x < Shared::kSlots) {
    shared.full[threadIdx.x].init(IsFp8(kType) ? 1 + 32 : 1);
    shared.empty[threadIdx.x].init(kPair * kMultipliers / 32);
    shared.scales_read[threadIdx.x].init(kMultipliers);
  }
  cutlass::arch::fence_barrier_init();
  cute::cluster_sync();

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < kMultipliers / 32) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    MultiplyTiles<kType, kAlongK>(job, shared, warp / 4);
    // Neither block may leave while the other can still reach its shared memory.
    cute::cluster_sync();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (const int turn = warp - kMultipliers / 32; turn == kScaleWarps) {
      LoadSlabs<kType, kAlongK>(job, shared);
    } else if constexpr (IsFp8(kType)) {
      LoadScales(job, shared, turn);
    }
    __syncwarp();
    cute::cluster_sync();
  }
}

}  // namespace gemmd::kernels::grouped
