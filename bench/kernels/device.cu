#include <algorithm>

#include "bench/kernels/device.h"
#include "common/tensor/elements.h"

namespace gemmd::bench {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kRotatedBytes = 512 << 20;
constexpr int kRounds = 9;

__device__ uint64_t Scramble(uint64_t x) {
  for (const uint64_t odd : {0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F})
    x = (x ^ x >> 29) * odd;
  return x ^ x >> 32;
}

// A thread makes two elements, which in E2M1 share a byte.
__global__ void FillKernel(Tensor row, uint64_t seed) {
  const int64_t first = 2 * (int64_t{blockIdx.x} * kThreads + threadIdx.x);
  for (int64_t j = first; j < first + 2 && j < row.cols; ++j) {
    const uint64_t bits = Scramble(seed + j);
    if (IsInteger(row.type)) {
      Store(row, 0, 0, j, bits);
    } else {
      const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24F));
      Store(row, 0, 0, j, double{radius * cospif((bits & 0xFFFFFF) * 0x1p-23F)});
    }
  }
}

constexpr int kCopyUnroll = 4;

__global__ void CopyKernel(const uint4* __restrict__ from, uint4* __restrict__ to, int64_t count) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kCopyUnroll + threadIdx.x;
  uint4 values[kCopyUnroll];
#pragma unroll
  for (int n = 0; n < kCopyUnroll; ++n) {
    if (first + n * kThreads < count) values[n] = from[first + n * kThreads];
  }
#pragma unroll
  for (int n = 0; n < kCopyUnroll; ++n) {
    if (first + n * kThreads < count) to[first + n * kThreads] = values[n];
  }
}

class Graph {
 public:
  Graph(cudaStream_t stream, int sets, const std::function<void(int)>& launch)
      : stream_(stream), calls_(std::max(sets, 8)), replay_(Captured(stream, [&] {
          for (int i = 0; i < calls_; ++i) launch(i % sets);
        })) {}

  double MicrosecondsPerCall() const {
    replay_();
    return SecondsPerLaunch(stream_, 2, [this](int) { replay_(); }) * 1e6 / calls_;
  }

 private:
  cudaStream_t stream_;
  int calls_;
  std::function<void()> replay_;
};

}  // namespace

void FillRandom(const Tensor& tensor, cudaStream_t stream) {
  static uint64_t seed = 0;
  DataType type = tensor.type == DataType::kF8E8M0 ? DataType::kU8 : tensor.type;
  if (IsComplex(type)) type = type == DataType::kC64 ? DataType::kF32 : DataType::kF64;
  const Tensor row = {Layout::RowMajor(type, 1, tensor.SpanBytes() * 8 / BitsOf(type)),
                      tensor.data};
  if (row.empty()) return;
  FillKernel<<<CeilDiv(row.cols, 2 * kThreads), kThreads, 0, stream>>>(row, ++seed << 40);
  Check(cudaGetLastError(), "making random data");
}

DeviceMemory Upload(const void* from, int64_t bytes) {
  DeviceMemory memory = AllocateDevice(bytes);
  Check(cudaMemcpy(memory.get(), from, bytes, cudaMemcpyHostToDevice), "uploading");
  Check(cudaDeviceSynchronize(), "uploading");
  return memory;
}

int SetsFor(int64_t bytes) { return std::clamp<int64_t>(CeilDiv(kRotatedBytes, bytes), 1, 256); }

Pair TimeAgainstCopy(cudaStream_t stream, int64_t bytes_moved, int sets,
                     const std::function<void(int)>& launch) {
  const int64_t bytes = RoundUp(bytes_moved / 2, 256);
  const DeviceMemory from = AllocateDevice(bytes * sets);
  const DeviceMemory to = AllocateDevice(bytes * sets);
  FillRandom({Layout::RowMajor(DataType::kI64, 1, bytes * sets / 8), from.get()}, stream);
  const int64_t count = bytes / sizeof(uint4);
  auto at = [&](const DeviceMemory& memory, int set) {
    return static_cast<uint4*>(memory.get()) + set * count;
  };

  const Graph ours(stream, sets, launch);
  const Graph library(stream, sets, [&](int set) {
    Check(cudaMemcpyAsync(at(to, set), at(from, set), bytes, cudaMemcpyDeviceToDevice, stream),
          "copying");
  });
  const Graph plain(stream, sets, [&](int set) {
    CopyKernel<<<CeilDiv(count, kThreads * kCopyUnroll), kThreads, 0, stream>>>(at(from, set),
                                                                                at(to, set), count);
  });
  return Interleave(
      kRounds, [&] { return ours.MicrosecondsPerCall(); },
      [&] { return std::min(library.MicrosecondsPerCall(), plain.MicrosecondsPerCall()); });
}

}  // namespace gemmd::bench
