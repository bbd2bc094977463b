// Where the gRPC server listens, and whom it lets in. Each member is the flag of the same name.
#pragma once

#include <string>

#include <absl/time/time.h>

namespace gemmd::server {

// The one tenant of a server without authentication.
inline constexpr char kDefaultTenant[] = "default";

struct Endpoint {
  std::string listen;
  absl::Duration keepalive_interval;
  absl::Duration spin;
  // Paths, each empty if it is not used.
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string tokens_file;

  bool authenticates() const { return !tokens_file.empty() || !tls_client_ca.empty(); }
};

}  // namespace gemmd::server
