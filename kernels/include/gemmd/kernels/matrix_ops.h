// The memory-bound operations of ops.h. See work_list.h for what all launches have in common.
#pragma once

#include <cuda_runtime_api.h>

#include "gemmd/ops.h"

namespace gemmd::kernels {

cudaError_t Launch(const ops::Convert<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Epilogue<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Elementwise<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::AddRmsNorm<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::TopK<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Amax<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Quantize<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Reduce<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::RunningSum<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Normalize<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::CheckIndices<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Gather<Tensor>& op, cudaStream_t stream);
cudaError_t Launch(const ops::Scatter<Tensor>& op, cudaStream_t stream);

// False if it leaves its amax to the kernel, and the kernel would have to read the input twice. The
// caller then runs Amax first.
bool QuantizeTakes(const ops::Quantize<Tensor>& op);

}  // namespace gemmd::kernels
