// The server's TLS identity, and the authorities that it trusts for clients.
#pragma once

#include <memory>
#include <optional>

#include <absl/status/statusor.h>
#include <grpcpp/security/server_credentials.h>

#include "server/auth/watched_files.h"
#include "server/transport/endpoint.h"

namespace gemmd::server {

class Tls {
 public:
  // Reads the endpoint's certificates. If it has none, the credentials are for plain text.
  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Load(const Endpoint& endpoint);

  // Null without TLS. What they change applies to new connections.
  WatchedFiles* files() { return files_ ? &*files_ : nullptr; }

 private:
  std::optional<WatchedFiles> files_;
};

}  // namespace gemmd::server
