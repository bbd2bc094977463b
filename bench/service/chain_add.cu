#include <cuda_bf16.h>

#include "bench/cuda_support.h"
#include "bench/service/chain_add.h"

namespace gemmd::bench {
namespace {

constexpr int kThreads = 256;

__global__ void AddKernel(const __nv_bfloat162* x, const __nv_bfloat162* y, __nv_bfloat162* sum,
                          int pairs) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < pairs) sum[i] = __hadd2(x[i], y[i]);
}

}  // namespace

void AddBf16(const void* x, const void* y, void* sum, int count, cudaStream_t stream) {
  const int pairs = count / 2;
  AddKernel<<<(pairs + kThreads - 1) / kThreads, kThreads, 0, stream>>>(
      static_cast<const __nv_bfloat162*>(x), static_cast<const __nv_bfloat162*>(y),
      static_cast<__nv_bfloat162*>(sum), pairs);
  Check(cudaGetLastError(), "launching an add");
}

}  // namespace gemmd::bench
