// The gRPC server: GemmService, health and reflection.
#pragma once

#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "server/calls/services.h"
#include "server/transport/endpoint.h"

namespace gemmd::server {

class RpcServer {
 public:
  // Reads the certificates and tokens, and follows their files from then on.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Create(const Endpoint& endpoint,
                                                           Services& services);
  virtual ~RpcServer() = default;

  // Starts to serve. Returns the address, with the port that was chosen if it was 0.
  virtual absl::StatusOr<std::string> Listen() = 0;

  // Whether the latest changes to those files were refused. Thread-safe.
  virtual bool tls_failing() = 0;
  virtual bool tokens_failing() = 0;

  // Reports NOT_SERVING, takes no more calls, and lets the accepted ones finish. Those that are
  // still there after `patience` are cancelled.
  virtual void Drain(absl::Duration patience) = 0;

  // Reports NOT_SERVING and closes the streams with `why`, but goes on answering.
  virtual void Fail(const absl::Status& why) = 0;
};

}  // namespace gemmd::server
