// Moves scales between a compact array and 512-byte tiles, in registers.
//
// A tile is 32 vectors of 16 bytes. Vector r holds four words, for lines r, r + 32, r + 64 and
// r + 96, and each word holds that line's scales for four blocks.
//
// The unit of work is a "quad": four tiles that are adjacent along the blocks, which is 16 bytes
// from each of 128 lines. 32 threads move a quad, and a thread block moves a chunk of 8 quads.
// Every access to an aligned array covers whole 32-byte sectors.
#pragma once

#include <cstdint>

#include "common/ops/scale_math.h"
#include "gemmd/scale_ops.h"
#include "kernels/device/grid.cuh"
#include "kernels/device/lanes.cuh"

namespace gemmd::kernels::scale_tiles {

using ops::ScaleMove;

inline constexpr int kThreads = 256;
inline constexpr int kQuadsInChunk = kThreads / 32;

// A ScaleArray, cut down to what a thread block needs so that it loads in few instructions.
struct alignas(16) Entry {
  uint8_t* compact;
  uint8_t* tiled;
  unsigned long long* inexact;
  int64_t line_stride;  // Of the compact side, in bytes.
  int64_t block_stride;
  int64_t compact_batch_stride;
  int64_t tiled_batch_stride;
  int64_t batch;
  uint32_t lines;  // The compact side's extents.
  uint32_t line_blocks;
  uint32_t counted_lines;
  uint32_t tiles_down;
  uint32_t tiles_across;

  __host__ __device__ uint32_t quads_across() const { return (tiles_across + 3) / 4; }
  __host__ __device__ uint32_t quads() const { return tiles_down * quads_across(); }
  __host__ __device__ uint32_t chunks() const {
    return (quads() + kQuadsInChunk - 1) / kQuadsInChunk;
  }
  __host__ __device__ int64_t blocks() const { return batch * chunks(); }
};

GEMMD_INLINE Entry Prepare(ScaleMove move, const ops::ScaleArray<Tensor>& array) {
  const Tensor compact = move == ScaleMove::kUnswizzle ? array.output : array.input;
  const Tensor tiled = move == ScaleMove::kUnswizzle ? array.input : array.output;
  const int size = ops::ReadsFloats(move) ? sizeof(float) : 1;
  return {static_cast<uint8_t*>(compact.data),
          static_cast<uint8_t*>(tiled.data),
          static_cast<unsigned long long*>(array.inexact.data),
          compact.row_stride * size,
          compact.col_stride * size,
          compact.batch_stride * size,
          tiled.batch_stride,
          tiled.batch,
          static_cast<uint32_t>(compact.rows),
          static_cast<uint32_t>(compact.cols),
          static_cast<uint32_t>(array.counted_lines),
          static_cast<uint32_t>(tiled.rows / kTileLines),
          static_cast<uint32_t>(tiled.cols / kTileBlocks)};
}

// One thread's 64 bytes: words[t][g] belongs to tile t of the quad, and to its g-th 32 lines.
using Words = uint32_t[4][4];

struct Place {
  uint32_t tile_row;
  uint32_t tile_col;  // Of the quad's first tile.
  uint32_t r;         // The thread's vector in each tile.

