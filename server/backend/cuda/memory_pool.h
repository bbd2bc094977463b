// The GPU memory of buffers and of large programs.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "server/backend/cuda/cuda_support.h"
#include "server/base/memory.h"

namespace gemmd::server {

// Mapping memory is slow, so it keeps what is freed for as long as it is in demand. Thread-safe. It
// outlives its memory.
class MemoryPool {
 public:
  // It always keeps `spare_bytes` ready.
  absl::Status Initialize(int64_t spare_bytes);

  // Zeros that any stream can use at once. Nothing may be using them when they are destroyed.
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes);
  // Memory for the work that is enqueued on `stream` until the result is destroyed, which waits for
  // that work.
  absl::StatusOr<std::unique_ptr<Memory>> Borrow(int64_t bytes, cudaStream_t stream);

  // What it holds, in use or not.
  int64_t bytes() const {
    return static_cast<int64_t>(Attribute(cudaMemPoolAttrReservedMemCurrent));
  }

  // Gives back to the driver what has not been needed since the last few calls of this.
  void ReleaseIdle();

 private:
  uint64_t Attribute(cudaMemPoolAttr attribute) const;

  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  Stream stream_;  // For allocating, clearing and freeing buffers.
  int64_t spare_bytes_ = 0;
  int looks_ = 0;  // Calls of ReleaseIdle, which one thread makes.
};

}  // namespace gemmd::server
