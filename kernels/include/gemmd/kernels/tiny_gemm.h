// Batches of small products, at the speed of memory. See work_list.h for what all launches have in
// common.
#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "gemmd/ops.h"

namespace gemmd::kernels {

// True for D = alpha * A * B + beta * C with numbers as coefficients, all in one of F64, F32, F16
// and BF16, in any order and at any alignment. No side is above 32; or else the type has 16 bits,
// D has no gaps, and a member's A, B and D together span about 72 KiB at most.
bool TinyGemmTakes(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product);

cudaError_t TinyGemm(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product,
                     cudaStream_t stream);

// Arrays on the device with an address for each member of a batch.
struct MemberAddresses {
  const void* const* a = nullptr;
  const void* const* b = nullptr;
  const void* const* c = nullptr;  // Needed only if the product has a C.
  void* const* d = nullptr;
  int64_t count = 0;
  int alignment = 1;  // In bytes, of every address.
};

// Each member has the shapes and strides of `shape`, whose own addresses and batch are not used.
cudaError_t TinyGemm(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& shape,
                     const MemberAddresses& members, cudaStream_t stream);

}  // namespace gemmd::kernels
