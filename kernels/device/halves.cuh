// Pairs of F16 or BF16 values in one register, and the tensor-core instructions of a single warp.
//
// In a fragment of 8 x 8 values, lane l holds columns 2 * (l % 4) and the next of row l / 4.
#pragma once

#include <bit>
#include <cstdint>

#include "common/tensor/numbers.h"

namespace gemmd::kernels {

template <DataType kType>
using PairOf = std::conditional_t<kType == DataType::kF16, __half2, __nv_bfloat162>;

template <typename Pair>
__device__ __forceinline__ uint32_t BitsOfPair(const Pair& pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

template <DataType kType>
__device__ __forceinline__ uint32_t PackPair(float low, float high) {
  if constexpr (kType == DataType::kF16) {
    return BitsOfPair(__floats2half2_rn(low, high));
  } else {
    return BitsOfPair(__floats2bfloat162_rn(low, high));
  }
}

template <DataType kType>
__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t x, uint32_t y) {
  using Pair = PairOf<kType>;
  return BitsOfPair(__hmul2(reinterpret_cast<const Pair&>(x), reinterpret_cast<const Pair&>(y)));
}

__device__ __forceinline__ uint32_t TransposeFragment(uint32_t fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// Lanes 8 * i to 8 * i + 7 give the addresses, in shared memory, of the rows of fragment i.
template <bool kTransposed>
__device__ __forceinline__ void LoadFragments(uint32_t address, uint32_t (&f)[4]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  }
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8). The fragments of `a` are the upper and the lower rows
// for the first half of k, then for the second. Those of `b` have a row for each column. sums[0]
// and sums[1] lie as a fragment of the upper rows does, and the others of the lower.
template <DataType kType>
__device__ __forceinline__ void MultiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                            uint32_t b1) {
#define GEMMD_MMA(type)                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DataType::kF16) {
    GEMMD_MMA("f16");
  } else {
    GEMMD_MMA("bf16");
  }
#undef GEMMD_MMA
}

}  // namespace gemmd::kernels
