// The server's flags.
#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "server/rpc/limits.h"

namespace gemmd::server {

struct Config {
  std::string listen;
  std::string metrics_listen;
  std::string advertise_address;
  std::string backend;  // "auto", "cuda" or "cpu".
  int device = 0;
  int lanes = 0;
  absl::Duration max_batch_delay;
  absl::Duration drain_timeout;
  Limits limits;  // A `max_resident_bytes` of 0 is still to be derived from the device.
};

// Exits for --help, --version and flags that do not parse.
absl::StatusOr<Config> ReadConfig(int argc, char** argv);

}  // namespace gemmd::server
