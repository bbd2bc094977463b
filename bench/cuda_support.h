// The little that benchmarks need of the CUDA runtime. Failures throw std::runtime_error.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include <cuda_runtime_api.h>

namespace gemmd::bench {

inline void Check(cudaError_t result, const std::string& doing) {
  if (result != cudaSuccess) throw std::runtime_error(doing + ": " + cudaGetErrorName(result));
}

// Owns a handle of a C library.
template <typename Handle, auto kDestroy>
struct Destroyer {
  void operator()(Handle handle) const { kDestroy(handle); }
};
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Handle, kDestroy>>;

using DeviceMemory = Owned<void*, cudaFree>;
using PinnedMemory = Owned<void*, cudaFreeHost>;
using CudaStream = Owned<cudaStream_t, cudaStreamDestroy>;
using CudaEvent = Owned<cudaEvent_t, cudaEventDestroy>;

inline DeviceMemory AllocateDevice(int64_t bytes) {
  void* memory = nullptr;
  Check(cudaMalloc(&memory, bytes), "allocating device memory");
  return DeviceMemory(memory);
}

inline PinnedMemory AllocatePinned(int64_t bytes) {
  void* memory = nullptr;
  Check(cudaMallocHost(&memory, bytes), "allocating pinned memory");
  return PinnedMemory(memory);
}

inline CudaStream NewStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return CudaStream(stream);
}

inline CudaEvent Mark(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreate(&event), "creating an event");
  CudaEvent owned(event);
  Check(cudaEventRecord(event, stream), "recording an event");
  return owned;
}

// Returns a function that replays what `enqueue` puts on the stream, as a CUDA graph: back to back,
// with none of the host's time between launches.
inline std::function<void()> Captured(cudaStream_t stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  enqueue();
  Check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  const Owned<cudaGraph_t, cudaGraphDestroy> owned(graph);
  Check(cudaGraphInstantiate(&instance, graph, 0), "instantiating a graph");
  return [stream, shared = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy)] {
    Check(cudaGraphLaunch(shared.get(), stream), "replaying a graph");
  };
}

// Enqueues launch(0) to launch(count - 1) back to back, and returns the seconds that each took.
template <typename Launch>
double SecondsPerLaunch(cudaStream_t stream, int count, const Launch& launch) {
  const CudaEvent start = Mark(stream);
  for (int i = 0; i < count; ++i) launch(i);
  const CudaEvent end = Mark(stream);
  Check(cudaEventSynchronize(end.get()), "running the launches");
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "reading the events");
  return milliseconds / 1e3 / count;
}

}  // namespace gemmd::bench
