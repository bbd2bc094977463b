// The gRPC server: GemmService, health and reflection.
#pragma once

#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "server/rpc/services.h"

namespace gemmd::server {

class RpcServer {
 public:
  // Serves at `listen`, which is HOST:PORT or unix:PATH.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& listen,
                                                          Services& services);
  virtual ~RpcServer() = default;

  // `listen`, with the port that was chosen if it was 0.
  virtual const std::string& address() const = 0;

  // Reports NOT_SERVING, takes no more calls, and lets the accepted ones finish. Those that are
  // still there after `patience` are cancelled.
  virtual void Drain(absl::Duration patience) = 0;
};

}  // namespace gemmd::server
