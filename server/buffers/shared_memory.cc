#include "server/buffers/shared_memory.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <list>

#include <absl/time/clock.h>

#include "server/base/errors.h"
#include "server/base/fair_share.h"

namespace gemmd::server {
namespace {

// Each region costs two descriptors, and gRPC must not run out of them.
constexpr int64_t kMaxRegions = 256;
constexpr size_t kMaxConnections = 2 * kMaxRegions;
constexpr absl::Duration kTicketPatience = absl::Seconds(5);

absl::Status NoRoom(std::string_view doing) {
  return Error(Reason::kOutOfMemory, absl::ErrnoToStatus(errno, doing).message());
}

bool SendDescriptor(int socket, int descriptor) {
  char byte = 0;
  iovec payload = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr message = {.msg_iov = &payload,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  return sendmsg(socket, &message, MSG_NOSIGNAL) == 1;
}

}  // namespace

class SharedMemory::File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

class SharedMemory::Mapping final : public Memory {
 public:
  static absl::StatusOr<std::unique_ptr<Memory>> Create(int64_t bytes, Backend& backend,
                                                        std::weak_ptr<File>& made) {
    auto file = std::make_shared<File>(memfd_create("gemmd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (file->get() < 0) return NoRoom("memfd_create");
    // Pages that are only promised could fail later, as a SIGBUS.
    if (fallocate(file->get(), 0, 0, bytes) != 0) return NoRoom("fallocate");
    if (fcntl(file->get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      return NoRoom("sealing");
    }
    void* pages =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file->get(), 0);
    if (pages == MAP_FAILED) return NoRoom("mmap");
    made = file;
    auto mapping = std::make_unique<Mapping>(pages, bytes, std::move(file));
    ABSL_ASSIGN_OR_RETURN(mapping->pinned_, backend.Pin(pages, bytes));
    return mapping;
  }

  Mapping(void* pages, int64_t bytes, std::shared_ptr<File> file)
      : Memory(pages, bytes, /*on_host=*/true), file_(std::move(file)) {}
  ~Mapping() override {
    pinned_.reset();
    munmap(data(), bytes());
  }

 private:
  std::shared_ptr<File> file_;
  std::unique_ptr<Memory> pinned_;
};

struct SharedMemory::Connection {
  explicit Connection(int descriptor) : socket(descriptor) {}

  File socket;
  absl::Time deadline = absl::Now() + kTicketPatience;
  std::shared_ptr<const BufferSpec> spec;  // Once it has shown a ticket.
  std::weak_ptr<File> file;                // Until the region is gone.
};

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Start(Backend& backend,
                                                                  BufferStore& store,
                                                                  bool many_tenants) {
  std::unique_ptr<SharedMemory> self(new SharedMemory(backend, store, many_tenants));
  self->socket_name_ = "gemmd-" + RandomHex(8);
  self->listener_ =
      std::make_unique<File>(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  self->stop_event_ = std::make_unique<File>(eventfd(0, EFD_CLOEXEC));
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length = self->socket_name_.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  if (self->stop_event_->get() < 0 ||
      bind(self->listener_->get(), reinterpret_cast<sockaddr*>(&address),
           offsetof(sockaddr_un, sun_path) + 1 + length) != 0 ||
      listen(self->listener_->get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, "opening the shared-memory socket");
  }
  self->thread_ = std::thread(&SharedMemory::Serve, self.get());
  return self;
}

SharedMemory::SharedMemory(Backend& backend, BufferStore& store, bool many_tenants)
    : backend_(backend), store_(store), many_tenants_(many_tenants) {}

SharedMemory::~SharedMemory() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_event_->get(), 1);
  thread_.join();
}

absl::StatusOr<SharedMemory::Region> SharedMemory::Create(BufferSpec spec) {
  std::weak_ptr<File> file;
  Region region = {.ticket = RandomHex(16)};
  ABSL_ASSIGN_OR_RETURN(region.buffer,
                        store_.Reserve(std::move(spec), /*shared=*/true, [&](int64_t bytes) {
                          return Mapping::Create(bytes, backend_, file);
                        }));
  const absl::MutexLock lock(mutex_);
  absl::erase_if(offers_, [](const auto& offer) { return offer.second.file.expired(); });
  const int64_t all = std::ssize(offers_);
  const int64_t own = std::ranges::count_if(offers_, [&](const auto& offer) {
    return offer.second.spec->tenant == region.buffer.spec->tenant;
  });
  if (all >= kMaxRegions || (many_tenants_ && !WithinFairShare(1, own, all, kMaxRegions))) {
    return Error(Reason::kOutOfMemory, "cannot be allocated: the tenant has ", own,
                 " shared-memory buffers, its share of ", kMaxRegions);
  }
  store_.Add(region.buffer);
  offers_[region.ticket] = {file, region.buffer.spec};
  return region;
}

bool SharedMemory::Answer(Connection& connection) {
  std::array<char, 64> ticket = {};
  const ssize_t length = recv(connection.socket.get(), ticket.data(), ticket.size(), 0);
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return true;
  if (length <= 0 || connection.spec) return false;

  const absl::MutexLock lock(mutex_);
  const auto offer = offers_.find(std::string_view(ticket.data(), length));
  if (offer == offers_.end() || std::exchange(offer->second.taken, true)) return false;
  const std::shared_ptr<File> file = offer->second.file.lock();
  if (!file) return false;
  connection.spec = offer->second.spec;
  connection.file = file;
  connection.deadline = absl::InfiniteFuture();
  return SendDescriptor(connection.socket.get(), file->get());
}

void SharedMemory::Serve() {
  std::list<Connection> connections;
  while (true) {
    std::vector<pollfd> watched = {{stop_event_->get(), POLLIN}, {listener_->get(), POLLIN}};
    bool any_deadline = false;
    for (const Connection& connection : connections) {
      watched.push_back({connection.socket.get(), POLLIN});
      any_deadline |= !connection.spec;
    }
    if (poll(watched.data(), watched.size(), any_deadline ? 1000 : -1) < 0) continue;
    if (watched[0].revents != 0) return;

    auto event = watched.begin() + 2;
    for (auto it = connections.begin(); it != connections.end(); ++event) {
      if (event->revents != 0 ? Answer(*it) : absl::Now() < it->deadline) {
        ++it;
        continue;
      }
      // The client may have deleted the buffer itself.
      if (it->spec) store_.Delete(it->spec->tenant, {it->spec->id}).IgnoreError();
      it = connections.erase(it);
    }
    if (watched[1].revents != 0) {
      const int accepted =
          accept4(listener_->get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (accepted >= 0) connections.emplace_back(accepted);
      // At most half of them have a region. The oldest of the others makes way.
      if (connections.size() > kMaxConnections) {
        connections.erase(std::ranges::find_if(
            connections, [](const Connection& connection) { return connection.file.expired(); }));
      }
    }
  }
}

}  // namespace gemmd::server
