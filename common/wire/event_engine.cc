#include "common/wire/event_engine.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "common/wire/listener.h"

namespace gemmd::wire {
namespace {

using engine::EventEngine;

// One attempt to connect. It ends when the socket is ready or its time is up, whichever is first.
class Dialing final : public Poller::Handler {
 public:
  Dialing(int fd, std::shared_ptr<EventEngine> timers, EventEngine::OnConnectCallback done,
          engine::MemoryAllocator memory, std::chrono::nanoseconds spin)
      : fd_(fd),
        timers_(std::move(timers)),
        done_(std::move(done)),
        memory_(std::move(memory)),
        spin_(spin) {}

  static void Start(const std::shared_ptr<Dialing>& dialing, EventEngine::Duration timeout) {
    const absl::MutexLock lock(dialing->mutex_);
    dialing->id_ = Poller::Get().Add(dialing->fd_, dialing);
    dialing->timer_ = dialing->timers_->RunAfter(timeout, [dialing] { dialing->End(ETIMEDOUT); });
    Poller::Get().Arm(dialing->fd_, dialing->id_, EPOLLOUT);
  }

  void OnReady() override { End(0); }

 private:
  void End(int error) {
    {
      const absl::MutexLock lock(mutex_);
      if (std::exchange(ended_, true)) return;
    }
    timers_->Cancel(timer_);
    Poller::Get().Remove(fd_, id_);
    socklen_t size = sizeof(error);
    if (error == 0) getsockopt(fd_, SOL_SOCKET, SO_ERROR, &error, &size);
    if (error == 0) return done_(Socket::Open(fd_, close, std::move(memory_), spin_));
    close(fd_);
    errno = error;
    done_(SocketError("connecting"));
  }

  const int fd_;
  const std::shared_ptr<EventEngine> timers_;
  EventEngine::OnConnectCallback done_;
  engine::MemoryAllocator memory_;
  const std::chrono::nanoseconds spin_;
  absl::Mutex mutex_;
  Poller::Id id_ = 0;
  EventEngine::TaskHandle timer_{};
  bool ended_ = false;
};

class AttendedEngine final : public EventEngine {
 public:
  AttendedEngine(std::shared_ptr<EventEngine> stock, std::chrono::nanoseconds spin)
      : stock_(std::move(stock)), spin_(spin) {}

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback on_accept, Socket::Callback on_shutdown,
      const engine::EndpointConfig&,
      std::unique_ptr<engine::MemoryAllocatorFactory> memory) override {
    return NewListener(std::move(on_accept), std::move(on_shutdown), std::move(memory), spin_);
  }

  ConnectionHandle Connect(OnConnectCallback done, const ResolvedAddress& address,
                           const engine::EndpointConfig&, engine::MemoryAllocator memory,
                           Duration timeout) override {
    const int fd =
        socket(address.address()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (connect(fd, address.address(), address.size()) == 0 || errno == EINPROGRESS)) {
      Dialing::Start(
          std::make_shared<Dialing>(fd, stock_, std::move(done), std::move(memory), spin_),
          timeout);
    } else {
      Run([done = std::move(done), error = SocketError("connecting")]() mutable { done(error); });
      if (fd >= 0) close(fd);
    }
    return ConnectionHandle::kInvalid;
  }
  // An attempt that is no longer wanted runs out its time, and gRPC drops what comes of it.
  bool CancelConnect(ConnectionHandle) override { return false; }

  void Run(Closure* closure) override {
    Run([closure] { closure->Run(); });
  }
  void Run(absl::AnyInvocable<void()> task) override {
    if (Attendant* attendant = Attendant::Current()) return attendant->Post(std::move(task));
    stock_->Run(std::move(task));
  }

  bool IsWorkerThread() override { return false; }
  absl::StatusOr<std::unique_ptr<DNSResolver>> GetDNSResolver(
      const DNSResolver::ResolverOptions& options) override {
    return stock_->GetDNSResolver(options);
  }
  TaskHandle RunAfter(Duration when, Closure* closure) override {
    return stock_->RunAfter(when, closure);
  }
  TaskHandle RunAfter(Duration when, absl::AnyInvocable<void()> task) override {
    return stock_->RunAfter(when, std::move(task));
  }
  bool Cancel(TaskHandle handle) override { return stock_->Cancel(handle); }

 private:
  const std::shared_ptr<EventEngine> stock_;
  const std::chrono::nanoseconds spin_;
};

}  // namespace

std::shared_ptr<EventEngine> NewEventEngine(std::shared_ptr<EventEngine> stock,
                                            std::chrono::nanoseconds spin) {
  return std::make_shared<AttendedEngine>(std::move(stock), spin);
}

}  // namespace gemmd::wire