  __device__ uint32_t line(int g) const { return tile_row * kTileLines + 32 * g + r; }
  __device__ uint32_t block(int t) const { return (tile_col + t) * kTileBlocks; }
};

__device__ __forceinline__ bool IsAligned(const void* address, int64_t stride, int bytes) {
  return ((reinterpret_cast<uintptr_t>(address) | stride) & (bytes - 1)) == 0;
}

// Copies one value in the direction of the move: from memory if `kLoad`, else to it.
template <bool kLoad, typename T>
__device__ __forceinline__ void Transfer(void* memory, T& value) {
  if constexpr (kLoad) {
    // Not through the read-only cache: a kernel that starts early is alive while its input is
    // written.
    value = __ldca(static_cast<const T*>(memory));
  } else {
    *static_cast<T*>(memory) = value;
  }
}

template <bool kLoad>
__device__ __forceinline__ void TransferVector(void* memory, uint32_t& x, uint32_t& y, uint32_t& z,
                                               uint32_t& w) {
  uint4 vector = {x, y, z, w};
  Transfer<kLoad>(memory, vector);
  x = vector.x, y = vector.y, z = vector.z, w = vector.w;
}

// The first `count` bytes of a word, `stride` apart. A load needs `word` to be 0.
template <bool kLoad>
__device__ __forceinline__ void TransferWord(uint8_t* memory, int64_t stride, int64_t count,
                                             uint32_t& word) {
  if (count >= 4 && stride == 1 && IsAligned(memory, 0, 4)) return Transfer<kLoad>(memory, word);
#pragma unroll 1
  for (int n = 0; n < 4 && n < count; ++n) {
    uint8_t byte = word >> 8 * n;
    Transfer<kLoad>(memory + n * stride, byte);
    word |= uint32_t{byte} << 8 * n;
  }
}

template <bool kLoad>
__device__ __forceinline__ void TransferTiles(const Entry& entry, Place place, Words& words) {
  uint8_t* first = entry.tiled + 16 * place.r +
                   (int64_t{place.tile_row} * entry.tiles_across + place.tile_col) * kTileBytes;
  if (IsAligned(first, 0, 16)) {
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      if (place.tile_col + t >= entry.tiles_across) continue;
      TransferVector<kLoad>(first + t * kTileBytes, words[t][0], words[t][1], words[t][2],
                            words[t][3]);
    }
    return;
  }
#pragma unroll
  for (int w = 0; w < 16; ++w) {
    if (place.tile_col + w / 4 >= entry.tiles_across) continue;
    TransferWord<kLoad>(first + w / 4 * kTileBytes + w % 4 * 4, 1, 4, words[w / 4][w % 4]);
  }
}

// For a compact array with the blocks of a line adjacent, or with any strides at all: the thread's
// 16 bytes of each of four lines are already the words that it needs.
template <bool kLoad>
__device__ __forceinline__ void TransferAlongBlocks(const Entry& entry, Place place, Words& words) {
  uint8_t* first =
      entry.compact + place.line(0) * entry.line_stride + place.block(0) * entry.block_stride;
  const int64_t left = int64_t{entry.line_blocks} - place.block(0);
  if (entry.block_stride == 1 && left >= 16 && IsAligned(first, entry.line_stride, 16)) {
#pragma unroll
    for (int g = 0; g < 4; ++g) {
      if (place.line(g) >= entry.lines) continue;
      TransferVector<kLoad>(first + 32 * g * entry.line_stride, words[0][g], words[1][g],
                            words[2][g], words[3][g]);
    }
    return;
  }
#pragma unroll
  for (int w = 0; w < 16; ++w) {
    const int t = w / 4, g = w % 4;
    if (place.line(g) >= entry.lines) continue;
    TransferWord<kLoad>(first + 32 * g * entry.line_stride + 4 * t * entry.block_stride,
                        entry.block_stride, left - 4 * t, words[t][g]);
  }
}

// Transposes the 4 x 4 bytes that four neighbouring lanes hold, a word each.
__device__ __forceinline__ void TransposeBytes(Words& words) {
  const uint32_t pick_bytes = threadIdx.x & 1 ? 0x3715 : 0x6240;
  const uint32_t pick_halves = threadIdx.x & 2 ? 0x3276 : 0x5410;
#pragma unroll
  for (int w = 0; w < 16; ++w) {
    uint32_t& word = words[w / 4][w % 4];
    word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 1), pick_bytes);
    word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), pick_halves);
  }
}

// For a compact array with the lines adjacent. In memory a word holds four lines of one block, so
// four lanes take a block each and then trade bytes. A whole warp calls this for one quad.
template <bool kLoad>
__device__ __forceinline__ void TransferAlongLines(const Entry& entry, Place place, Words& words) {
  if (!kLoad) TransposeBytes(words);
  const uint32_t first_line = place.tile_row * kTileLines;
  const uint32_t block = place.block(0) + (place.r & 3);
  uint8_t* first = entry.compact + first_line + block * entry.block_stride;
#pragma unroll
  for (int w = 0; w < 16; ++w) {
    const int t = w / 4, line = w % 4 * 32 + (place.r & ~3);
    if (block + 4 * t >= entry.line_blocks) continue;
    TransferWord<kLoad>(first + line + 4 * t * entry.block_stride, 1,
                        int64_t{entry.lines} - first_line - line, words[t][w % 4]);
  }
  if (kLoad) TransposeBytes(words);
}

