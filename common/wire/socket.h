// A connected socket, as gRPC reads and writes it.
#pragma once

#include <chrono>
#include <memory>
#include <string_view>

#include <absl/synchronization/mutex.h>
#include <grpc/event_engine/event_engine.h>
#include <grpc/event_engine/memory_allocator.h>
#include <grpc/event_engine/slice_buffer.h>

#include "common/wire/attendant.h"
#include "common/wire/poller.h"

namespace gemmd::wire {

namespace engine = grpc_event_engine::experimental;

// UNAVAILABLE, with the text of `errno`.
absl::Status SocketError(std::string_view doing);

// Thread-safe.
class Socket final : public Poller::Handler, public std::enable_shared_from_this<Socket> {
 public:
  using Callback = absl::AnyInvocable<void(absl::Status)>;
  using Closer = absl::AnyInvocable<void(int fd)>;

  // Takes over `fd`, which does not block, and in the end gives it to `closer`. When bytes arrive
  // while nobody attends it, one of the poller's threads does so, with this `spin`.
  static std::unique_ptr<engine::EventEngine::Endpoint> Open(int fd, Closer closer,
                                                             engine::MemoryAllocator memory,
                                                             std::chrono::nanoseconds spin);
  Socket(int fd, Closer closer, engine::MemoryAllocator memory, std::chrono::nanoseconds spin)
      : fd_(fd), closer_(std::move(closer)), spin_(spin), memory_(std::move(memory)) {}
  ~Socket() override;

  // For an Attendant. Between a Claim that returns true and Release, the poller leaves reading to
  // it.
  bool Claim();
  void Release();
  // If gRPC is waiting for bytes and there are some, or an error: the call that tells it so.
  Attendant::Task TryRead();
  // Whether TryRead is worth calling, within `time`.
  bool AwaitBytes(std::chrono::milliseconds time);

 private:
  class Endpoint;

  void StartRead(Callback done, engine::SliceBuffer& into, int64_t hint);
  // True if everything has been written, in which case `done` is not called.
  bool StartWrite(Callback done, engine::SliceBuffer& from);
  Attendant::Task TryWrite();
  // Nothing if the socket is full. Needs `write_mutex_`.
  std::optional<absl::Status> Flush();
  void Shut();
  void OnReady() override;
  // Changes one of the flags below, and waits for what they then call for.
  void Set(bool& flag, bool value);
  void Rearm();

  const int fd_;
  Closer closer_;
  const std::chrono::nanoseconds spin_;
  Poller::Id id_ = 0;

  absl::Mutex read_mutex_;
  Callback on_read_;
  engine::SliceBuffer* into_ = nullptr;
  engine::MemoryAllocator memory_;
  grpc_slice room_ = grpc_empty_slice();  // What the last read left of its block.
  size_t next_block_bytes_ = 0;

  absl::Mutex write_mutex_;
  Callback on_written_;
  engine::SliceBuffer* from_ = nullptr;
  size_t sent_bytes_ = 0;  // Of its first slice.

  absl::Mutex mutex_;  // Taken after either of the others.
  bool reading_ = false;
  bool writing_ = false;
  bool claimed_ = false;
  uint32_t armed_ = 0;
};

}  // namespace gemmd::wire
