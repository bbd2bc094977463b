// Moves bytes between Cords and the device through one block of pinned memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "server/backend/cuda/cuda_support.h"

namespace gemmd::server {

// Pieces that are neighbours on the device travel in one copy, and whatever is larger than the
// block loops through it. Used by one thread at a time.
class Staging {
 public:
  static constexpr int64_t kBytes = 8 << 20;

  struct Download {
    const std::byte* from;
    int64_t bytes;
    absl::Cord* to;
  };

  absl::Status Initialize(cudaStream_t stream);

  // Queues a copy, which is enqueued by the next Flush at the latest. With `may_pad`, the few bytes
  // between the last upload and this one are padding and may be overwritten.
  absl::Status Upload(std::byte* to, std::string_view bytes, bool may_pad);
  absl::Status Flush();

  // Appends each range to its Cord. Calls `wait`, which returns once the stream is idle, at least
  // once.
  absl::Status Finish(std::span<const Download> downloads, absl::FunctionRef<absl::Status()> wait);

  // Drops queued uploads. The stream must be idle.
  void Reset() { flushed_ = used_ = 0; }

 private:
  std::byte* block() const { return static_cast<std::byte*>(block_.get()); }

  cudaStream_t stream_ = nullptr;
  PinnedBlock block_;
  // The bytes from `flushed_` to `used_` are waiting to go to `target_`.
  int64_t flushed_ = 0;
  int64_t used_ = 0;
  std::byte* target_ = nullptr;
};

}  // namespace gemmd::server
