#include "common/wire/listener.h"

#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <thread>
#include <vector>

namespace gemmd::wire {
namespace {

using engine::EventEngine;

// How long to leave connections waiting when the process is out of descriptors or memory.
constexpr std::chrono::milliseconds kPause(100);
// How long a peer has to close its end too, and how many may be given that time at once.
constexpr std::chrono::seconds kLingerTime(2);
constexpr int kMostLingering = 1024;

// What all sockets of one listener share, its connections too. gRPC is told when the last has let
// go of it, and a server's shutdown waits for that.
struct Acceptor {
  ~Acceptor() {
    engine::GetDefaultEventEngine()->Run(
        [done = std::move(on_shutdown)]() mutable { done(absl::OkStatus()); });
  }

  EventEngine::Listener::AcceptCallback on_accept;
  Socket::Callback on_shutdown;
  std::unique_ptr<engine::MemoryAllocatorFactory> memory;
  std::chrono::nanoseconds spin;
  std::atomic<int> lingering = 0;
};

// A connection that gRPC has done with. A peer that is still reading its last replies sends window
// updates. A closed socket would answer those with a reset, which discards the replies.
class Lingering final : public Poller::Handler {
 public:
  Lingering(int fd, std::shared_ptr<Acceptor> acceptor) : fd_(fd), acceptor_(std::move(acceptor)) {}
  ~Lingering() override {
    engine::GetDefaultEventEngine()->Cancel(timer_);
    close(fd_);
    --acceptor_->lingering;
  }

  static void Start(int fd, const std::shared_ptr<Acceptor>& acceptor) {
    const auto self = std::make_shared<Lingering>(fd, acceptor);
    if (++acceptor->lingering > kMostLingering) return;
    const absl::MutexLock lock(self->mutex_);
    self->id_ = Poller::Get().Add(fd, self);
    self->timer_ =
        engine::GetDefaultEventEngine()->RunAfter(kLingerTime, [weak = std::weak_ptr(self)] {
          if (const auto late = weak.lock()) late->End();
        });
    Poller::Get().Arm(fd, self->id_, EPOLLIN);
  }

  void OnReady() override {
    std::array<char, 16 << 10> ignored;
    const ssize_t bytes = recv(fd_, ignored.data(), ignored.size(), 0);
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR)) return End();
    const absl::MutexLock lock(mutex_);
    Poller::Get().Arm(fd_, id_, EPOLLIN);
  }

 private:
  void End() {
    const absl::MutexLock lock(mutex_);
    Poller::Get().Remove(fd_, id_);
  }

  const int fd_;
  const std::shared_ptr<Acceptor> acceptor_;
  absl::Mutex mutex_;  // A socket that has hung up is ready before Start has its id.
  Poller::Id id_ = 0;
  EventEngine::TaskHandle timer_ = EventEngine::TaskHandle::kInvalid;
};

class Port final : public Poller::Handler {
 public:
  Port(int fd, std::shared_ptr<Acceptor> acceptor) : fd_(fd), acceptor_(std::move(acceptor)) {}
  ~Port() override { close(fd_); }

  static void Start(const std::shared_ptr<Port>& port) {
    port->id_ = Poller::Get().Add(port->fd_, port);
    Poller::Get().Arm(port->fd_, port->id_, EPOLLIN);
  }

  void Stop() const {
    Poller::Get().Remove(fd_, id_);
    shutdown(fd_, SHUT_RDWR);
  }

  void OnReady() override {
    const int fd = accept4(fd_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM))
      std::this_thread::sleep_for(kPause);
    if (fd >= 0) {
      engine::MemoryAllocatorFactory& memory = *acceptor_->memory;
      auto linger = [acceptor = acceptor_](int done) { Lingering::Start(done, acceptor); };
      acceptor_->on_accept(
          Socket::Open(fd, linger, memory.CreateMemoryAllocator("reads"), acceptor_->spin),
          memory.CreateMemoryAllocator("connection"));
    }
    Poller::Get().Arm(fd_, id_, EPOLLIN);
  }

 private:
  const int fd_;
  std::atomic<Poller::Id> id_ = 0;
  const std::shared_ptr<Acceptor> acceptor_;
};

union AnyAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
  sockaddr_un local;
  sockaddr_storage storage;
};

// Returns the descriptor, or -1 with `errno` set. The address gets the port that was chosen.
int Listen(AnyAddress& address, socklen_t size) {
  const int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return -1;
  const int on = 1;
  const int off = 0;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  if (bind(fd, &address.any, size) == 0 && listen(fd, std::numeric_limits<int>::max()) == 0 &&
      getsockname(fd, &address.any, &size) == 0) {
    return fd;
  }
  const int error = errno;
  close(fd);
  errno = error;
  return -1;
}

// Either kind of wildcard stands for both, or for IPv4 on a host that has nothing else.
int ListenEverywhere(AnyAddress& address) {
  const in_port_t port = address.v4.sin_port;
  address.v6 = {.sin6_family = AF_INET6, .sin6_port = port};
  const int fd = Listen(address, sizeof(address.v6));
  if (fd >= 0 || errno == EADDRINUSE) return fd;
  address.v4 = {.sin_family = AF_INET, .sin_port = port};
  return Listen(address, sizeof(address.v4));
}

void RemoveIfSocket(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_socket(path, ignored)) std::filesystem::remove(path, ignored);
}

class Listener final : public EventEngine::Listener {
 public:
  explicit Listener(std::shared_ptr<Acceptor> acceptor) : acceptor_(std::move(acceptor)) {}
  ~Listener() override {
    for (const auto& port : ports_) port->Stop();
    for (const std::string& path : paths_) RemoveIfSocket(path);
  }

  absl::StatusOr<int> Bind(const EventEngine::ResolvedAddress& resolved) override {
    AnyAddress address = {.storage = {}};
    std::memcpy(&address, resolved.address(), resolved.size());
    const int family = address.any.sa_family;
    const std::string path = family == AF_UNIX ? address.local.sun_path : "";
    RemoveIfSocket(path);
    // All addresses of one name get the same port. It lies in the same place in both families.
    if (family != AF_UNIX && address.v4.sin_port == 0) address.v4.sin_port = chosen_port_;
    const bool everywhere =
        family == AF_INET ? address.v4.sin_addr.s_addr == INADDR_ANY
                          : family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr);
    const int fd = everywhere ? ListenEverywhere(address) : Listen(address, resolved.size());
    if (fd < 0) return SocketError("listening");
    ports_.push_back(std::make_shared<Port>(fd, acceptor_));
    if (family != AF_UNIX) return ntohs(chosen_port_ = address.v4.sin_port);
    paths_.push_back(path);
    return 1;  // gRPC takes 0 for a failure.
  }

  absl::Status Start() override {
    for (const auto& port : ports_) Port::Start(port);
    return absl::OkStatus();
  }

 private:
  std::shared_ptr<Acceptor> acceptor_;
  std::vector<std::shared_ptr<Port>> ports_;
  std::vector<std::string> paths_;
  in_port_t chosen_port_ = 0;
};

}  // namespace

std::unique_ptr<EventEngine::Listener> NewListener(
    EventEngine::Listener::AcceptCallback on_accept, Socket::Callback on_shutdown,
    std::unique_ptr<engine::MemoryAllocatorFactory> memory, std::chrono::nanoseconds spin) {
  return std::make_unique<Listener>(std::make_shared<Acceptor>(
      std::move(on_accept), std::move(on_shutdown), std::move(memory), spin));
}

}  // namespace gemmd::wire
