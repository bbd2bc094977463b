// Finds where groups start, from their sizes or by a stable counting sort of their picks.
// Work: a warp counts one stretch of the picks, 32 at a time, in a cell for each group; one block
//       turns the cells, ordered by group and then by stretch, into their starts; and a thread for
//       each pick adds its rank within its cell to that.
#include <cub/block/block_scan.cuh>

#include "common/ops/routing.h"
#include "gemmd/kernels/routing.h"
#include "kernels/device/words.cuh"

namespace gemmd::kernels {
namespace {

using Route = ops::Route<Tensor>;

constexpr int kWarp = 32;
constexpr int kScanThreads = 512;

// Sums that stop at `ceiling`, and so cannot overflow.
struct CappedSum {
  int64_t ceiling;

  __device__ int64_t operator()(int64_t a, int64_t b) const {
    return a + b < ceiling ? a + b : ceiling;
  }
};

// Calls `store(i, load(0) + ... + load(i - 1))` for each i below `count`, after `load(i)` and on
// the same thread. Returns the sum of all. The whole block calls this together.
template <typename Load, typename Store>
__device__ int64_t ScanInBlock(int64_t count, CappedSum sum, Load load, Store store) {
  constexpr int kItems = 8;
  using Scan = cub::BlockScan<int64_t, kScanThreads>;
  __shared__ typename Scan::TempStorage storage;
  int64_t total = 0;
  for (int64_t tile = 0; tile < count; tile += kScanThreads * kItems) {
    const int64_t first = tile + threadIdx.x * kItems;
    int64_t items[kItems];
#pragma unroll
    for (int n = 0; n < kItems; ++n) items[n] = first + n < count ? load(first + n) : 0;
    int64_t in_tile = 0;
    Scan(storage).ExclusiveScan(items, items, total, sum, in_tile);
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      if (first + n < count) store(first + n, items[n]);
    }
    total = sum(total, in_tile);
    __syncthreads();
  }
  return total;
}

__global__ void __launch_bounds__(kScanThreads)
    GroupOffsetsKernel(const __grid_constant__ ops::GroupOffsets<Tensor> op) {
  int64_t* offsets = Int64s(op.offsets);
  const int64_t groups = op.sizes.cols;
  const int64_t total = ScanInBlock(
      groups, {op.rows + 1}, [&](int64_t group) { return CappedSize(op, group); },
      [&](int64_t group, int64_t start) { offsets[group] = start; });
  if (total <= op.rows) {
    if (threadIdx.x == 0) offsets[groups] = total;
    return;
  }
  for (int64_t group = threadIdx.x; group <= groups; group += kScanThreads) offsets[group] = 0;
  if (threadIdx.x == 0) *Int64s(op.fault) = 1;
}

// The parts of a Route's workspace.
struct Cells {
  int64_t stretches;
  int64_t count;
  int64_t* values;   // Of group * stretches + stretch: first its picks, then where they start.
  int64_t* of_pick;  // The cell that each pick was counted in.
};

// Leaves each pick's rank within its cell in `places`.
__global__ void __launch_bounds__(kWarp)
    CountPicksKernel(const __grid_constant__ Route op, const Cells cells) {
  const int64_t length = CeilDiv(op.picks(), cells.stretches);
  for (int64_t stretch = blockIdx.x; stretch < cells.stretches; stretch += gridDim.x) {
    const int64_t end = std::min((stretch + 1) * length, op.picks());
    for (int64_t first = stretch * length; first < end; first += kWarp) {
      const int64_t pick = first + threadIdx.x;
      const bool live = pick < end;
      const int64_t cell = live ? SortingGroup(op, pick) * cells.stretches + stretch : -1;
      const unsigned peers = __match_any_sync(kAllLanes, cell);
      const int ahead = __popc(peers & ((1U << threadIdx.x) - 1));
      const int64_t counted = live ? cells.values[cell] : 0;
      __syncwarp();
      if (live) {
        cells.of_pick[pick] = cell;
        Int64s(op.places)[pick] = counted + ahead;
        if (ahead == 0) cells.values[cell] = counted + __popc(peers);
      }
      __syncwarp();
    }
  }
}

__global__ void __launch_bounds__(kScanThreads)
    StartCellsKernel(const __grid_constant__ Route op, const Cells cells) {
  ScanInBlock(
      cells.count, {op.picks()}, [&](int64_t cell) { return cells.values[cell]; },
      [&](int64_t cell, int64_t start) {
        cells.values[cell] = start;
        if (SplitOff(cell, cells.stretches) == 0) Int64s(op.offsets)[cell] = start;
      });
}

__global__ void __launch_bounds__(kElementThreads)
    PlacePicksKernel(const __grid_constant__ Route op, const Cells cells) {
  AwaitEarlierKernels();
  ForEachNumber(op.picks(), [&](int64_t pick) {
    const int64_t cell = cells.of_pick[pick];
    PlacePick(op, pick, cell / cells.stretches, cells.values[cell] + Int64s(op.places)[pick]);
  });
}

}  // namespace

cudaError_t Launch(const ops::GroupOffsets<Tensor>& op, cudaStream_t stream) {
  return LaunchBlocks(GroupOffsetsKernel, 1, kScanThreads, stream, op);
}

cudaError_t Launch(const Route& op, cudaStream_t stream) {
  const int64_t stretches = ops::RouteStretches(op.picks(), op.groups());
  const int64_t count = (op.groups() + 1) * stretches;
  const Cells cells = {stretches, count, Int64s(op.workspace), Int64s(op.workspace) + count};
  cudaError_t result = cudaMemsetAsync(cells.values, 0, count * sizeof(int64_t), stream);
  if (result == cudaSuccess)
    result = LaunchBlocks(CountPicksKernel, stretches, kWarp, stream, op, cells);
  if (result == cudaSuccess)
    result = LaunchBlocks(StartCellsKernel, 1, kScanThreads, stream, op, cells);
  return result == cudaSuccess ? LaunchForEach(PlacePicksKernel, op.picks(), stream, op, cells)
                               : result;
}

}  // namespace gemmd::kernels
