// D = activation(alpha * A * B + beta * C + bias) for any types, scales and strides.
// Work:   a block owns one 64 x 64 tile of D, and each of its 256 threads 4 x 4 of that, held in
//         registers. The block walks k through shared memory, decoding operands as it loads them.
// Memory: each operand is read along whichever axis is contiguous, in vectors where aligned. The
//         finished tile goes through shared memory again, so that stores follow D's order too.
// Edges:  elements outside an operand load as 0, and those outside D are not stored.
#include "gemmd/kernels/general_gemm.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/grid.cuh"
#include "kernels/device/runs.cuh"
#include "kernels/gemm/forms.h"
#include "kernels/gemm/marked_bands.h"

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

// In a grouped product an entry counts its experts, not its tiles.
struct GroupEntry : Entry {
  int64_t blocks() const { return results.d.batch; }
};
static_assert(sizeof(GroupEntry) == sizeof(Entry));

Entry EntryOf(const ops::Product<Tensor>& product) {
  auto operand = [](const ScaledTensor& lines_by_k, bool conjugate) -> Operand {
    const bool as_is = lines_by_k.elements.RunsAlongRows();
    return {as_is ? lines_by_k : Transposed(lines_by_k), as_is, conjugate};
  };
  return {{operand(product.a, product.conjugate_a),
           operand(Transposed(product.b), product.conjugate_b)},
          product.results,
          product.k()};
}

Entry Prepare(const ops::Product<Tensor>& product) { return EntryOf(WithRowMajorResult(product)); }

// What one thread block computes at a time: the rows from `begin` to `end` of one tile.
struct Task {
  const Entry* entry = nullptr;
  int64_t b = 0;
  int64_t first_row = 0;
  int64_t first_col = 0;
  int64_t k = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// One product, perhaps only its marked bands; a list of products; or groups of rows.
struct Work {
  Entry only;  // For groups, it has only D.
  DeviceList<Entry> list;
  int64_t blocks = 0;
  MarkedBands marked;
  const int64_t* offsets = nullptr;
  const int64_t* skip = nullptr;
  int64_t groups = 0;

  // A whole warp must call this together.
  __device__ Task TaskOf(int64_t block) const {
    if (offsets) return GroupTask(block);
    const Entry& entry = list.entries ? list.Find(block) : only;
    const int64_t first_col = SplitOff(block, entry.tiles_across()) * kTile;
    const int64_t first_row = SplitOff(block, entry.tiles_down()) * kTile;
    if (marked.rows && !marked.Has(first_row, first_col)) return {};
    return {&entry, block, first_row, first_col, entry.k, first_row, entry.results.d.rows};
  }

  // Group g's share of the t-th row of tiles has the number t + g, which no other share has. The
  // rows after the last group count as one more, with nothing to sum.
  __device__ Task GroupTask(int64_t share) const {
    if (skip && *skip != 0) return {};
    const int64_t first_col = SplitOff(share, only.tiles_across()) * kTile;
    int64_t group = 0;
    for (int64_t last = groups; group < last;) {
      const int64_t middle = (group + last + 1) / 2;
      if (offsets[middle] / kTile + middle <= share) {
        group = middle;
      } else {
        last = middle - 1;
      }
    }
    const int64_t first_row = (share - group) * kTile;
    const int64_t begin = std::max(offsets[group], first_row);
    if (group == groups) return {&only, 0, first_row, first_col, 0, begin, only.results.d.rows};
    const int64_t end = offsets[group + 1];
    const Entry& entry = list.Find(group);
    return {&entry, group, first_row, first_col, entry.k, begin, end};
  }
};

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
                      const __grid_constant__ Work work) {
  using T = Tiling<Acc>;
  __shared__ alignas(16) typename T::Slab slabs[2];
  const int patch_row = threadIdx.x / (kTile / kPatch) * kPatch;
  const int patch_col = threadIdx.x % (kTile / kPatch) * kPatch;

  for (int64_t block = blockIdx.x; block < work.blocks; block += gridDim.x) {
    const Task task = work.TaskOf(block);
    if (task.begin >= task.end) continue;
    const Entry& entry = *task.entry;

    Acc sums[kPatch][kPatch] = {};
    for (int64_t first_k = 0; first_k < task.k; first_k += T::kDepth) {
#pragma unroll 1
      for (int side = 0; side < 2; ++side) {
        T::Load(entry.operands[side], task.b, side ? task.first_col : task.first_row, first_k,
                slabs[side]);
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
    for (int band = 0; band < kTile && task.first_row + band < task.end; band += T::kDepth) {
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
      const Run run = {task.b, task.first_row + band + i, task.first_col + j};
      if (run.i >= task.begin && run.i < task.end)
        FinishRun(arithmetic, entry.results, run, values);
      __syncthreads();
    }
  }
}

cudaError_t LaunchGemm(const ops::Arithmetic<Tensor>& arithmetic, const Work& work,
                       cudaStream_t stream) {
  return WithAccumulator(arithmetic.accumulator, [&]<typename Acc>() {
    return LaunchBlocks(GeneralGemmKernel<Acc>, work.blocks, kThreads, stream, arithmetic, work);
  });
}

}  // namespace

cudaError_t GeneralGemm(const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product, cudaStream_t stream) {
  const Entry entry = Prepare(product);
  return LaunchGemm(arithmetic, {.only = entry, .blocks = entry.blocks()}, stream);
}

cudaError_t GeneralGemm(const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product, const MarkedBands& marked,
                        cudaStream_t stream) {
  const Entry entry = EntryOf(product);
  return LaunchGemm(arithmetic, {.only = entry, .blocks = entry.blocks(), .marked = marked},
                    stream);
}

WorkList PackGeneralGemm(std::span<const ops::Product<Tensor>> products) {
  return Pack(products, Prepare);
}

cudaError_t GeneralGemm(const ops::Arithmetic<Tensor>& arithmetic, const WorkList& list,
                        const void* device_table, cudaStream_t stream) {
  return LaunchGemm(arithmetic, {.list = {list, device_table}, .blocks = list.blocks}, stream);
}

WorkList PackGeneralGemm(const ops::GroupedRows<Tensor>& rows,
                         std::span<const ops::Experts<Tensor>> experts) {
  return Pack(experts, [&](const ops::Experts<Tensor>& some) {
    ops::Product<Tensor> product = {rows.a, some.b, {.d = rows.d}};
    for (Tensor* shared :
         {&product.a.elements, &product.a.scales, &product.a.multiplier, &product.results.d}) {
      shared->batch = some.b.elements.batch;
      shared->batch_stride = 0;
    }
    return GroupEntry{EntryOf(product)};
  });
}

cudaError_t GeneralGemm(const ops::GroupedRows<Tensor>& rows, const WorkList& list,
                        const void* device_table, cudaStream_t stream) {
  const Entry whole = {.results = {.d = rows.d}};
  return LaunchGemm({.accumulator = rows.accumulator},
                    {.only = whole,
                     .list = {list, device_table},
                     .blocks = (whole.tiles_down() + list.blocks) * whole.tiles_across(),
                     .offsets = static_cast<const int64_t*>(rows.offsets.data),
                     .skip = static_cast<const int64_t*>(rows.skip.data),
                     .groups = list.blocks},
                    stream);
}

}  // namespace gemmd::kernels
