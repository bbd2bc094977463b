// Works out the exact answer to a problem on the GPU, in integers, and compares results with it. It
// shares with the server only how one element is read and written.
#pragma once

#include <array>
#include <cstdint>

#include <cuda_runtime_api.h>

#include "gemmd/ops.h"
#include "tests/exactness/memory_map.h"

namespace gemmd::test {

// Fills the pool with this index, which holds numbers of `type`.
void FillPool(void* pool, DataType type, bool with_signs, cudaStream_t stream);

// Which member of B each row meets. Without groups, every member of the batch meets its own.
struct Groups {
  int count = 0;
  std::array<int64_t, 9> offsets = {};
};

// Real and imaginary parts, of both operands.
inline constexpr int64_t kPlaneBytes = 4 * kMostOperandElements;

// `sums` gets the real and the imaginary part of each element of the product, row by row. `planes`
// is scratch memory of kPlaneBytes.
void SumExactly(const ops::Product<Tensor>& product, const Groups& groups, void* planes, int2* sums,
                cudaStream_t stream);

// Adds the number of wrong elements to `*wrong`, and turns the results back into bytes of 0xFF.
void CheckAndPoison(const ops::Arithmetic<Tensor>& arithmetic, const ops::Results<Tensor>& results,
                    const int2* sums, unsigned* wrong, cudaStream_t stream);

// Adds the number of words that are not all ones to `*wrong`, and makes them so.
void CheckPoison(void* memory, int64_t bytes, unsigned* wrong, cudaStream_t stream);

}  // namespace gemmd::test
