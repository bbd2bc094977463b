#include "kernels/device/grid.cuh"

namespace gemmd::kernels {
namespace {

__global__ void ProbeKernel() {}

}  // namespace

const GpuFacts& CurrentGpu() {
  thread_local int known_device = -1;
  thread_local GpuFacts facts;
  int device = 0;
  cudaFuncAttributes probe = {};
  // An error here would also fail the launch that follows.
  if (cudaGetDevice(&device) == cudaSuccess && device != known_device &&
      cudaDeviceGetAttribute(&facts.multiprocessors, cudaDevAttrMultiProcessorCount, device) ==
          cudaSuccess &&
      cudaFuncGetAttributes(&probe, ProbeKernel) == cudaSuccess) {
    facts.starts_early = probe.ptxVersion >= 90;
    known_device = device;
  }
  return facts;
}

}  // namespace gemmd::kernels
