// Maps a server's shared-memory buffers and gives out ranges of them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/transport/deadline.h"
#include "gemmd/buffer.h"

namespace gemmd::client {

// A new shared-memory buffer, and how to map it. See SharedMemoryHandover in the API.
struct Handover {
  Buffer buffer;
  std::string socket;
  std::string ticket;
};

class Region;

// Thread-safe. Blocks may outlive it.
class SharedMemoryPool {
 public:
  explicit SharedMemoryPool(int64_t region_bytes) : region_bytes_(region_bytes) {}

  // Calls `create` with a size if no region has room. Throws Error.
  SharedBlock Allocate(int64_t bytes, Deadline deadline,
                       const std::function<Handover(int64_t)>& create);

 private:
  const int64_t region_bytes_;
  std::timed_mutex mutex_;
  std::vector<std::shared_ptr<Region>> regions_;
};

}  // namespace gemmd::client
