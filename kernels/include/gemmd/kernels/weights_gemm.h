// Any number of rows times 8-bit or 4-bit weights, which are decoded in registers and so read at
// their own size. Needs compute capability 9.0. See work_list.h for what all launches have in
// common, except that these take up to three kernels.
#pragma once

#include <cstdint>
#include <span>

#include <cuda_runtime_api.h>

#include "gemmd/group_ops.h"
#include "gemmd/kernels/work_list.h"

namespace gemmd::kernels {

// True if B is contiguous along k, at any alignment, with its blocks along k, and
//   A is F16 or BF16, and B is E4M3, E5M2, I8 or E2M1 in any recipe; or
//   both are E4M3, unscaled or with F32 scales, A's along its rows.
// A may have any strides, and either side a multiplier even without scales. A line of NVFP4 scales
// is contiguous and starts at an even address. Any epilogue in F32, F16 and BF16 will do.
bool WeightsGemmTakes(const ops::Arithmetic<Tensor>& arithmetic,
                      const ops::Product<Tensor>& product);
int64_t WeightsGemmWorkspaceBytes(const ops::Product<Tensor>& product);
// The workspace is aligned to 256 bytes.
cudaError_t WeightsGemm(const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product, void* workspace, cudaStream_t stream);

// The same for one stack of experts, or a list of single ones of one type and recipe. The sizes of
// the groups are read on the device.
bool WeightsGemmTakes(const ops::GroupedRows<Tensor>& rows,
                      std::span<const ops::Experts<Tensor>> experts);
int64_t WeightsGemmWorkspaceBytes(const ops::GroupedRows<Tensor>& rows,
                                  std::span<const ops::Experts<Tensor>> experts);
// A stack has an empty table.
WorkList PackWeightsGemm(std::span<const ops::Experts<Tensor>> experts);
cudaError_t WeightsGemm(const ops::GroupedRows<Tensor>& rows,
                        std::span<const ops::Experts<Tensor>> experts, const void* device_table,
                        void* workspace, cudaStream_t stream);

}  // namespace gemmd::kernels
