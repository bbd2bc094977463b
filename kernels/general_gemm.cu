// D = activation(alpha * A * B + beta * C + bias) for any types, scales and strides.
// Work:   a block owns one 64 x 64 tile of D, and each of its 256 threads 4 x 4 of that, held in
//         registers. The block walks k through shared memory, decoding operands as it loads them.
// Memory: each operand is read along whichever axis is contiguous, in vectors where aligned. The
//         finished tile goes through shared memory again, so that stores follow D's order too.
// Edges:  elements outside an operand load as 0, and those outside D are not stored.
#include "gemmd/kernels/general_gemm.h"
#include "kernels/finish.cuh"
#include "kernels/grid.cuh"
#include "kernels/runs.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 64;
constexpr int kPatch = 4;

// An operand, transposed if need be so that its rows are the contiguous axis.
struct Operand {
  ScaledTensor matrix;
  bool k_runs_along_rows;
  bool conjugate;
};

struct Entry {
  Operand operands[2];
  ops::Results<Tensor> results;
  int64_t k;

  __host__ __device__ int64_t tiles_down() const { return CeilDiv(results.d.rows, kTile); }
  __host__ __device__ int64_t tiles_across() const { return CeilDiv(results.d.cols, kTile); }
  int64_t blocks() const { return results.d.batch * tiles_down() * tiles_across(); }
};

Entry Prepare(const ops::Product<Tensor>& given) {
  const auto product = given.results.d.RunsAlongRows() ? given : given.Transposed();
  auto operand = [](const ScaledTensor& lines_by_k, bool conjugate) -> Operand {
    const bool as_is = lines_by_k.elements.RunsAlongRows();
    return {as_is ? lines_by_k : Transposed(lines_by_k), as_is, conjugate};
  };
  return {{operand(product.a, product.conjugate_a),
           operand(Transposed(product.b), product.conjugate_b)},
          product.results,
          product.k()};
}

template <typename Acc>
struct Tiling {
  static constexpr int kRun = kRunLength<Acc>;
  // One run for each thread fills a slab.
  static constexpr int kDepth = kThreads * kRun / kTile;
  // The padding staggers the banks and keeps each patch aligned for vector reads.
  using Slab = Acc[kDepth][kTile + kPatch];

  // Loads `kDepth` steps of k for 64 rows of A or columns of B.
  __device__ static void Load(const Operand& operand, int64_t b, int64_t first_line,
                              int64_t first_k, Slab& slab) {
    const bool along_k = operand.k_runs_along_rows;
    const int runs_across = (along_k ? kDepth : kTile) / kRun;
    const int i = threadIdx.x / runs_across;
    const int j = threadIdx.x % runs_across * kRun;
    Acc values[kRun];
    LoadRun(operand.matrix,
            Run{b, i + (along_k ? first_line : first_k), j + (along_k ? first_k : first_line)},
            values);
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      Acc& place = along_k ? slab[j + n][i] : slab[i][j + n];
      place = operand.conjugate ? Conjugate(values[n]) : values[n];
    }
  }
};

template <typename Acc>
__global__ void __launch_bounds__(kThreads)
    GeneralGemmKernel(const __grid_constant__ ops::Arithmetic<Tensor> arithmetic,
                      const __grid_constant__ Entry only, DeviceList<Entry> list, int64_t blocks) {
  using T = Tiling<Acc>;
  __shared__ alignas(16) typename T::Slab slabs[2];
  const int patch_row = threadIdx.x / (kTile / kPatch) * kPatch;
  const int patch_col = threadIdx.x % (kTile / kPatch) * kPatch;

  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t b = block;
    const Entry& entry = list.entries ? list.Find(b) : only;
    const int64_t first_col = SplitOff(b, entry.tiles_across()) * kTile;
    const int64_t first_row = SplitOff(b, entry.tiles_down()) * kTile;

    Acc sums[kPatch][kPatch] = {};
    for (int64_t first_k = 0; first_k < entry.k; first_k += T::kDepth) {
#pragma unroll 1
      for (int side = 0; side < 2; ++side) {
        T::Load(entry.operands[side], b, side ? first_col : first_row, first_k, slabs[side]);
      }
      __syncthreads();
#pragma unroll 8
      for (int step = 0; step < T::kDepth; ++step) {
#pragma unroll
        for (int r = 0; r < kPatch; ++r) {
#pragma unroll
          for (int c = 0; c < kPatch; ++c) {
            sums[r][c] = sums[r][c] + slabs[0][step][patch_row + r] * slabs[1][step][patch_col + c];
          }
        }
      }
      __syncthreads();
    }

#pragma unroll 1
    for (int band = 0; band < kTile && first_row + band < entry.results.d.rows; band += T::kDepth) {
      if (patch_row >= band && patch_row < band + T::kDepth) {
#pragma unroll
        for (int e = 0; e < kPatch * kPatch; ++e) {
          slabs[0][patch_row - band + e / kPatch][patch_col + e % kPatch] =
              sums[e / kPatch][e % kPatch];
        }
      }
      __syncthreads();
      const int i = threadIdx.x / (kTile / T::kRun);
      const int j = threadIdx.x % (kTile / T::kRun) * T::kRun;
      Acc values[T::kRun];
#pragma unroll
      for (int n = 0; n < T::kRun; ++n) values[n] = slabs[0][i][j + n];
      FinishRun(arithmetic, entry.results, Run{b, first_row + band + i, first_col + j}, values);
      __syncthreads();
    }
  }
}

cudaError_t LaunchGemm(const ops::Arithmetic<Tensor>& arithmetic, const Entry& only,
                       DeviceList<Entry> list, int64_t blocks, cudaStream_t stream) {
  return WithAccumulator(arithmetic.accumulator, [&]<typename Acc>() {
    return LaunchBlocks(GeneralGemmKernel<Acc>, blocks, kThreads, stream, arithmetic, only, list,
                        blocks);
  });
}

}  // namespace

cudaError_t GeneralGemm(const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product, cudaStream_t stream) {
  const Entry entry = Prepare(product);
  return LaunchGemm(arithmetic, entry, {}, entry.blocks(), stream);
}

WorkList PackGeneralGemm(std::span<const ops::Product<Tensor>> products) {
  return Pack(products, Prepare);
}

cudaError_t GeneralGemm(const ops::Arithmetic<Tensor>& arithmetic, const WorkList& list,
                        const void* device_table, cudaStream_t stream) {
  return LaunchGemm(arithmetic, {}, {list, device_table}, list.blocks, stream);
}

}  // namespace gemmd::kernels
