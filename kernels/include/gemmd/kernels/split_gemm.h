// F32 products on tensor cores, no less accurate than in F32 arithmetic. Needs compute capability
// 9.0. See work_list.h for what all launches have in common.
#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "gemmd/ops.h"

namespace gemmd::kernels {

// True for one product in F32 arithmetic, with any strides, scales and epilogue, of F32, F16, BF16
// or the types of quantized elements. It takes half as long if BF16 holds one operand's values.
bool SplitGemmTakes(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product);

// About one and a half times the size of A and B in F32.
int64_t SplitGemmWorkspaceBytes(int64_t m, int64_t n, int64_t k);

// `workspace` is aligned to 256 bytes.
cudaError_t SplitGemm(const ops::Arithmetic<Tensor>& arithmetic,
                      const ops::Product<Tensor>& product, void* workspace, cudaStream_t stream);

}  // namespace gemmd::kernels
