// Cuts groups of rows into the mixed kernel's tiles, with their sizes read on the device.
// Work:   a block owns a band of up to 128 rows, and writes a tile for each 128 columns of it. Band
//         t of group g has the number offsets[g] / 128 + g + t, which no other band has.
// Edges:  a number that no band has gets tiles without lines. The rows after the last group count
//         as one more group, whose blocks write the zeros themselves.
#include <algorithm>

#include "gemmd/kernels/mixed_gemm.h"
#include "kernels/device/grid.cuh"
#include "kernels/gemm/mixed_tiles.cuh"

namespace gemmd::kernels {
namespace {

using namespace mixed;

constexpr int kThreads = 128;
constexpr int64_t kMostTiles = 1 << 22;

// Experts in one tensor.
struct Stack {
  Tile corner;  // Of the first one's product with all of A.
  int64_t count;
  int64_t stride;
  const float* multipliers;
  int64_t multiplier_stride;

  int64_t blocks() const { return count; }
};

struct Job {
  DeviceList<Stack> stacks;
  const int64_t* offsets;
  const int64_t* skip;
  int64_t groups;
  Tensor d;
  Tile* tiles;

  __device__ int64_t FirstBand(int64_t group) const { return offsets[group] / kTile + group; }

  __device__ int64_t GroupOf(int64_t band) const {
    int64_t group = 0;
    for (int64_t last = groups; group < last;) {
      const int64_t middle = (group + last + 1) / 2;
      if (FirstBand(middle) <= band) {
        group = middle;
      } else {
        last = middle - 1;
      }
    }
    return group;
  }
};

__device__ void ClearRows(const Tensor& d, int64_t first, int64_t count) {
  const int halves = BitsOf(d.type) / 16;
  for (int64_t i = first; i < first + count; ++i) {
    uint16_t* row = static_cast<uint16_t*>(d.data) + halves * d.Index(0, i, 0);
    for (int64_t j = threadIdx.x; j < halves * d.cols; j += kThreads) row[j] = 0;
  }
}

__global__ void __launch_bounds__(kThreads) CutGroupsKernel(const __grid_constant__ Job job) {
  const int64_t band = blockIdx.x;
  // Its k keeps the mixed kernel going, and it reads and writes nothing.
  Tile corner = {.sides = {{.along_k = true}, {.along_k = true}}, .k = 1};
  int64_t first = 0;
  int64_t rows = 0;
  if (!job.skip || *job.skip == 0) {
    int64_t group = job.GroupOf(band);
    const bool spare = group == job.groups;
    first = job.offsets[group] + (band - job.FirstBand(group)) * kTile;
    rows = std::clamp<int64_t>((spare ? job.d.rows : job.offsets[group + 1]) - first, 0, +kTile);
    if (spare) {
      ClearRows(job.d, first, rows);
      rows = 0;
    } else if (rows > 0) {
      const Stack& stack = job.stacks.Find(group);
      corner = stack.corner;
      corner.sides[1].data += group * stack.stride;
      if (stack.multipliers) corner.multiplier = stack.multipliers[group * stack.multiplier_stride];
    }
  }
  const int64_t across = CeilDiv(job.d.cols, kTile);
  for (int64_t tile = threadIdx.x; tile < across; tile += kThreads) {
    const int64_t j = tile * kTile;
    job.tiles[band * across + tile] =
        rows > 0 ? corner.Part(first, rows, j, std::min<int64_t>(+kTile, job.d.cols - j)) : corner;
  }
}

int64_t BandsOf(const ops::GroupedRows<Tensor>& rows) {
  return rows.d.rows / kTile + rows.offsets.cols;
}
int64_t TilesOf(const ops::GroupedRows<Tensor>& rows) {
  return BandsOf(rows) * CeilDiv(rows.d.cols, kTile);
}

}  // namespace

bool MixedGemmTakes(const ops::GroupedRows<Tensor>& rows,
                    std::span<const ops::Experts<Tensor>> experts) {
  const Tensor& a = rows.a.elements;
  const Tensor& d = rows.d;
  return IsHalf(a.type) && !rows.a.quantized() && !rows.a.multiplier && HasPlainRows(a) &&
         a.cols > 0 && a.cols <= kMostStride && rows.accumulator == DataType::kF32 &&
         (d.type == a.type || d.type == DataType::kF32) && !d.empty() && HasPlainRows(d) &&
         TilesOf(rows) <= kMostTiles && !experts.empty() &&
         std::ranges::all_of(experts, [&](const ops::Experts<Tensor>& some) {
           const Tensor& b = some.b.elements;
           return b.type == a.type && !some.b.quantized() && HasPlainLines(b);
         });
}

int64_t MixedGemmWorkspaceBytes(const ops::GroupedRows<Tensor>& rows) {
  return TilesOf(rows) * int64_t{sizeof(Tile)};
}

WorkList PackMixedGemm(const ops::GroupedRows<Tensor>& rows,
                       std::span<const ops::Experts<Tensor>> experts) {
  return Pack(experts, [&](const ops::Experts<Tensor>& some) {
    const ScaledTensor& b = some.b;
    return Stack{CornerOf({rows.a, b, {.d = rows.d}}), b.elements.batch, b.elements.batch_stride,
                 static_cast<const float*>(b.multiplier.data), b.multiplier.batch_stride};
  });
}

cudaError_t MixedGemm(const ops::GroupedRows<Tensor>& rows, const WorkList& list,
                      const void* device_table, void* workspace, cudaStream_t stream) {
  const Job job = {.stacks = {list, device_table},
                   .offsets = static_cast<const int64_t*>(rows.offsets.data),
                   .skip = static_cast<const int64_t*>(rows.skip.data),
                   .groups = list.blocks,
                   .d = rows.d,
                   .tiles = static_cast<Tile*>(workspace)};
  if (const cudaError_t error = LaunchBlocks(CutGroupsKernel, BandsOf(rows), kThreads, stream, job))
    return error;
  return MixedGemm({}, rows.a.elements.type, rows.d.type, {.blocks = TilesOf(rows)}, workspace,
                   stream);
}

}  // namespace gemmd::kernels
