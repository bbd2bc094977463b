// Waits for descriptors, on as many threads as are busy with them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

namespace gemmd::wire {

// One thread always waits, so a handler may take long without holding up other descriptors. There
// is one for the whole process, which is never destroyed. Thread-safe.
class Poller {
 public:
  class Handler {
   public:
    virtual ~Handler() = default;
    // Once for each Arm at the most, and now and then without cause.
    virtual void OnReady() = 0;
  };
  using Id = uint64_t;

  static Poller& Get();

  // The poller keeps `handler` until Remove, which must come before `fd` is closed.
  Id Add(int fd, std::shared_ptr<Handler> handler);
  void Remove(int fd, Id id);
  // `events` are EPOLLIN, EPOLLOUT, both or none. They replace the ones before.
  void Arm(int fd, Id id, uint32_t events) const;

 private:
  Poller();
  void AddThread();
  void Wait();

  const int epoll_;
  std::atomic<int> threads_ = 0;
  std::atomic<int> waiting_ = 0;
  absl::Mutex mutex_;
  Id last_id_ = 0;
  absl::flat_hash_map<Id, std::shared_ptr<Handler>> handlers_;
};

}  // namespace gemmd::wire