// Byte j of word i becomes byte i of word j.
__device__ __forceinline__ void TransposeInRegisters(uint32_t (&words)[4]) {
  const uint32_t low01 = __byte_perm(words[0], words[1], 0x5140);
  const uint32_t high01 = __byte_perm(words[0], words[1], 0x7362);
  const uint32_t low23 = __byte_perm(words[2], words[3], 0x5140);
  const uint32_t high23 = __byte_perm(words[2], words[3], 0x7362);
  words[0] = __byte_perm(low01, low23, 0x5410);
  words[1] = __byte_perm(low01, low23, 0x7632);
  words[2] = __byte_perm(high01, high23, 0x5410);
  words[3] = __byte_perm(high01, high23, 0x7632);
}

// The whole move of a quad whose lines are adjacent, aligned and all there, with a third of the
// shuffles. Eight lanes take a tile. Each moves 16 lines of its four blocks on the compact side,
// turns them into a word for each line, and trades those with the lanes that are 32, 64 and 96
// lines away.
template <bool kToTiles>
__device__ __forceinline__ void MoveAlignedLines(const Entry& entry, Place place) {
  const uint32_t t = place.r / 8, half = place.r / 4 % 2, g = place.r % 4;
  uint8_t* compact = entry.compact + place.tile_row * kTileLines + 32 * g + 16 * half +
                     place.block(t) * entry.block_stride;
  uint8_t* tiled = entry.tiled + 16 * (kToTiles ? 4 * half + g : 16 * half + g) +
                   (int64_t{place.tile_row} * entry.tiles_across + place.tile_col + t) * kTileBytes;
  Words words = {};
  auto transfer = [&]<bool kLoad>() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kLoad != kToTiles) {
        if (place.tile_col + t >= entry.tiles_across) continue;
        TransferVector<kLoad>(tiled + (kToTiles ? 256 * (i % 2) + 128 * (i / 2) : 64 * i),
                              words[i][0], words[i][1], words[i][2], words[i][3]);
      } else if (place.block(t) + i < entry.line_blocks) {
        TransferVector<kLoad>(compact + i * entry.block_stride, words[0][i], words[1][i],
                              words[2][i], words[3][i]);
      }
    }
  };
  AwaitEarlierKernels();
  transfer.template operator()<true>();
#pragma unroll
  for (auto& four : words) {
    if (kToTiles) TransposeInRegisters(four);
    TransposeAmongLanes(four);
    if (!kToTiles) TransposeInRegisters(four);
  }
  if constexpr (kToTiles) {
    // The halves trade vectors, so that each store fills a whole cache line.
#pragma unroll
    for (int w = 0; w < 8; ++w) Trade(words[w / 4 * 2][w % 4], words[w / 4 * 2 + 1][w % 4], 4);
  }
  transfer.template operator()<false>();
}

// One F32 scale covers the four blocks of a word, and in 2D all the lines of a tile too. Returns
// how many of the scales that this thread answers for are inexact.
template <ScaleMove kMove>
__device__ __forceinline__ uint32_t LoadExponents(const Entry& entry, Place place, Words& words) {
  constexpr bool k2d = kMove == ScaleMove::kBlock2dToMxfp8;
  auto line = [&](int g) { return k2d ? place.tile_row : place.line(g); };
  uint8_t* first =
      entry.compact + line(0) * entry.line_stride + place.tile_col * entry.block_stride;
  uint32_t inexact = 0;
  if (!k2d && entry.line_stride == sizeof(float) &&
      line(3) < min(entry.lines, entry.counted_lines) && place.tile_col + 3 < entry.line_blocks) {
#pragma unroll
    for (int w = 0; w < 16; ++w) {
      Transfer<true>(first + w % 4 * 32 * sizeof(float) + w / 4 * entry.block_stride,
                     words[w / 4][w % 4]);
    }
#pragma unroll
    for (int w = 0; w < 16; ++w) inexact += IsInexactAsE8M0(words[w / 4][w % 4]);
  } else {
#pragma unroll
    for (int w = 0; w < 16; ++w) {
      const int t = w / 4, g = w % 4;
      if (line(g) >= entry.lines || place.tile_col + t >= entry.line_blocks) continue;
      Transfer<true>(first + (k2d ? 0 : 32 * g) * entry.line_stride + t * entry.block_stride,
                     words[t][g]);
    }
#pragma unroll
    for (int w = 0; w < 16; ++w) {
      const int t = w / 4, g = w % 4;
      const bool counts = line(g) < entry.counted_lines && place.tile_col + t < entry.line_blocks &&
                          (!k2d || (g == 0 && place.r == 0));
      inexact += counts && IsInexactAsE8M0(words[t][g]);
    }
  }
#pragma unroll
  for (int w = 0; w < 16; ++w)
    words[w / 4][w % 4] = __byte_perm(words[w / 4][w % 4] << 1, 0, 0x3333);
  return inexact;
}

