// Work:   the host cuts each product evenly into tiles of at most 128 x 128 and sorts them by size.
//         Blocks take them in turn, forwards and backwards, so that all get about the same. Eight
//         warps share a tile, two down with their rows interleaved and four across.
// Memory: slabs of k pass through a ring in shared memory, in the order in which they are stored.
//         The ring runs on from one tile to the next, so loads never stop for a tile's results.
// Edges:  lines beyond a tile are not loaded, and what is computed from them is not stored. Beyond
//         k there are zeros.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include <cuda_pipeline_primitives.h>

#include "common/ops/element_math.h"
#include "gemmd/kernels/mixed_gemm.h"
#include "kernels/device/grid.cuh"
#include "kernels/device/halves.cuh"
#include "kernels/device/lanes.cuh"
#include "kernels/device/loose_bytes.cuh"
#include "kernels/gemm/mixed_tiles.cuh"

namespace gemmd::kernels {
namespace {

using namespace mixed;

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kDepth = 64;
constexpr int kMostSide = 512;
constexpr int kMostTilesEach = 32;
constexpr int kRingBytes = 96 << 10;
static_assert(sizeof(Tile) * (kMostSide / kTile) * (kMostSide / kTile) <=
              WorkList::kMostBytesPerEntry);

// One operand's part of a slab, in vectors of 8 elements. The vectors of a row are permuted so that
// eight rows of one column lie in different banks.
template <bool kAlongK>
struct Panel {
  static constexpr int kAcross = (kAlongK ? kDepth : kTile) / 8;
  static constexpr int kRowStep = kThreads / kAcross;
  static constexpr int kVectorsEach = kTile * kDepth / 8 / kThreads;

  __device__ static int Offset(int row, int vector) {
    return (row * kAcross + (vector ^ (row & 7))) * 16;
  }

  __device__ __forceinline__ static void Load(const Side& side, int first_k, int k, char* panel) {
    const int row = threadIdx.x / kAcross, vector = threadIdx.x % kAcross;
    const int rows = kAlongK ? side.lines : k - first_k;
    const int bytes = 2 * std::clamp((kAlongK ? k - first_k : side.lines) - 8 * vector, 0, 8);
    if (!kAlongK && bytes == 0) return;
    const uint16_t* from =
        side.data + int64_t{first_k} * (kAlongK ? 1 : side.ld) + (row * side.ld + 8 * vector);
    char* to = panel + Offset(row, vector);
    constexpr int kBytesStep = kRowStep * kAcross * 16;
    auto count = [&](int v) { return row + v * kRowStep < rows ? bytes : 0; };
    // An asynchronous copy of part of a vector may read all of it.
    if (side.aligned && bytes % 16 == 0) {
#pragma unroll
      for (int v = 0; v < kVectorsEach; ++v) {
        if (kAlongK && row + v * kRowStep >= rows) continue;
        CopyAsync(to + v * kBytesStep, count(v) > 0 ? from + v * kRowStep * side.ld : side.data,
                  count(v) > 0);
      }
      return;
    }
#pragma unroll 1
    for (int v = 0; v < kVectorsEach; v += 2) {
      LooseBytes<uint16_t> loose[2];
      loose[0].Fetch(from + v * kRowStep * side.ld, count(v));
      loose[1].Fetch(from + (v + 1) * kRowStep * side.ld, count(v + 1));
      *reinterpret_cast<uint4*>(to + v * kBytesStep) = loose[0].Get();
      *reinterpret_cast<uint4*>(to + (v + 1) * kBytesStep) = loose[1].Get();
    }
  }

  // 16 lines x 16 steps of k: the upper and the lower lines for the first half, then for the
  // second.
  __device__ __forceinline__ static void Fragments(uint32_t panel, int line, int step,
                                                   uint32_t (&fragments)[4]) {
    const int lane = threadIdx.x % 32;
    line += lane & 8;
    step += lane / 16 * 8;
    LoadFragments<!kAlongK>(
        panel + (kAlongK ? Offset(line + lane % 8, step / 8) : Offset(step + lane % 8, line / 8)),
        fragments);
  }
};

// A warp's sums: four times 16 rows, 32 rows apart, by four times 8 columns.
struct Sums {
  float values[4][4][4];

