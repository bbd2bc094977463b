// How work is spread over thread blocks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#include "gemmd/kernels/work_list.h"
#include "gemmd/layout.h"

namespace gemmd::kernels {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int64_t kMostBlocks = 1 << 30;

struct GpuFacts {
  int multiprocessors = 1;
  bool starts_early = false;  // Whether the code that runs on it has AwaitEarlierKernels.
};
const GpuFacts& CurrentGpu();
// Those that its kernels may use: a green context's stream has fewer than the GPU.
int MultiprocessorsOf(cudaStream_t stream);

enum class Start {
  kInOrder,
  // From Hopper on, blocks may be scheduled while the kernel before is still running, which hides a
  // microsecond of launch time. The kernel calls AwaitEarlierKernels before it touches memory.
  kEarly,
};

__device__ __forceinline__ void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <Start kStart, typename... Parameters, typename... Arguments>
cudaError_t LaunchGrid(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
                       cudaStream_t stream, const Arguments&... arguments) {
  if (blocks == 0) return cudaSuccess;
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      .gridDim = static_cast<unsigned>(std::min(blocks, kMostBlocks)),
      .blockDim = static_cast<unsigned>(threads),
      .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
      .stream = stream,
      .attrs = &early,
      .numAttrs = kStart == Start::kEarly && CurrentGpu().starts_early};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Launches `kernel` with a block for each of `blocks` pieces of work, as far as a grid goes. A
// kernel that can have over kMostBlocks pieces loops over them with a stride of its grid.
template <Start kStart = Start::kInOrder, typename... Parameters, typename... Arguments>
cudaError_t LaunchBlocks(void (*kernel)(Parameters...), int64_t blocks, int threads,
                         cudaStream_t stream, const Arguments&... arguments) {
  return LaunchGrid<kStart>(kernel, blocks, threads, 0, stream, arguments...);
}

// The same with dynamic shared memory. More than 48 KB must be the same for each launch of a
// kernel.
template <Start kStart = Start::kInOrder, typename... Parameters, typename... Arguments>
cudaError_t LaunchWithSharedMemory(void (*kernel)(Parameters...), int64_t blocks, int threads,
                                   int shared_bytes, cudaStream_t stream,
                                   const Arguments&... arguments) {
  if (shared_bytes > 48 << 10) {
    if (const cudaError_t error =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
      return error;
  }
  return LaunchGrid<kStart>(kernel, blocks, threads, shared_bytes, stream, arguments...);
}

// A base for the ways to spread work that give each block one piece. They take several launches for
// more than a grid, since a compiler would prepare a loop in the kernel for turns that never come.
class Pieces {
 public:
  // The kernel takes `grid`, which is this object, last. It calls AwaitEarlierKernels.
  template <typename Grid, typename Kernel, typename... Arguments>
  static cudaError_t Launch(Grid grid, int64_t blocks, int threads, Kernel kernel,
                            cudaStream_t stream, const Arguments&... arguments) {
    for (int64_t& first = static_cast<Pieces&>(grid).first_; first < blocks; first += kMostBlocks) {
      if (const cudaError_t error = LaunchBlocks<Start::kEarly>(kernel, blocks - first, threads,
                                                                stream, arguments..., grid))
        return error;
    }
    return cudaSuccess;
  }

  __device__ int64_t piece() const { return first_ + blockIdx.x; }

 private:
  int64_t first_ = 0;
};

// Divides `n` by `divisor` and returns the remainder. 64-bit division is several times slower than
// 32-bit, and rarely needed.
__device__ __forceinline__ int64_t SplitOff(int64_t& n, int64_t divisor) {
  int64_t quotient = 0;
  if (n >= divisor) {
    quotient = n >> 32 ? n / divisor : static_cast<uint32_t>(n) / static_cast<uint32_t>(divisor);
  }
  const int64_t remainder = n - quotient * divisor;
  n = quotient;
  return remainder;
}

// A WorkList on the device.
template <typename Entry>
struct DeviceList {
  const Entry* entries = nullptr;
  const int64_t* starts = nullptr;  // The first block of each entry.
  int64_t count = 0;

  DeviceList() = default;
  DeviceList(const WorkList& list, const void* table)
      : entries(static_cast<const Entry*>(table)),
        starts(reinterpret_cast<const int64_t*>(entries + list.entries)),
        count(list.entries) {}

  // The entry that `block` belongs to; `block` becomes relative to it. A whole warp must call this
  // together: its lanes probe 32 places at once, so a long list costs few trips to memory.
  __device__ const Entry& Find(int64_t& block) const {
    int64_t first = 0;
    int64_t start = 0;
    for (int64_t length = count; length > 1;) {
      const int64_t step = (length + 31) >> 5;
      const int64_t offset = step * (threadIdx.x & 31);
      const int64_t probe = offset < length ? starts[first + offset] : INT64_MAX;
      const int last = __popc(__ballot_sync(kAllLanes, probe <= block)) - 1;
      start = __shfl_sync(kAllLanes, probe, last);
      first += step * last;
      length = std::min(step, length - step * last);
    }
    block -= start;
    return entries[first];
  }
};

// Packs `prepare(item)` for each item. An entry tells its work through `blocks()`.
template <typename Item, typename Prepare>
WorkList Pack(std::span<const Item> items, Prepare prepare) {
  using Entry = decltype(prepare(items[0]));
  static_assert(sizeof(Entry) + sizeof(int64_t) <= WorkList::kMostBytesPerEntry);
  WorkList list{.entries = std::ssize(items)};
  list.table.resize(items.size() * (sizeof(Entry) + sizeof(int64_t)));
  std::byte* starts = list.table.data() + items.size() * sizeof(Entry);
  for (size_t i = 0; i < items.size(); ++i) {
    const Entry entry = prepare(items[i]);
    std::memcpy(list.table.data() + i * sizeof(Entry), &entry, sizeof(Entry));
    std::memcpy(starts + i * sizeof(int64_t), &list.blocks, sizeof(int64_t));
    list.blocks += entry.blocks();
  }
  return list;
}

}  // namespace gemmd::kernels
