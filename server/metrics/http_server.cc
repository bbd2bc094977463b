#include "server/metrics/http_server.h"

#include <httplib.h>

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "server/base/errors.h"

namespace gemmd::server {

HttpServer::HttpServer() : server_(std::make_unique<httplib::Server>()) {}

HttpServer::~HttpServer() {
  if (!thread_.joinable()) return;
  server_->stop();
  thread_.join();
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(
    const std::string& listen, std::function<std::string()> render_metrics) {
  const size_t colon = listen.rfind(':');
  int port = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(listen.substr(colon + 1), &port) ||
      port < 0 || port > 65535) {
    return absl::InvalidArgumentError(
        absl::StrCat("--metrics_listen is ", Quoted(listen), "; it must be HOST:PORT"));
  }
  const std::string written_host = listen.substr(0, colon);
  const std::string host(absl::StripSuffix(absl::StripPrefix(written_host, "["), "]"));

  std::unique_ptr<HttpServer> self(new HttpServer);
  httplib::Server& server = *self->server_;
  server.new_task_queue = [] { return new httplib::ThreadPool(4); };
  server.set_payload_max_length(1024).set_keep_alive_max_count(1);
  // The library's default would let a second server share the port.
  server.set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  server.Get("/metrics", [render = std::move(render_metrics)](const httplib::Request&,
                                                              httplib::Response& response) {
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

  const bool any_port = port == 0;
  if (any_port) port = server.bind_to_any_port(host);
  if (any_port ? port < 0 : !server.bind_to_port(host, port)) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", Quoted(listen), " (--metrics_listen); is it in use?"));
  }
  self->address_ = absl::StrCat(written_host, ":", port);
  self->thread_ = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return self;
}

}  // namespace gemmd::server
