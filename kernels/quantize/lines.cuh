// Quantizes by line, and reads the input once.
#pragma once

#include <cuda_runtime_api.h>

#include "gemmd/ops.h"

namespace gemmd::kernels {

// Whether a line fits in the registers of a block. Both matrices are lines x depth.
bool HoldsLines(const ops::Quantize<Tensor>& op);
cudaError_t QuantizeLines(const ops::Quantize<Tensor>& op, cudaStream_t stream);

}  // namespace gemmd::kernels
