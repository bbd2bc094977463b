// Scale swizzles, each one launch. See work_list.h for what all launches have in common.
#pragma once

#include <span>

#include <cuda_runtime_api.h>

#include "gemmd/kernels/work_list.h"
#include "gemmd/scale_ops.h"

namespace gemmd::kernels {

// One array, or a strided batch of them.
cudaError_t MoveScales(ops::ScaleMove move, const ops::ScaleArray<Tensor>& array,
                       cudaStream_t stream);

// Arrays of any shapes, anywhere.
WorkList PackScaleArrays(ops::ScaleMove move, std::span<const ops::ScaleArray<Tensor>> arrays);
cudaError_t MoveScales(ops::ScaleMove move, const WorkList& list, const void* device_table,
                       cudaStream_t stream);

// A group whose dimensions are read, and checked against its capacities, on the device. A captured
// launch can be replayed with new dimensions; they must not change while it runs.
cudaError_t Launch(const ops::ScaleGroup<Tensor>& group, cudaStream_t stream);

}  // namespace gemmd::kernels
