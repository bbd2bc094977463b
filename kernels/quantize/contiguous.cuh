// Amax, Quantize and dequantizing where rows are contiguous. Knowing the types when compiling, and
// keeping several rows in flight for each thread, takes these from a quarter of the memory's speed
// to nearly all of it.
#pragma once

#include <optional>

#include "gemmd/ops.h"

namespace gemmd::kernels {

// Where these quantize, the lines are the rows. A function that only tries returns nothing, and
// launches nothing, if the op is not of this kind.

// Its output has been cleared.
std::optional<cudaError_t> TryContiguousAmax(const ops::Amax<Tensor>& op, cudaStream_t stream);
bool IsContiguous(const ops::Quantize<Tensor>& op);
// It covers `lines` x `depth` elements, which reach over the padding of the scales.
cudaError_t ContiguousQuantize(const ops::Quantize<Tensor>& op, int64_t lines, int64_t depth,
                               cudaStream_t stream);
// From 8-bit or 4-bit elements, with or without scales.
std::optional<cudaError_t> TryContiguousDequantize(const ops::Convert<Tensor>& op,
                                                   cudaStream_t stream);

}  // namespace gemmd::kernels
