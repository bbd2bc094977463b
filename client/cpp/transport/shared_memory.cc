#include "client/cpp/transport/shared_memory.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <optional>
#include <system_error>
#include <utility>

#include "client/cpp/replicas/hold.h"
#include "common/files/descriptor.h"
#include "gemmd/error.h"

namespace gemmd::client {
namespace {

using files::Descriptor;

constexpr int64_t kAlignment = 256;
constexpr std::chrono::seconds kHandoverTimeout(10);

[[noreturn]] void Fail(const std::string& doing, int error = errno) {
  throw Error(ErrorCode::kFailedPrecondition, "shared memory needs a server on this host; " +
                                                  doing + ": " +
                                                  std::generic_category().message(error));
}

Descriptor PresentTicket(const Handover& handover) {
  Descriptor link(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length = handover.socket.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  if (!link ||
      connect(link.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) != 0 ||
      send(link.get(), handover.ticket.data(), handover.ticket.size(), MSG_NOSIGNAL) < 0) {
    Fail("connecting to its socket");
  }
  return link;
}

Descriptor ReceiveMemory(const Descriptor& link, Deadline deadline) {
  const Clock::time_point end = deadline.value_or(Clock::now() + kHandoverTimeout);
  pollfd readable = {.fd = link.get(), .events = POLLIN};
  do {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end - Clock::now());
    if (left.count() <= 0) {
      throw Error(ErrorCode::kDeadlineExceeded, "the server did not hand shared memory over");
    }
    poll(&readable, 1, static_cast<int>(std::min<int64_t>(left.count(), 1000)));
  } while (readable.revents == 0);

  char byte = 0;
  iovec payload = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {.msg_iov = &payload,
                    .msg_iovlen = 1,
                    .msg_control = control,
                    .msg_controllen = sizeof(control)};
  if (recvmsg(link.get(), &message, MSG_CMSG_CLOEXEC) < 0) Fail("receiving the memory");
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) Fail("presenting the ticket", EACCES);
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(header), sizeof(descriptor));
  return Descriptor(descriptor);
}

}  // namespace

// One mapped buffer, and which of its ranges are free. Thread-safe.
class Region {
 public:
  Region(const Handover& handover, Deadline deadline)
      : buffer_(handover.buffer), link_(PresentTicket(handover)), free_{{0, buffer_.bytes}} {
    const Descriptor memory = ReceiveMemory(link_, deadline);
    void* base = mmap(nullptr, buffer_.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
    if (base == MAP_FAILED) Fail("mapping the memory");
    base_ = static_cast<std::byte*>(base);
  }
  ~Region() { munmap(base_, buffer_.bytes); }

  // The offset of the first free range that is large enough.
  std::optional<int64_t> Take(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto range = std::ranges::find_if(free_, [&](auto free) { return free.second >= bytes; });
    if (range == free_.end()) return std::nullopt;
    const auto [offset, size] = *range;
    free_.erase(range);
    if (size > bytes) free_[offset + bytes] = size - bytes;
    return offset;
  }

  void Give(int64_t offset, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (retired_) return;
    if (const auto after = free_.extract(offset + bytes)) bytes += after.mapped();
    const auto next = free_.lower_bound(offset);
    if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      std::prev(next)->second += bytes;
    } else {
      free_[offset] = bytes;
    }
  }

  void Retire() {
    const std::lock_guard lock(mutex_);
    retired_ = true;
    free_.clear();
  }

  // Whether nothing more should be taken. The server closes the link when it stops.
  bool spent() {
    pollfd closed = {.fd = link_.get(), .events = POLLIN};
    const std::lock_guard lock(mutex_);
    return retired_ || poll(&closed, 1, 0) > 0;
  }

  std::byte* base() const { return base_; }
  const std::string& id() const { return buffer_.ref.id; }

 private:
  const Buffer buffer_;
  const Descriptor link_;  // Closing it deletes the buffer.
  std::byte* base_ = nullptr;
  std::mutex mutex_;
  std::map<int64_t, int64_t> free_;  // Offset to size; never adjacent.
  bool retired_ = false;
};

namespace {

class Range final : public Hold {
 public:
  Range(std::shared_ptr<Region> region, int64_t offset, int64_t bytes)
      : region_(std::move(region)), offset_(offset), bytes_(bytes) {}
  ~Range() override { region_->Give(offset_, bytes_); }

  bool shared() const override { return true; }
  void Retire() override { region_->Retire(); }

 private:
  const std::shared_ptr<Region> region_;
  const int64_t offset_;
  const int64_t bytes_;
};

}  // namespace

SharedBlock SharedMemoryPool::Allocate(int64_t bytes, Deadline deadline,
                                       const std::function<Handover(int64_t)>& create) {
  if (bytes < 0 || bytes > int64_t{1} << 56) {
    throw Error(ErrorCode::kInvalidArgument,
                "bytes is " + std::to_string(bytes) + ", which no shared block can have",
                ErrorReason::kInvalidField);
  }
  const int64_t rounded = RoundUp(std::max<int64_t>(bytes, 1), kAlignment);
  const auto block = [&](const std::shared_ptr<Region>& region, int64_t offset) {
    return SharedBlock{
        {region->base() + offset, static_cast<size_t>(bytes)},
        {region->id(), {}, offset, std::make_shared<Range>(region, offset, rounded)}};
  };

  std::unique_lock lock(mutex_, std::defer_lock);  // Its holder may be waiting for the server.
  if (!deadline) {
    lock.lock();
  } else if (!lock.try_lock_until(OnWallClock(*deadline))) {
    throw TimedOut();
  }
  std::erase_if(regions_, [](const auto& region) { return region->spent(); });
  for (const std::shared_ptr<Region>& region : regions_) {
    if (const std::optional<int64_t> offset = region->Take(rounded)) return block(region, *offset);
  }
  // Regions without blocks have proved too small, and count against the server's limit.
  std::erase_if(regions_, [](const auto& region) { return region.use_count() == 1; });
  regions_.push_back(std::make_shared<Region>(create(std::max(rounded, region_bytes_)), deadline));
  return block(regions_.back(), regions_.back()->Take(rounded).value());
}

}  // namespace gemmd::client
