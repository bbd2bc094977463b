// How a product with narrow weights is divided, which its three kernels agree on.
//
//   pack.cu      copies the rows into the order in which the tensor cores will meet the weights.
//   multiply.cuh multiplies tiles, and finishes those that one block has done alone.
//   join.cu      adds up and finishes the tiles whose k was shared among blocks.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemmd/ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/gemm/forms.h"
#include "kernels/gemm/tensor_maps.h"

namespace gemmd::kernels::weights {

inline constexpr int kTileCols = 128;
// The depth of a slab, which is also that of a block with an F32 scale.
inline constexpr int kSlabDepth = 128;
// A tile has one of these many packed rows.
inline constexpr int kHeights[] = {16, 32, 64, 96, 128, 160, 208, 256};
inline constexpr int kThreads = 256;

// F32 scales need registers for a second set of sums.
constexpr int MostHeight(Recipe recipe) { return HasByteScales(recipe) ? 256 : 160; }

// Short tiles wait on memory, and have the registers for a second block to wait beside them.
constexpr int BlocksPerMultiprocessor(DataType element, int height) {
  return height <= (element == DataType::kF4E2M1 ? 64 : 32) ? 2 : 1;
}

// Rows of A, counted through its whole batch, that fit a tile and meet one matrix of weights.
struct Band {
  int member;  // Of the batch, or the group.
  int first_row;
  int rows;
};

struct Tile : Band {
  int first_col;
};

// Blocks take whole tiles in waves. The slabs of the tiles that would leave the last wave short are
// laid end to end, and each block takes an equal share. So it has parts of two tiles at most, and
// keeps the sums of shared tile t in place `t + block`.
struct Schedule {
  int whole;
  int shared;
  int share;

  constexpr Schedule(int tiles, int slabs, int blocks) : shared(tiles % blocks) {
    share = std::max((shared * slabs + blocks - 1) / blocks, int{kLeastShare});
    if (share + kSlabsToJoin >= slabs) shared = 0;
    whole = tiles - shared;
  }

  static constexpr int kLeastShare = 4;
  // Joining takes as long as multiplying this many slabs.
  static constexpr int kSlabsToJoin = 4;
};

struct Job {
  CUtensorMap packed_map;
  ScaledTensor rows;
  ScaledTensor weights;      // n x k. Its scales are as ScalesAlongK gives them.
  const ScaledTensor* list;  // If set, one like it for each group.
  ops::Arithmetic<Tensor> arithmetic;
  ops::Results<Tensor> results;
  const int64_t* offsets;  // Set if the rows come in groups.
  const int64_t* skip;
  int groups;

  // F16 cannot hold MX weights, so an F16 row that meets them is packed as two of BF16.
  int pieces;
  int height;
  int slabs;
  int across;  // Tiles in a band.
  int blocks;
  float sum_factor;
  int bands_in_member;  // Unless the rows come in groups.
  bool plain;           // Whether sums only have to be rounded, into aligned pairs of 16 bits.

  // In the workspace.
  Tensor packed;
  Tensor row_scales;  // Slabs x rows, for E4M3 rows.
  float* parts;       // Places of `height` x kTileCols sums.
  Band* bands;        // For groups.
  int* band_count;

  constexpr int band_rows() const { return pieces == 2 ? height / 2 : height; }

  __host__ __device__ int CountBands() const {
    return offsets ? *band_count : results.d.batch * bands_in_member;
  }

  // Tiles run down several bands before they move across, so that those in work at one time share
  // both operands in the L2 cache.
  __device__ Tile TileAt(int number, int band_count) const {
    constexpr int kDown = 8;
    const int top = number / across / kDown * kDown;
    const int down = min(kDown, band_count - top);
    number -= top * across;
    const int band = top + number % down;
    const int first_col = number / down * kTileCols;
    if (offsets) return {bands[band], first_col};
    const int m = results.d.rows;
    const int member = band / bands_in_member, first = band % bands_in_member * band_rows();
    return {{member, member * m + first, min(band_rows(), m - first)}, first_col};
  }

  __device__ const ScaledTensor& WeightsOf(const Band& band) const {
    return list ? list[band.member] : weights;
  }
  __device__ int MemberOf(const Band& band) const { return list ? 0 : band.member; }

  __device__ float FactorOf(const Band& band) const {
    return sum_factor * MultiplierOf(WeightsOf(band), MemberOf(band)) *
           MultiplierOf(rows, offsets ? 0 : band.member);
  }

  // Turns sums, from a place in a tile on, into results.
  template <int N>
  __device__ __forceinline__ void Finish(const Tile& tile, int row, int col, float factor,
                                         float (&sums)[N]) const {
#pragma unroll
    for (float& sum : sums) sum *= factor;
    const int64_t b = offsets ? 0 : tile.member;
    const Run run = {b, tile.first_row + row - b * results.d.rows, tile.first_col + col};
    FinishRun<TypesWhere(IsHalfOrF32)>(arithmetic, results, run, sums);
  }
};

cudaError_t Pack(const Job& job, cudaStream_t stream);
// For packed rows of kType.
template <DataType kType>
cudaError_t Multiply(const Job& job, cudaStream_t stream);
cudaError_t Join(const Job& job, cudaStream_t stream);

}  // namespace gemmd::kernels::weights
