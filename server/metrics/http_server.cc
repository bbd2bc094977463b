#include "server/metrics/http_server.h"

// With the library's 5, a burst of connections would make a probe's SYN wait a second.
#define CPPHTTPLIB_LISTEN_BACKLOG SOMAXCONN
#include <httplib.h>

#include <deque>
#include <semaphore>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/strip.h>
#include <absl/synchronization/mutex.h>

#include "server/base/errors.h"

namespace gemmd::server {
namespace {

constexpr size_t kMostConnections = 24;
// A scrape takes the locks of the parts that it reports on, so hanging up on it frees no thread.
constexpr int kMostScrapes = 16;

}  // namespace

// The library gives each connection a thread until its client has finished. To keep one free, this
// hangs up on the oldest connection when there are too many.
class HttpServer::Listener final : public httplib::Server {
 public:
  Listener() {
    new_task_queue = [] { return new httplib::ThreadPool(kMostConnections + kMostScrapes + 1); };
  }

  // Stops accepting, and waits for no client.
  void Close() {
    stop();
    const absl::MutexLock lock(mutex_);
    room_ = 0;
    HangUpOnExcess();
  }

  std::counting_semaphore<kMostScrapes> scrapes{kMostScrapes};

 private:
  bool process_and_close_socket(socket_t socket) override {
    {
      const absl::MutexLock lock(mutex_);
      open_.push_back(socket);
      HangUpOnExcess();
    }
    const absl::Cleanup finish = [&] {
      const absl::MutexLock lock(mutex_);
      std::erase(open_, socket);
      close(socket);
    };
    httplib::detail::SocketStream stream(socket, read_timeout_sec_, read_timeout_usec_,
                                         write_timeout_sec_, write_timeout_usec_);
    bool closed = false;
    return process_request(stream, "", 0, "", 0, /*close_connection=*/true, closed, nullptr);
  }

  void HangUpOnExcess() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (; open_.size() > room_; open_.pop_front()) shutdown(open_.front(), SHUT_RDWR);
  }

  absl::Mutex mutex_;
  std::deque<socket_t> open_ ABSL_GUARDED_BY(mutex_);  // The oldest first.
  size_t room_ ABSL_GUARDED_BY(mutex_) = kMostConnections;
};

HttpServer::HttpServer() : server_(std::make_unique<Listener>()) {}

HttpServer::~HttpServer() {
  if (!thread_.joinable()) return;
  server_->Close();
  thread_.join();
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(
    const HostPort& listen, std::function<std::string()> render_metrics) {
  std::unique_ptr<HttpServer> self(new HttpServer);
  Listener& server = *self->server_;
  server.set_payload_max_length(1024);
  // The library's default would let a second server share the port.
  server.set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  server.Get("/metrics", [&server, render = std::move(render_metrics)](
                             const httplib::Request&, httplib::Response& response) {
    if (!server.scrapes.try_acquire()) {
      response.status = httplib::ServiceUnavailable_503;
      return response.set_content("too many scrapes at once\n", "text/plain");
    }
    const absl::Cleanup release = [&] { server.scrapes.release(); };
    response.set_content(render(), "text/plain; version=0.0.4; charset=utf-8");
  });
  auto probe = [](const std::atomic<bool>& flag, const char* yes, const char* no) {
    return [&flag, yes, no](const httplib::Request&, httplib::Response& response) {
      const bool good = flag;
      response.status = good ? httplib::OK_200 : httplib::ServiceUnavailable_503;
      response.set_content(good ? yes : no, "text/plain");
    };
  };
  server.Get("/healthz", probe(self->healthy_, "ok\n", "the device has failed\n"));
  server.Get("/readyz", probe(self->ready_, "ready\n", "not ready\n"));

  const std::string host(absl::StripSuffix(absl::StripPrefix(listen.host, "["), "]"));
  int port = listen.port;
  const bool any_port = port == 0;
  if (any_port) port = server.bind_to_any_port(host);
  if (any_port ? port < 0 : !server.bind_to_port(host, port)) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", Quoted(listen.ToString()),
                                               " (--metrics_listen); is it in use?"));
  }
  self->address_ = HostPort{listen.host, port}.ToString();
  self->thread_ = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return self;
}

}  // namespace gemmd::server
