#include "kernels/device/driver.h"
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

int MultiprocessorsOf(cudaStream_t stream) {
  CUgreenCtx context = nullptr;
  CUdevResource part = {};
  if (GEMMD_DRIVER_CALL(cuStreamGetGreenCtx, stream, &context) || context == nullptr ||
      GEMMD_DRIVER_CALL(cuGreenCtxGetDevResource, context, &part, CU_DEV_RESOURCE_TYPE_SM))
    return CurrentGpu().multiprocessors;
  return static_cast<int>(part.sm.smCount);
}

}  // namespace gemmd::kernels
