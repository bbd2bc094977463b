// Turns the text of flags into values, or into a message that shows the form they must have.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include <absl/flags/flag.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include "server/base/host_port.h"

namespace gemmd::server {

// Remembers the first flag that is malformed or out of its range. Values mean nothing after that.
class FlagReader {
 public:
  using Flag = absl::Flag<std::string>;

  int64_t Count(const Flag& flag, int64_t least = 1, int64_t most = int64_t{1} << 24);
  // A number of bytes, or a size such as 1.5GiB, 500MB or, as Kubernetes writes it, 2Gi.
  int64_t Bytes(const Flag& flag, int64_t least = 1, int64_t most = int64_t{1} << 48);
  absl::Duration Time(const Flag& flag, absl::Duration least, absl::Duration most);
  std::string OneOf(const Flag& flag, std::initializer_list<std::string_view> choices);
  HostPort TcpAddress(const Flag& flag);
  // A TCP address or a Unix socket.
  std::string GrpcAddress(const Flag& flag);

  const absl::Status& status() const { return status_; }

 private:
  template <typename T>
  T Within(const Flag& flag, T value, T least, T most);
  void Refuse(const Flag& flag, std::string_view form);

  absl::Status status_;
};

// Finds a switch with a value that is no boolean, as in --shared_memory=on. Call it before Abseil
// parses the arguments, since that would exit without saying what works.
absl::Status CheckSwitches(std::span<char* const> arguments);

}  // namespace gemmd::server