// Adds the threads' counts to `total` with one atomic: thousands on one address would take longer
// than the move. The whole thread block calls this.
__device__ __forceinline__ void AddUp(uint32_t count, unsigned long long* total) {
  __shared__ uint32_t warp_counts[kThreads / 32];
  if (!__syncthreads_or(count != 0)) return;
  count = __reduce_add_sync(kAllLanes, count);
  if (threadIdx.x % 32 == 0) warp_counts[threadIdx.x / 32] = count;
  __syncthreads();
  if (threadIdx.x != 0) return;
  count = 0;
  for (const uint32_t warp_count : warp_counts) count += warp_count;
  atomicAdd(total, count);
}

// Moves one chunk of one member of the batch. The whole thread block calls this. It awaits earlier
// kernels itself, as late as it can.
template <ScaleMove kMove>
__device__ __forceinline__ void MoveChunk(Entry entry, int64_t member, uint32_t chunk) {
  constexpr bool kFromFloats = ops::ReadsFloats(kMove);
  constexpr bool kToTiles = kMove != ScaleMove::kUnswizzle;
  entry.compact += member * entry.compact_batch_stride;
  entry.tiled += member * entry.tiled_batch_stride;

  // Neighbouring quads, and the threads that move them, follow the compact side's contiguous axis.
  const bool along_lines = kFromFloats || (entry.line_stride == 1 && entry.block_stride != 1);
  const uint32_t quad =
      chunk * kQuadsInChunk + (along_lines ? threadIdx.x / 32 : threadIdx.x % kQuadsInChunk);
  uint32_t inexact = 0;
  if (quad < entry.quads()) {
    const uint32_t inner = along_lines ? entry.tiles_down : entry.quads_across();
    const Place place = along_lines
                            ? Place{quad % inner, quad / inner * 4, threadIdx.x % 32}
                            : Place{quad / inner, quad % inner * 4, threadIdx.x / kQuadsInChunk};
    if (!kFromFloats && along_lines && (place.tile_row + 1) * kTileLines <= entry.lines &&
        IsAligned(entry.compact, entry.block_stride, 16) && IsAligned(entry.tiled, 0, 16))
      return MoveAlignedLines<kToTiles>(entry, place);
    AwaitEarlierKernels();
    Words words = {};
    if constexpr (!kToTiles) TransferTiles<true>(entry, place, words);
    if constexpr (kFromFloats) {
      inexact = LoadExponents<kMove>(entry, place, words);
    } else if (along_lines) {
      TransferAlongLines<kToTiles>(entry, place, words);
    } else {
      TransferAlongBlocks<kToTiles>(entry, place, words);
    }
    if constexpr (kToTiles) TransferTiles<false>(entry, place, words);
  }
  if (kFromFloats && entry.inexact) AddUp(inexact, entry.inexact);
}

// Calls `f.template operator()<move>()`.
template <typename F>
cudaError_t WithMove(ScaleMove move, F&& f) {
  using enum ScaleMove;
  if (move == kSwizzle) return f.template operator()<kSwizzle>();
  if (move == kUnswizzle) return f.template operator()<kUnswizzle>();
  if (move == kBlock1dToMxfp8) return f.template operator()<kBlock1dToMxfp8>();
  return f.template operator()<kBlock2dToMxfp8>();
}

}  // namespace gemmd::kernels::scale_tiles
