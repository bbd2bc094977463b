// Operands on which every right algorithm gives the very same product.
#pragma once

#include <cuda_runtime_api.h>

#include "gemmd/tensor.h"

namespace gemmd::server {

// Fills the tensor's whole span with 1 and -1, drawn from `seed`. Every term of a product of such
// matrices counts, and its sums are exact in any order.
cudaError_t FillWithSigns(const Tensor& tensor, uint32_t seed, cudaStream_t stream);

// Sets `*differs`, on the device, unless two real tensors of one layout hold equal numbers.
cudaError_t FlagDifference(const Tensor& a, const Tensor& b, int* differs, cudaStream_t stream);

}  // namespace gemmd::server
