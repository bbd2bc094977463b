// The k largest elements of each segment of each row.
// Work: a block reads its segment once, from the left, and collects in shared memory the elements
//       that beat the k-th best so far. When the collection could overflow it is sorted and cut
//       back to k. On most data few elements qualify, and the pass runs at the speed of the reads.
#include <bit>

#include "common/ops/element_math.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/runs.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;
constexpr int kStep = kThreads * kRun;
constexpr int kCapacity = ops::kMaxTopK + kStep;
static_assert(std::has_single_bit(unsigned{kCapacity}));

using TopK = ops::TopK<Tensor>;

struct alignas(16) Candidate {
  uint64_t key;
  int64_t column;

  __device__ bool Beats(const Candidate& other) const {
    return key != other.key ? key > other.key : column < other.column;
  }
};

// A bitonic sort, best first, of just as many places as `count` needs. The whole block calls it.
__device__ void Sort(Candidate* candidates, int count) {
  const int size = count <= 1 ? 1 : 1 << (32 - __clz(count - 1));
  for (int i = count + threadIdx.x; i < size; i += kThreads) candidates[i] = {0, INT64_MAX};
  __syncthreads();
  for (int length = 2; length <= size; length *= 2) {
    for (int gap = length / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int left = 2 * pair - (pair & (gap - 1));
        const Candidate a = candidates[left];
        const Candidate b = candidates[left + gap];
        if (b.Beats(a) == !(left & length)) {
          candidates[left] = b;
          candidates[left + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

template <typename Acc>
__global__ void __launch_bounds__(kThreads)
    TopKKernel(const __grid_constant__ TopK op, int64_t blocks) {
  __shared__ Candidate candidates[kCapacity];
  __shared__ int shared_count;
  const int k = op.k();
  const int64_t length = op.input.cols / op.segments;

  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t b = block;
    const int64_t segment = SplitOff(b, op.segments);
    const int64_t i = SplitOff(b, op.input.rows);
    const int64_t begin = segment * length;
    const int64_t end = segment == op.segments - 1 ? op.input.cols : begin + length;
    if (threadIdx.x == 0) shared_count = 0;
    __syncthreads();

    bool has_bar = false;
    uint64_t bar = 0;  // The k-th best key. A later column must exceed it, as it loses ties.
    for (int64_t first = begin / kRun * kRun; first < end; first += kStep) {
      const int64_t j = first + threadIdx.x * kRun;
      Acc values[kRun];
      LoadRun(op.input, Run{b, i, j}, values);
      bool crowded = false;
#pragma unroll
      for (int n = 0; n < kRun; ++n) {
        const uint64_t key = SortKey(values[n]);
        if (j + n < begin || j + n >= end || (has_bar && key <= bar)) continue;
        const int place = atomicAdd(&shared_count, 1);
        candidates[place] = {key, j + n};
        crowded |= place >= (has_bar ? kCapacity - kStep : k);
      }
      if (__syncthreads_or(crowded || first + kStep >= end)) {
        Sort(candidates, shared_count);
        has_bar = true;
        bar = candidates[k - 1].key;
        if (threadIdx.x == 0) shared_count = k;
        __syncthreads();
      }
    }

    for (int rank = threadIdx.x; rank < k; rank += kThreads) {
      const int64_t column = candidates[rank].column;
      const int64_t place = segment * k + rank;
      const int64_t index =
          op.labels ? static_cast<const int64_t*>(op.labels.data)[op.labels.Index(b, i, column)]
                    : column;
      static_cast<int64_t*>(op.indices.data)[op.indices.Index(b, i, place)] =
          op.first_index + index;
      Store(op.scores, b, i, place, Load<Acc>(op.input, b, i, column));
    }
    __syncthreads();
  }
}

}  // namespace

cudaError_t Launch(const TopK& op, cudaStream_t stream) {
  const int64_t blocks = op.input.batch * op.input.rows * op.segments;
  return LaunchBlocks(IsInteger(op.input.type) ? TopKKernel<uint64_t> : TopKKernel<double>, blocks,
                      kThreads, stream, op, blocks);
}

}  // namespace gemmd::kernels
