// For kernels that move elements without looking at them, one to a thread.
#pragma once

#include <cstdint>

#include "kernels/device/grid.cuh"

namespace gemmd::kernels {

inline constexpr int kElementThreads = 256;

// Calls `f.template operator()<Word>()` with a type of 1, 2, 4, 8 or 16 `bytes`.
template <typename F>
cudaError_t WithWord(int64_t bytes, F&& f) {
  if (bytes == 1) return f.template operator()<uint8_t>();
  if (bytes == 2) return f.template operator()<uint16_t>();
  if (bytes == 4) return f.template operator()<uint32_t>();
  if (bytes == 8) return f.template operator()<uint64_t>();
  return f.template operator()<uint4>();
}

// Calls `f(n)` for this thread's share of the numbers below `count`.
template <typename F>
__device__ __forceinline__ void ForEachNumber(int64_t count, F&& f) {
  const int64_t step = int64_t{gridDim.x} * kElementThreads;
  for (int64_t n = int64_t{blockIdx.x} * kElementThreads + threadIdx.x; n < count; n += step) f(n);
}

// Launches a kernel that calls ForEachNumber with this `count`.
template <typename Kernel, typename... Arguments>
cudaError_t LaunchForEach(Kernel kernel, int64_t count, cudaStream_t stream,
                          const Arguments&... arguments) {
  return LaunchBlocks(kernel, CeilDiv(count, kElementThreads), kElementThreads, stream,
                      arguments...);
}

}  // namespace gemmd::kernels
