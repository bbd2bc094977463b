// Scale moves whose shapes the host knows: one array, a strided batch or a list.
#include "gemmd/kernels/swizzle.h"
#include "kernels/device/grid.cuh"
#include "kernels/scales/scale_tiles.cuh"

namespace gemmd::kernels {
namespace {

using ops::ScaleMove;
using scale_tiles::Entry;
using scale_tiles::kThreads;

template <ScaleMove kMove>
__device__ __forceinline__ void MoveBlock(const Entry& entry, int64_t block) {
  const uint32_t chunk = SplitOff(block, entry.chunks());
  scale_tiles::MoveChunk<kMove>(entry, block, chunk);
}

template <ScaleMove kMove>
__global__ void __launch_bounds__(kThreads) ArrayKernel(const Entry entry, int64_t blocks) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    MoveBlock<kMove>(entry, block);
  }
}

template <ScaleMove kMove>
__global__ void __launch_bounds__(kThreads)
    ListKernel(const DeviceList<Entry> list, int64_t blocks) {
  AwaitEarlierKernels();
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t within = block;
    const Entry entry = list.Find(within);
    MoveBlock<kMove>(entry, within);
  }
}

}  // namespace

cudaError_t MoveScales(ScaleMove move, const ops::ScaleArray<Tensor>& array, cudaStream_t stream) {
  const Entry entry = scale_tiles::Prepare(move, array);
  return scale_tiles::WithMove(move, [&]<ScaleMove kMove>() {
    return LaunchBlocks<Start::kEarly>(ArrayKernel<kMove>, entry.blocks(), kThreads, stream, entry,
                                       entry.blocks());
  });
}

WorkList PackScaleArrays(ScaleMove move, std::span<const ops::ScaleArray<Tensor>> arrays) {
  return Pack(arrays, [move](const auto& array) { return scale_tiles::Prepare(move, array); });
}

cudaError_t MoveScales(ScaleMove move, const WorkList& list, const void* device_table,
                       cudaStream_t stream) {
  return scale_tiles::WithMove(move, [&]<ScaleMove kMove>() {
    return LaunchBlocks<Start::kEarly>(ListKernel<kMove>, list.blocks, kThreads, stream,
                                       DeviceList<Entry>(list, device_table), list.blocks);
  });
}

}  // namespace gemmd::kernels
