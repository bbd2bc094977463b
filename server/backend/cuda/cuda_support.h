// Statuses and owners for CUDA's results and handles.
#pragma once

#include <memory>
#include <string_view>
#include <type_traits>

#include <absl/status/status.h>
#include <absl/status/status_macros.h>
#include <absl/status/statusor.h>
#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include "server/base/errors.h"

namespace gemmd::server {

inline Reason ReasonFor(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return Reason::kOutOfMemory;
    // After one of these, every call in the process fails.
    case cudaErrorAssert:
    case cudaErrorContextIsDestroyed:
    case cudaErrorECCUncorrectable:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorUnknown:
      return Reason::kDeviceFailed;
    default:
      return Reason::kExecutionFailed;
  }
}

inline absl::Status CudaStatus(cudaError_t result, std::string_view doing) {
  if (result == cudaSuccess) return absl::OkStatus();
  (void)cudaGetLastError();  // Or the next check would inherit it.
  return Error(ReasonFor(result), doing, ": ", cudaGetErrorString(result));
}

inline absl::Status CudaStatus(cublasStatus_t result, std::string_view doing) {
  if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return Error(Reason::kExecutionFailed, doing, ": ", cublasLtGetStatusString(result));
}

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { (void)kDestroy(handle); }
};

// Owns a handle, which is a pointer, and ends it with `kDestroy`.
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using DeviceBlock = Owned<void*, cudaFree>;
using PinnedBlock = Owned<void*, cudaFreeHost>;

// Calls `create(&handle, arguments...)` and gives the handle to `owner`.
template <typename Owner, typename Function, typename... Arguments>
absl::Status Create(Owner& owner, std::string_view doing, Function create, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  ABSL_RETURN_IF_ERROR(CudaStatus(create(&handle, arguments...), doing));
  owner.reset(handle);
  return absl::OkStatus();
}

inline absl::Status CreateStream(Stream& stream, bool urgent) {
  int least = 0;
  int greatest = 0;
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities"));
  return Create(stream, "creating a stream", cudaStreamCreateWithPriority, cudaStreamNonBlocking,
                urgent ? greatest : least);
}

// Records what `enqueue` puts on the stream, without running it. `nodes` may be null.
template <typename F>
absl::StatusOr<GraphExec> Capture(cudaStream_t stream, size_t* nodes, F&& enqueue) {
  constexpr std::string_view kDoing = "capturing a graph";
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), kDoing));
  absl::Status status = enqueue();
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  status.Update(Create(graph, kDoing,
                       [stream](cudaGraph_t* made) { return cudaStreamEndCapture(stream, made); }));
  ABSL_RETURN_IF_ERROR(status);
  if (nodes != nullptr) (void)cudaGraphGetNodes(graph.get(), nullptr, nodes);
  GraphExec runnable;
  ABSL_RETURN_IF_ERROR(Create(runnable, kDoing, cudaGraphInstantiateWithFlags, graph.get(), 0));
  return runnable;
}

}  // namespace gemmd::server
