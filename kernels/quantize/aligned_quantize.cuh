// Quantize and dequantize where rows are contiguous, aligned and a whole number of vectors, and the
// lines are the rows. Knowing the types when compiling, and keeping several rows in flight for each
// thread, takes these from half of the memory's speed to nearly all of it.
#pragma once

#include <optional>

#include "gemmd/ops.h"

namespace gemmd::kernels {

// Each returns nothing, and launches nothing, if the op is not of that kind. Quantize covers
// `lines` x `depth` elements, which reach over the padding of its scales.
std::optional<cudaError_t> TryAlignedQuantize(const ops::Quantize<Tensor>& op, int64_t lines,
                                              int64_t depth, cudaStream_t stream);
std::optional<cudaError_t> TryAlignedDequantize(const ops::Convert<Tensor>& op,
                                                cudaStream_t stream);

}  // namespace gemmd::kernels
