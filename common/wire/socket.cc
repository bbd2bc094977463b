#include "common/wire/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include <absl/strings/str_cat.h>

namespace gemmd::wire {
namespace {

using Address = engine::EventEngine::ResolvedAddress;

// Blocks grow while reads fill them. Whatever holds a part of a block keeps all of it alive.
constexpr size_t kLeastBlockBytes = 64 << 10;
constexpr size_t kMostBlockBytes = 4 << 20;
constexpr size_t kLeastRoomBytes = 8 << 10;
constexpr size_t kSlicesPerWrite = 256;

Address AddressOf(int fd, decltype(getsockname) get) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  return get(fd, generic, &size) == 0 ? Address(generic, size) : Address();
}

Attendant::Task Completion(Socket::Callback& done, absl::Status status) {
  return
      [done = std::exchange(done, nullptr), status = std::move(status)]() mutable { done(status); };
}

// gRPC may hold locks that the task needs.
void RunLater(Attendant::Task task) { engine::GetDefaultEventEngine()->Run(std::move(task)); }

}  // namespace

absl::Status SocketError(std::string_view doing) {
  return absl::UnavailableError(absl::StrCat(doing, ": ", std::system_category().message(errno)));
}

class Socket::Endpoint final : public engine::EventEngine::Endpoint {
 public:
  explicit Endpoint(std::shared_ptr<Socket> socket) : socket_(std::move(socket)) {}
  ~Endpoint() override { socket_->Shut(); }

  bool Read(Callback done, engine::SliceBuffer* into, ReadArgs args) override {
    socket_->StartRead(std::move(done), *into, args.read_hint_bytes());
    return false;
  }
  bool Write(Callback done, engine::SliceBuffer* from, WriteArgs) override {
    // A thread that sends a request is the one that wants the answer.
    if (Attendant* attendant = Attendant::Current()) attendant->Attend(socket_);
    return socket_->StartWrite(std::move(done), *from);
  }
  const Address& GetPeerAddress() const override { return peer_; }
  const Address& GetLocalAddress() const override { return local_; }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

 private:
  const std::shared_ptr<Socket> socket_;
  const Address peer_ = AddressOf(socket_->fd_, getpeername);
  const Address local_ = AddressOf(socket_->fd_, getsockname);
};

std::unique_ptr<engine::EventEngine::Endpoint> Socket::Open(int fd, Closer closer,
                                                            engine::MemoryAllocator memory,
                                                            std::chrono::nanoseconds spin) {
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));  // A Unix socket refuses it.
  auto socket = std::make_shared<Socket>(fd, std::move(closer), std::move(memory), spin);
  const absl::MutexLock lock(socket->mutex_);
  socket->id_ = Poller::Get().Add(fd, socket);
  return std::make_unique<Endpoint>(socket);
}

Socket::~Socket() {
  grpc_slice_unref(room_);
  closer_(fd_);
}

void Socket::Shut() {
  Poller::Get().Remove(fd_, id_);
  shutdown(fd_, SHUT_WR);
  for (auto [mutex, done] :
       {std::pair(&read_mutex_, &on_read_), std::pair(&write_mutex_, &on_written_)}) {
    const absl::MutexLock lock(*mutex);
    if (*done) RunLater(Completion(*done, absl::UnavailableError("the connection was closed")));
  }
}

void Socket::Set(bool& flag, bool value) {
  const absl::MutexLock lock(mutex_);
  flag = value;
  Rearm();
}

void Socket::Rearm() {
  const uint32_t wanted = (reading_ && !claimed_ ? EPOLLIN : 0U) | (writing_ ? EPOLLOUT : 0U);
  if (std::exchange(armed_, wanted) != wanted) Poller::Get().Arm(fd_, id_, wanted);
}

bool Socket::Claim() {
  const absl::MutexLock lock(mutex_);
  if (std::exchange(claimed_, true)) return false;
  Rearm();
  return true;
}

