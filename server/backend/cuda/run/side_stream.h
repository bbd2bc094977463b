// A further stream of a lane, whose work is ordered against that of the main one.
#pragma once

#include <absl/status/status.h>

#include "server/backend/cuda/cuda_support.h"

namespace gemmd::server {

class SideStream {
 public:
  // Makes an ordinary stream, unless it is given one.
  absl::Status Initialize(cudaStream_t main, Stream given = nullptr) {
    main_ = main;
    stream_ = std::move(given);
    if (!stream_) {
      ABSL_RETURN_IF_ERROR(CreateStream(stream_, /*urgent=*/false));
    }
    return Create(mark_, "creating an event", cudaEventCreateWithFlags, cudaEventDisableTiming);
  }

  cudaStream_t get() const { return stream_.get(); }

  // What is enqueued here from now on waits for what the main stream holds.
  absl::Status Fork() { return Follow(main_, get()); }
  // The other way round.
  absl::Status Join() { return Follow(get(), main_); }

 private:
  absl::Status Follow(cudaStream_t leader, cudaStream_t follower) {
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventRecord(mark_.get(), leader), "recording an event"));
    return CudaStatus(cudaStreamWaitEvent(follower, mark_.get()), "ordering two streams");
  }

  cudaStream_t main_ = nullptr;
  Stream stream_;
  Event mark_;
};

}  // namespace gemmd::server
