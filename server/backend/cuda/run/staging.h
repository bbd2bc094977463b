// Moves bytes between Cords and the device through pinned memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "server/backend/cuda/cuda_support.h"
#include "server/backend/cuda/run/reply_blocks.h"

namespace gemmd::server {

// Pieces that are neighbours on the device travel in one copy through the lane's own block, and
// whatever is larger loops through it. Large results go to reply blocks instead while there are
// any. Used by one thread at a time.
class Staging {
 public:
  static constexpr int64_t kBytes = 8 << 20;

  struct Download {
    const std::byte* from;
    int64_t bytes;
    absl::Cord* to;
  };

  absl::Status Initialize(cudaStream_t stream, ReplyBlocks& reply_blocks);

  // Queues a copy, which is enqueued by the next Flush at the latest. With `may_pad`, the few bytes
  // between the last upload and this one are padding and may be overwritten.
  absl::Status Upload(std::byte* to, std::string_view bytes, bool may_pad);
  absl::Status Flush();

  // Appends each range to its Cord. Calls `wait`, which returns once the stream is idle, at least
  // once.
  absl::Status Finish(std::span<Download> downloads, absl::FunctionRef<absl::Status()> wait);

  // Its kBytes of pinned memory, which others may use while nothing is on its way.
  std::byte* block() const { return static_cast<std::byte*>(block_.get()); }

  // Drops what is on its way. The stream must be idle.
  void Reset() {
    flushed_ = used_ = 0;
    direct_.clear();
  }

 private:
  struct Direct {
    ReplyBlocks::Block block;
    int64_t bytes;
    absl::Cord* to;
  };

  // Takes what it can off the front of `download`.
  absl::Status StartDirect(Download& download);

  cudaStream_t stream_ = nullptr;
  ReplyBlocks* reply_blocks_ = nullptr;
  std::vector<Direct> direct_;  // The GPU may be writing these.
  PinnedBlock block_;
  // The bytes from `flushed_` to `used_` are waiting to go to `target_`.
  int64_t flushed_ = 0;
  int64_t used_ = 0;
  std::byte* target_ = nullptr;
};

}  // namespace gemmd::server
