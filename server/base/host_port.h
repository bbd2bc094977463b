// A TCP address as a flag gives it.
#pragma once

#include <string>

#include <absl/strings/str_cat.h>

namespace gemmd::server {

struct HostPort {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;

  std::string ToString() const { return absl::StrCat(host, ":", port); }
};

}  // namespace gemmd::server
