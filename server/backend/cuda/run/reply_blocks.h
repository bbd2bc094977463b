// Pinned memory that the GPU writes results into and that gRPC sends them from, with no copy
// between.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "server/backend/cuda/cuda_support.h"

namespace gemmd::server {

// A fixed number of blocks. Slow readers can hold them all, so a lane must be able to do without.
// Thread-safe.
class ReplyBlocks : public std::enable_shared_from_this<ReplyBlocks> {
 public:
  static constexpr int64_t kBlockBytes = 1 << 20;
  static constexpr int64_t kBytes = 64 * kBlockBytes;

  struct GiveBack {
    std::shared_ptr<ReplyBlocks> owner;
    void operator()(char* block) const;
  };
  using Block = std::unique_ptr<char, GiveBack>;

  static absl::StatusOr<std::shared_ptr<ReplyBlocks>> Create();

  // Null if none is free.
  Block Take();

 private:
  PinnedBlock memory_;
  absl::Mutex mutex_;
  std::vector<char*> free_;
};

}  // namespace gemmd::server
