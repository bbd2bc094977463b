// Serves /metrics, /healthz and /readyz.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include <absl/status/statusor.h>

#include "server/base/host_port.h"

namespace gemmd::server {

// Slow or silent clients, however many, do not keep the probes from being answered.
class HttpServer {
 public:
  // It starts as healthy but not ready.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(
      const HostPort& listen, std::function<std::string()> render_metrics);
  ~HttpServer();

  // `listen`, with the port that was chosen if it was 0.
  const std::string& address() const { return address_; }
  void SetReady(bool ready) { ready_ = ready; }
  // For good: neither healthy nor ready.
  void SetFailed() { healthy_ = ready_ = false; }

 private:
  class Listener;

  HttpServer();

  std::unique_ptr<Listener> server_;
  std::string address_;
  std::atomic<bool> healthy_ = true;
  std::atomic<bool> ready_ = false;
  std::thread thread_;
};

}  // namespace gemmd::server
