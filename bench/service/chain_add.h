// The add of the chain's baseline, as its author would write it.
#pragma once

#include <cuda_runtime_api.h>

namespace gemmd::bench {

// Enqueues sum = x + y on an even `count` of BF16 elements in device memory.
void AddBf16(const void* x, const void* y, void* sum, int count, cudaStream_t stream);

}  // namespace gemmd::bench
