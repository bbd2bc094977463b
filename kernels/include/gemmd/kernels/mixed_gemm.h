// Many 16-bit products of any shapes in one persistent launch, on the tensor cores of any GPU: a
// list of small ones, or groups of rows. See work_list.h for what all launches have in common.
#pragma once

#include <span>

#include <cuda_runtime_api.h>

#include "gemmd/group_ops.h"
#include "gemmd/kernels/work_list.h"
#include "gemmd/ops.h"

namespace gemmd::kernels {

// True for one D = alpha * A * B + beta * C of at most 512 x 512 with numbers as coefficients. A
// and B are both F16 or both BF16, D is the same or F32, and C is laid out as D is. Each has a
// stride of 1 on either axis, at any alignment.
bool MixedGemmTakes(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product);

// The products must agree in their types.
WorkList PackMixedGemm(std::span<const ops::Product<Tensor>> products);
cudaError_t MixedGemm(const ops::Arithmetic<Tensor>& arithmetic, DataType operands, DataType result,
                      const WorkList& list, const void* device_table, cudaStream_t stream);

// True for groups of those types, of any size and alignment, if A and D are row-major. B may have a
// multiplier. The sizes of the groups are read on the device.
bool MixedGemmTakes(const ops::GroupedRows<Tensor>& rows,
                    std::span<const ops::Experts<Tensor>> experts);

// The workspace is aligned to 16 bytes.
int64_t MixedGemmWorkspaceBytes(const ops::GroupedRows<Tensor>& rows);
WorkList PackMixedGemm(const ops::GroupedRows<Tensor>& rows,
                       std::span<const ops::Experts<Tensor>> experts);
cudaError_t MixedGemm(const ops::GroupedRows<Tensor>& rows, const WorkList& list,
                      const void* device_table, void* workspace, cudaStream_t stream);

}  // namespace gemmd::kernels
