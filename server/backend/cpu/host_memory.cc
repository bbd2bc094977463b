#include "server/backend/cpu/host_memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "server/base/errors.h"
#include "server/program/arena.h"

namespace gemmd::server {
namespace {

// The allocator clears every page that it hands out, and keeps those that it gets back.
constexpr int64_t kLeastMappedBytes = 4 << 20;

class HostMemory final : public Memory {
 public:
  HostMemory(void* data, int64_t bytes) : Memory(data, bytes, /*on_host=*/false) {}
  ~HostMemory() override {
    if (bytes() >= kLeastMappedBytes) {
      munmap(data(), bytes());
    } else {
      std::free(data());
    }
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Memory>> AllocateOnHost(int64_t bytes) {
  if (bytes >= kLeastMappedBytes) {
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages != MAP_FAILED) return std::make_unique<HostMemory>(pages, bytes);
  } else if (void* block =
                 std::aligned_alloc(Arena::kAlignment, RoundUp(bytes + 1, Arena::kAlignment))) {
    return std::make_unique<HostMemory>(std::memset(block, 0, bytes), bytes);
  }
  return Error(Reason::kOutOfMemory, "the host has no room for ", bytes, " bytes");
}

}  // namespace gemmd::server