void Socket::Release() {
  const absl::MutexLock lock(read_mutex_);
  // An idle connection holds little memory.
  if (GRPC_SLICE_LENGTH(room_) > kLeastBlockBytes && !AwaitBytes({}))
    grpc_slice_unref(std::exchange(room_, grpc_empty_slice()));
  Set(claimed_, false);
}

void Socket::OnReady() {
  Attendant attendant(spin_);
  {
    const absl::MutexLock lock(mutex_);
    armed_ = 0;
  }
  attendant.Attend(shared_from_this());
  if (Attendant::Task written = TryWrite()) attendant.Post(std::move(written));
  attendant.Serve();
}

void Socket::StartRead(Callback done, engine::SliceBuffer& into, int64_t hint) {
  into.Clear();
  const absl::MutexLock lock(read_mutex_);
  on_read_ = std::move(done);
  into_ = &into;
  next_block_bytes_ = std::max(next_block_bytes_, static_cast<size_t>(hint));
  Set(reading_, true);
}

Attendant::Task Socket::TryRead() {
  const absl::MutexLock lock(read_mutex_);
  if (!on_read_) return nullptr;
  if (GRPC_SLICE_LENGTH(room_) < kLeastRoomBytes) {
    next_block_bytes_ = std::clamp(next_block_bytes_, kLeastBlockBytes, kMostBlockBytes);
    grpc_slice_unref(std::exchange(room_, memory_.MakeSlice(next_block_bytes_)));
  }
  const size_t room = GRPC_SLICE_LENGTH(room_);
  const ssize_t bytes = recv(fd_, GRPC_SLICE_START_PTR(room_), room, 0);
  if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) return nullptr;

  absl::Status status;
  if (bytes > 0) {
    into_->AppendIndexed(engine::Slice(grpc_slice_split_head(&room_, bytes)));
    next_block_bytes_ = std::max<size_t>(3 * bytes, next_block_bytes_ / 4 * 3);
  } else {
    status = bytes == 0 ? absl::UnavailableError("Socket closed") : SocketError("reading");
  }
  Set(reading_, false);
  return Completion(on_read_, std::move(status));
}

bool Socket::AwaitBytes(std::chrono::milliseconds time) {
  pollfd wanted = {fd_, POLLIN};
  if (poll(&wanted, 1, static_cast<int>(time.count())) <= 0) return false;
  const absl::MutexLock lock(mutex_);
  return reading_;
}

bool Socket::StartWrite(Callback done, engine::SliceBuffer& from) {
  const absl::MutexLock lock(write_mutex_);
  from_ = &from;
  sent_bytes_ = 0;
  const std::optional<absl::Status> status = Flush();
  if (status && status->ok()) return true;
  if (status) {
    RunLater(Completion(done, *status));
  } else {
    on_written_ = std::move(done);
    Set(writing_, true);
  }
  return false;
}

Attendant::Task Socket::TryWrite() {
  const absl::MutexLock lock(write_mutex_);
  const std::optional<absl::Status> status = on_written_ ? Flush() : std::nullopt;
  Set(writing_, on_written_ && !status);
  return status ? Completion(on_written_, *status) : nullptr;
}

std::optional<absl::Status> Socket::Flush() {
  while (from_->Count() > 0) {
    std::array<iovec, kSlicesPerWrite> pieces;
    const size_t count = std::min(from_->Count(), pieces.size());
    for (size_t i = 0; i < count; ++i) {
      const engine::Slice& slice = (*from_)[i];
      const size_t skip = i == 0 ? sent_bytes_ : 0;
      pieces[i] = {const_cast<uint8_t*>(slice.begin()) + skip, slice.size() - skip};
    }
    const msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = count};
    const ssize_t bytes = sendmsg(fd_, &message, MSG_NOSIGNAL);
    if (bytes < 0 && errno == EINTR) continue;
    if (bytes < 0) return errno == EAGAIN ? std::nullopt : std::optional(SocketError("writing"));
    sent_bytes_ += bytes;
    while (from_->Count() > 0 && sent_bytes_ >= (*from_)[0].size())
      sent_bytes_ -= from_->TakeFirst().size();
  }
  return absl::OkStatus();
}

}  // namespace gemmd::wire
