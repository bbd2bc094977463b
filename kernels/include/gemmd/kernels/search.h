// The best rows of a table for each of many queries, selected as their scores leave the tensor
// cores. Needs compute capability 9.0. See work_list.h for what all launches have in common.
#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "gemmd/ops.h"

namespace gemmd::kernels {

// True if the queries and the table are both F16 or both BF16, and are aligned and contiguous along
// their depth. The bias and the scale are F32, and they and the mask are the same for all queries.
bool SearchTakes(const ops::Search<Tensor>& op);

// At most a little over 512 MiB, of which a search touches only a small part on most data.
int64_t SearchWorkspaceBytes(const ops::Search<Tensor>& op);

// `workspace` is aligned to 256 bytes.
cudaError_t Search(const ops::Search<Tensor>& op, void* workspace, cudaStream_t stream);

}  // namespace gemmd::kernels
