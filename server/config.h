// The server's flags.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "server/base/host_port.h"
#include "server/base/limits.h"
#include "server/base/memory.h"
#include "server/process/logging.h"
#include "server/transport/endpoint.h"

namespace gemmd::server {

struct Config {
  Endpoint endpoint;
  std::vector<Tenant> operators;
  HostPort metrics_listen;
  std::string advertise_address;
  std::string backend;  // "auto", "cuda" or "cpu".
  int device = 0;
  int lanes = 0;
  absl::Duration max_batch_delay;
  absl::Duration drain_timeout;
  absl::Duration hang_timeout;
  std::string preload;
  LogFormat log_format = LogFormat::kText;
  Limits limits;  // As the flags have them; see LimitsFor.
};

// Exits for --help, --version and flags that do not parse.
absl::StatusOr<Config> ReadConfig(int argc, char** argv);

// The limits with their defaults filled in, on a device that has `buffer_bytes` for buffers.
Limits LimitsFor(const Config& config, int64_t buffer_bytes);

// Whether only this host can reach the address.
bool IsLocal(std::string_view listen);

}  // namespace gemmd::server
