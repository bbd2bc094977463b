// Exchanges among neighbouring lanes.
#pragma once

#include <cstdint>

#include "kernels/device/grid.cuh"

namespace gemmd::kernels {

// `value`, from where the compiler cannot compute it again. It would otherwise save the register,
// and spend a dozen instructions at each use. The whole warp calls this.
__device__ __forceinline__ uint32_t Kept(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}

// Between two lanes that differ in `bit`, the lower one's `high` trades places with the upper one's
// `low`.
__device__ __forceinline__ void Trade(uint32_t& low, uint32_t& high, int bit) {
  const bool upper = threadIdx.x & bit;
  const uint32_t traded = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
  low = upper ? traded : low;
  high = upper ? high : traded;
}

// Among four lanes, word j of lane t becomes word t of lane j.
__device__ __forceinline__ void TransposeAmongLanes(uint32_t (&words)[4]) {
  Trade(words[0], words[1], 1);
  Trade(words[2], words[3], 1);
  Trade(words[0], words[2], 2);
  Trade(words[1], words[3], 2);
}

}  // namespace gemmd::kernels
