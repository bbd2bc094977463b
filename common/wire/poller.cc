#include "common/wire/poller.h"

#include <sys/epoll.h>

#include <system_error>
#include <thread>

#include <absl/log/check.h>

namespace gemmd::wire {
namespace {

constexpr int kMostThreads = 256;
// After this, a thread ends unless it is one of the last two.
constexpr int kIdleMilliseconds = 10'000;

}  // namespace

Poller& Poller::Get() {
  static Poller& poller = *new Poller;
  return poller;
}

Poller::Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  PCHECK(epoll_ >= 0) << "creating an epoll instance";
  AddThread();
}

Poller::Id Poller::Add(int fd, std::shared_ptr<Handler> handler) {
  const absl::MutexLock lock(mutex_);
  handlers_[++last_id_] = std::move(handler);
  epoll_event event = {EPOLLONESHOT, {.u64 = last_id_}};
  epoll_ctl(epoll_, EPOLL_CTL_ADD, fd, &event);
  return last_id_;
}

void Poller::Remove(int fd, Id id) {
  epoll_ctl(epoll_, EPOLL_CTL_DEL, fd, nullptr);
  std::shared_ptr<Handler> last;
  const absl::MutexLock lock(mutex_);
  if (auto entry = handlers_.extract(id)) last = std::move(entry.mapped());
}

void Poller::Arm(int fd, Id id, uint32_t events) const {
  epoll_event event = {events | EPOLLONESHOT, {.u64 = id}};
  epoll_ctl(epoll_, EPOLL_CTL_MOD, fd, &event);
}

void Poller::AddThread() {
  ++threads_;
  ++waiting_;
  try {
    std::thread(&Poller::Wait, this).detach();
  } catch (const std::system_error&) {
    // The threads that there are will come back.
    --threads_;
    --waiting_;
  }
}

void Poller::Wait() {
  while (true) {
    epoll_event event;
    const int ready = epoll_wait(epoll_, &event, 1, threads_ > 2 ? kIdleMilliseconds : -1);
    if (ready < 0) continue;
    const int others = --waiting_;
    if (ready == 0 && others > 1) break;
    if (ready > 0) {
      if (others == 0 && threads_ < kMostThreads) AddThread();
      mutex_.lock_shared();
      const auto found = handlers_.find(Id{event.data.u64});
      const std::shared_ptr<Handler> handler = found != handlers_.end() ? found->second : nullptr;
      mutex_.unlock_shared();
      if (handler) handler->OnReady();
    }
    ++waiting_;
  }
  --threads_;
}

}  // namespace gemmd::wire
