// Device data for the kernel benchmarks, and the copy that memory-bound kernels are held against.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "bench/cuda_support.h"
#include "bench/report.h"
#include "gemmd/tensor.h"

namespace gemmd::bench {

// Fills the whole span with random values: normal ones for floats, and for integers and E8M0 any
// bits.
void FillRandom(const Tensor& tensor, cudaStream_t stream);

template <typename T>
std::vector<T> Download(const void* from, int64_t count) {
  std::vector<T> values(count);
  Check(cudaDeviceSynchronize(), "finishing the launches");
  Check(cudaMemcpy(values.data(), from, count * sizeof(T), cudaMemcpyDeviceToHost), "reading back");
  return values;
}

DeviceMemory Upload(const void* from, int64_t bytes);

// How many sets of operands of this size to rotate among, so that none is still in the L2 cache
// when its turn comes again.
int SetsFor(int64_t bytes);

// The microseconds of `launch(set)` and of a copy that moves as many bytes, read plus written. Each
// is timed as back-to-back calls in a CUDA graph, and the copy is the faster of cudaMemcpyAsync and
// a plain kernel.
Pair TimeAgainstCopy(cudaStream_t stream, int64_t bytes_moved, int sets,
                     const std::function<void(int set)>& launch);

}  // namespace gemmd::bench