  __device__ static int first_row(int i) { return 32 * i + threadIdx.x / 128 * 16; }
  __device__ static int first_col() { return threadIdx.x / 32 % 4 * 32; }
};

template <DataType kType, bool kAAlongK, bool kBAlongK>
__device__ __forceinline__ void MultiplySlab(uint32_t slab, int m, int depth, Sums& sums) {
#pragma unroll
  for (int step = 0; step < kDepth; step += 16) {
    if (step >= depth) break;
    uint32_t b[2][4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      Panel<kBAlongK>::Fragments(slab + 2 * kTile * kDepth, Sums::first_col() + 16 * j, step, b[j]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (Sums::first_row(i) >= m) break;
      uint32_t a[4];
      Panel<kAAlongK>::Fragments(slab, Sums::first_row(i), step, a);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        MultiplyAdd<kType>(sums.values[i][j], a, b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  }
}

template <DataType kResult>
__device__ __forceinline__ void StoreTile(const Tile& tile, float alpha, float beta, Sums& sums) {
  using Raw = RawOf<BitsOf(kResult)>;
  const int m = tile.sides[0].lines, n = tile.sides[1].lines;
  const int quad_lane = threadIdx.x % 4;
  const int col = Sums::first_col() + 2 * quad_lane;
#pragma unroll
  for (int band = 0; band < 8; ++band) {
    const int top = Sums::first_row(band / 2) + band % 2 * 8;
    if (top >= m) break;
    const int row = top + threadIdx.x % 32 / 4;
    const int cols = row < m ? n : 0;
    Raw* d = reinterpret_cast<Raw*>(tile.d) + row * tile.d_ld;
    auto col_of = [&](int e) { return col + e / 2 * 8 + e % 2; };
    float values[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      values[e] =
          Weighted(alpha, tile.multiplier * sums.values[band / 2][e / 2][band % 2 * 2 + e % 2]);
    }
    if (tile.c) {
      const Raw* c = reinterpret_cast<const Raw*>(tile.c) + row * tile.d_ld;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (col_of(e) < cols) values[e] += Weighted(beta, Decode<float, kResult>(c[col_of(e)]));
      }
    }
    if constexpr (IsHalf(kResult)) {
      if (tile.d_aligned) {
        uint32_t words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) words[w] = PackPair<kResult>(values[2 * w], values[2 * w + 1]);
        TransposeAmongLanes(words);
        const int first = Sums::first_col() + 8 * quad_lane;
        if (first < cols)
          *reinterpret_cast<uint4*>(d + first) = {words[0], words[1], words[2], words[3]};
        continue;
      }
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (col_of(e) < cols) d[col_of(e)] = Encode<kResult>(values[e]);
    }
  }
}

template <DataType kType>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    MixedGemmKernel(const Tile* all_tiles, int64_t count, float alpha, float beta, bool wide) {
  constexpr int kPanelBytes = 2 * kTile * kDepth;
  constexpr int kStages = kRingBytes / (2 * kPanelBytes);
  extern __shared__ __align__(128) char ring[];
  __shared__ Tile tiles[kMostTilesEach + 1];

  if (const int turn = threadIdx.x; turn <= kMostTilesEach) {
    const int64_t index =
        int64_t{turn} * gridDim.x + (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    tiles[turn] = index < count ? all_tiles[index] : Tile{};
  }
  __syncthreads();

  const Tile* loading = tiles;
  int loaded_k = 0;
  auto load_slab = [&](int stage) {
    if (loading->k > 0) {
#pragma unroll 1
      for (int s = 0; s < 2; ++s) {
        const Side side = loading->sides[s];
        char* panel = ring + (2 * stage + s) * kPanelBytes;
        side.along_k ? Panel<true>::Load(side, loaded_k, loading->k, panel)
                     : Panel<false>::Load(side, loaded_k, loading->k, panel);
      }
      if ((loaded_k += kDepth) >= loading->k) ++loading, loaded_k = 0;
    }
    __pipeline_commit();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) load_slab(stage);

  int stage = 0;
  for (const Tile* tile = tiles; tile->k > 0; ++tile) {
    const int m = tile->sides[0].lines;
    const bool busy = Sums::first_col() < tile->sides[1].lines;
    const int orders = 2 * tile->sides[0].along_k + tile->sides[1].along_k;
    Sums sums = {};
#pragma unroll 1
    for (int depth = tile->k; depth > 0; depth -= kDepth) {
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
      load_slab(stage == 0 ? kStages - 1 : stage - 1);
      const auto slab =
          static_cast<uint32_t>(__cvta_generic_to_shared(ring)) + 2 * stage * kPanelBytes;
      stage = stage == kStages - 1 ? 0 : stage + 1;
      if (!busy) continue;
      if (orders == 0)
        MultiplySlab<kType, false, false>(slab, m, depth, sums);
      else if (orders == 1)
        MultiplySlab<kType, false, true>(slab, m, depth, sums);
      else if (orders == 2)
        MultiplySlab<kType, true, false>(slab, m, depth, sums);
      else
        MultiplySlab<kType, true, true>(slab, m, depth, sums);
    }
    if (!busy) continue;
    wide ? StoreTile<DataType::kF32>(*tile, alpha, beta, sums)
         : StoreTile<kType>(*tile, alpha, beta, sums);
  }
}

// A product, cut evenly into as few tiles as can be.
struct Cutting {
  explicit Cutting(const ops::Product<Tensor>& product)
      : corner(CornerOf(product)), m(product.m()), n(product.n()) {}

  static int EvenCut(int lines) {
    const int parts = (lines + kTile - 1) / kTile;
    return RoundUp((lines + parts - 1) / parts, 16);
  }
  int tiles() const { return CeilDiv(m, kTile) * CeilDiv(n, kTile); }
  // From 0 for the longest, in steps of at most 3%: the exponent and five bits of a float.
  int rank() const {
    // About a tile's time: its loads, and as much again for each slab whatever its width.
    const float time =
        static_cast<float>(corner.k + 32) * static_cast<float>(down + across + kTile);
    return (std::bit_cast<int>(kLongest) - std::bit_cast<int>(time)) >> 18;
  }

  // Times lie between 2^12 and 2^31.
  static constexpr float kLongest = 0x1p31;
  static constexpr int kRanks = (31 - 12) * 32;
  static_assert((kMostStride + 32) * 3 * kTile < int64_t{1} << 31);

  Tile corner;
  int m, n;
  int down = EvenCut(m), across = EvenCut(n);
};

}  // namespace

bool MixedGemmTakes(const ops::Arithmetic<Tensor>& arithmetic,
                    const ops::Product<Tensor>& product) {
  const Tensor& c = product.results.c;
  const Tensor& d = product.results.d;
  const DataType type = product.a.elements.type;
  return IsHalf(type) && (d.type == type || d.type == DataType::kF32) && product.batch() == 1 &&
         !d.empty() && std::max(d.rows, d.cols) <= kMostSide && product.k() <= kMostStride &&
         IsPlainProduct(arithmetic, product) && HasPlainLines(product.a.elements) &&
         HasPlainLines(product.b.elements) && HasPlainLines(d) &&
         (!c || (c.row_stride == d.row_stride && c.col_stride == d.col_stride));
}

WorkList PackMixedGemm(std::span<const ops::Product<Tensor>> products) {
  // This can take longer than the kernel, so it reads each product once and sorts by counting.
  std::vector<Cutting> cuttings;
  cuttings.reserve(products.size());
  std::array<int64_t, Cutting::kRanks + 1> next = {};  // The place of each rank's next tile.
  for (const auto& product : products) {
    const Cutting& cutting = HasPlainRows(product.results.d)
                                 ? cuttings.emplace_back(product)
                                 : cuttings.emplace_back(product.Transposed());
    next[cutting.rank() + 1] += cutting.tiles();
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  WorkList list = {std::vector<std::byte>(next.back() * sizeof(Tile)), std::ssize(products),
                   next.back()};
  for (const Cutting& cutting : cuttings) {
    const auto& [corner, m, n, down, across] = cutting;
    int64_t& place = next[cutting.rank()];
    for (int i = 0; i < m; i += down) {
      for (int j = 0; j < n; j += across) {
        const Tile tile = corner.Part(i, std::min(down, m - i), j, std::min(across, n - j));
        std::memcpy(&list.table[place++ * sizeof(Tile)], &tile, sizeof(Tile));
      }
    }
  }
  return list;
}

cudaError_t MixedGemm(const ops::Arithmetic<Tensor>& arithmetic, DataType operands, DataType result,
                      const WorkList& list, const void* device_table, cudaStream_t stream) {
  const int64_t resident = kBlocksPerMultiprocessor * CurrentGpu().multiprocessors;
  const int64_t blocks =
      std::min(list.blocks, RoundUp(CeilDiv(list.blocks, kMostTilesEach), resident));
  return LaunchWithSharedMemory(operands == DataType::kF16 ? MixedGemmKernel<DataType::kF16>
                                                           : MixedGemmKernel<DataType::kBF16>,
                                blocks, kThreads, kRingBytes, stream,
                                static_cast<const Tile*>(device_table), list.blocks,
                                static_cast<float>(arithmetic.alpha.real),
                                static_cast<float>(arithmetic.beta.real), result == DataType::kF32);
}

}  // namespace gemmd::kernels
