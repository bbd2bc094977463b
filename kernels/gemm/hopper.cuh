// Hopper's copy engine, barriers and warp-group products, through CUTLASS.
//
// Operands reach shared memory as panels of 64 lines and 128 bytes of k. A 16-bit operand whose
// lines are adjacent keeps that order there, and the tensor cores transpose it as they read.
#pragma once

#include <cstdint>
#include <utility>

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // Every multiple of 8 as the width.
#include <cute/layout.hpp>
// The rest need the above.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "kernels/gemm/tensor_maps.h"

namespace gemmd::kernels::hopper {

using Barrier = cutlass::arch::ClusterTransactionBarrier;
using cutlass::arch::NamedBarrier;

inline constexpr int kGroupThreads = 128;
inline constexpr int kPanelLines = 64;
inline constexpr int kPanelBytes = kPanelLines * kBoxRowBytes;
// Instructions for one panel's depth.
inline constexpr int kSteps = 4;
// Boxes start at multiples of this.
inline constexpr int kBoxAlignment = 1024;
inline constexpr auto kCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// A kernel's dynamic shared memory, of which it asks for sizeof(Shared) + kBoxAlignment.
template <typename Shared>
__device__ __forceinline__ Shared& SharedMemory() {
  extern __shared__ char memory[];
  return *reinterpret_cast<Shared*>(memory + -cute::cast_smem_ptr_to_uint(memory) % kBoxAlignment);
}

__device__ __forceinline__ uint64_t* WordOf(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

// Maps an operand of lines x k for LoadPanel.
inline cudaError_t MapPanels(const Tensor& lines_by_k, bool along_k, CUtensorMap& map) {
  return MapRows(along_k ? lines_by_k : Transposed(lines_by_k), kPanelLines, map);
}

template <bool kAlongK>
__device__ __forceinline__ void LoadPanel(const CUtensorMap& map, int member, int line, int k,
                                          void* panel, Barrier& arrived) {
  cute::SM90_TMA_LOAD_3D::copy(&map, WordOf(arrived), kCacheHint, panel, kAlongK ? k : line,
                               kAlongK ? line : k, member);
}

// How the tensor cores find one step of k in adjacent panels.
template <bool kAlongK>
__device__ __forceinline__ uint64_t Describe(uint32_t panel, int step) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  descriptor.bitfield.stride_byte_offset_ = 8 * kBoxRowBytes / 16;
  descriptor.bitfield.leading_byte_offset_ = kAlongK ? 1 : kPanelBytes / 16;
  return descriptor.desc_ + ((panel & 0x3FFFF) >> 4) +
         step * (kAlongK ? kBoxRowBytes : kPanelBytes) / kSteps / 16;
}

template <DataType kType>
using ElementOf = std::conditional_t<
    kType == DataType::kF16, cutlass::half_t,
    std::conditional_t<kType == DataType::kBF16, cutlass::bfloat16_t, cutlass::float_e4m3_t>>;

template <typename Instruction, size_t... kIndex>
__device__ __forceinline__ void Issue(uint64_t a, uint64_t b, float* sums, bool add,
                                      std::index_sequence<kIndex...>) {
  Instruction::fma(a, b, sums[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(add));
}

// Starts sums = a * b', or += if `add`, for one panel `a` and N lines of `b`. Of 8 columns 8 j...,
// sums[4 j...] holds what MultiplyAdd's sums would, for the warp's 16 rows.
template <DataType kType, int N, bool kAAlongK, bool kBAlongK>
__device__ __forceinline__ void MultiplyPanels(uint32_t a, uint32_t b, float* sums, bool add) {
  using cute::SM90::GMMA::Major;
  using Element = ElementOf<kType>;
  using Shape = cute::Shape<cute::Int<kPanelLines>, cute::Int<N>, cute::Int<256 / BitsOf(kType)>>;
  using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape,
                                                                kAAlongK ? Major::K : Major::MN,
                                                                kBAlongK ? Major::K : Major::MN>());
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Issue<Instruction>(Describe<kAAlongK>(a, step), Describe<kBAlongK>(b, step), sums,
                       add || step > 0, std::make_index_sequence<N / 2>());
  }
}

template <typename Instruction, size_t... kIndex>
__device__ __forceinline__ void Issue(const uint32_t (&a)[4], uint64_t b, float* sums, bool add,
                                      std::index_sequence<kIndex...>) {
  Instruction::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]...,
                   static_cast<cute::SM90::GMMA::ScaleOut>(add));
}

// The same for one step, with the warp's fragments of `a` in registers, as MultiplyAdd takes them.
template <DataType kType, int N>
__device__ __forceinline__ void MultiplyStep(const uint32_t (&a)[4], uint32_t b, int step,
                                             float* sums, bool add) {
  using Element = ElementOf<kType>;
  using Shape = cute::Shape<cute::Int<kPanelLines>, cute::Int<N>, cute::Int<256 / BitsOf(kType)>>;
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
  Issue<Instruction>(a, Describe<true>(b, step), sums, add, std::make_index_sequence<N / 2>());
}

// Two warp groups that start their products together also wait for them together, and then leave
// the tensor cores idle together. With these they take turns, and one does its other work while the
// other multiplies. They use the named barriers 2 and 3.
__device__ __forceinline__ void AwaitTurn(int group) {
  NamedBarrier::sync(2 * kGroupThreads, 2 + group);
}
__device__ __forceinline__ void PassTurn(int group) {
  NamedBarrier::arrive(2 * kGroupThreads, 3 - group);
}
__device__ __forceinline__ void BeginTurns(int group) {
  if (group == 1) PassTurn(group);
}

// Runs the products that `start` starts, which write the first `kCount` of `sums`, to their end.
template <int kCount, typename Start>
__device__ __forceinline__ void RunProducts(float* sums, Start start) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
  cute::warpgroup_arrive();
  start();
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
}

}  // namespace gemmd::kernels::hopper
