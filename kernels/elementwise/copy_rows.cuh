// Convert where it only moves rows: the same type, contiguous rows on both sides, any alignment.
// This is what realigns odd matrices for the tensor cores.
#pragma once

#include <optional>

#include <cuda_runtime_api.h>

#include "gemmd/ops.h"

namespace gemmd::kernels {

// Returns nothing, and launches nothing, if the op is not of that kind.
std::optional<cudaError_t> TryCopyRows(const ops::Convert<Tensor>& op, cudaStream_t stream);

}  // namespace gemmd::kernels
