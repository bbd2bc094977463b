// Work: a warp owns a row of a shared tile, and adds its parts in the order of k, so the result
//       does not depend on timing. For groups, the rows after the last are cleared too.
#include "kernels/gemm/weights/job.cuh"

namespace gemmd::kernels::weights {
namespace {

constexpr int kRun = kTileCols / 32;
constexpr int kWarps = kThreads / 32;

__device__ void ClearRowsAfterGroups(const Job& job) {
  if (job.skip && *job.skip != 0) return;
  const Tensor& d = job.results.d;
  const float zeros[kRun] = {};
  for (int64_t i = job.offsets[job.groups] + blockIdx.x; i < d.rows; i += gridDim.x) {
    for (int64_t j = threadIdx.x * kRun; j < d.cols; j += kThreads * kRun)
      StoreRun<TypesWhere(IsHalfOrF32)>(d, Run{0, i, j}, zeros);
  }
}

__global__ void __launch_bounds__(kThreads) JoinKernel(const __grid_constant__ Job job, int down) {
  // Only the bands and the parts come from the two kernels before, so the rest is worked out first.
  if (job.offsets) {
    AwaitEarlierKernels();
    ClearRowsAfterGroups(job);
  }
  const int bands = job.CountBands();
  const Schedule schedule(bands * job.across, job.slabs, job.blocks);
  const int number = blockIdx.x / down;
  if (number >= schedule.shared) return;
  const Tile tile = job.TileAt(schedule.whole + number, bands);
  const int row = blockIdx.x % down * kWarps + threadIdx.x / 32, col = threadIdx.x % 32 * kRun;
  const float factor = job.FactorOf(tile);
  const int first = number * job.slabs / schedule.share;
  const int last = ((number + 1) * job.slabs - 1) / schedule.share;
  AwaitEarlierKernels();
  if (row >= tile.rows) return;

  float sums[kRun] = {};
  for (int piece = 0; piece < job.pieces; ++piece) {
    const float* parts =
        job.parts + (number * job.height + row * job.pieces + piece) * kTileCols + col;
#pragma unroll 8
    for (int block = first; block <= last; ++block) {
      const auto part = *reinterpret_cast<const float4*>(parts + block * job.height * kTileCols);
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }
  job.Finish(tile, row, col, factor, sums);
}

}  // namespace

cudaError_t Join(const Job& job, cudaStream_t stream) {
  const int tiles = job.offsets
                        ? job.blocks
                        : Schedule(job.CountBands() * job.across, job.slabs, job.blocks).shared;
  const int down = CeilDiv(std::min<int64_t>(job.band_rows(), job.results.d.rows), kWarps);
  return LaunchBlocks<Start::kEarly>(JoinKernel, tiles * down, kThreads, stream, job, down);
}

}  // namespace gemmd::kernels::weights
