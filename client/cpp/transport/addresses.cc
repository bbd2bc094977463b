#include "client/cpp/transport/addresses.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <memory>
#include <set>
#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include "gemmd/error.h"

namespace gemmd::client {
namespace {

bool IsDnsName(const std::string& host) {
  in_addr literal = {};
  return !host.empty() && host != "unix" && host.find_first_of(":/[]") == std::string::npos &&
         inet_pton(AF_INET, host.c_str(), &literal) != 1;
}

bool IsPort(const std::string& port) {
  return !port.empty() && port.size() <= 5 && std::ranges::all_of(port, absl::ascii_isdigit);
}

// As they are written before a port.
std::set<std::string> AddressesOf(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::set<std::string> found;
  for (const addrinfo* one = first; one != nullptr; one = one->ai_next) {
    char text[NI_MAXHOST] = {};
    if (getnameinfo(one->ai_addr, one->ai_addrlen, text, sizeof(text), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      found.insert(one->ai_family == AF_INET6 ? "[" + std::string(text) + "]" : text);
    }
  }
  return found;
}

}  // namespace

Addresses::Addresses(const std::string& list) {
  for (const std::string_view part : absl::StrSplit(list, ',')) {
    const std::string address(absl::StripAsciiWhitespace(part));
    if (address.empty()) {
      throw Error(ErrorCode::kInvalidArgument,
                  "the list of addresses '" + list + "' has an empty entry",
                  ErrorReason::kInvalidField);
    }
    Entry entry = {{{address}}};
    if (const size_t colon = address.rfind(':'); colon != std::string::npos) {
      const std::string host = address.substr(0, colon);
      entry.port = address.substr(colon + 1);
      if (IsDnsName(host) && IsPort(entry.port)) entry.host = host;
    }
    entries_.push_back(std::move(entry));
  }
}

std::vector<Target> Addresses::Resolve() {
  std::vector<Target> all;
  for (Entry& entry : entries_) {
    if (!entry.host.empty()) {
      const std::set<std::string> found = AddressesOf(entry.host);
      if (!found.empty()) entry.targets.clear();
      for (const std::string& ip : found) {
        entry.targets.push_back({ip + ":" + entry.port, entry.host + ":" + entry.port});
      }
    }
    all.insert(all.end(), entry.targets.begin(), entry.targets.end());
  }
  return all;
}

}  // namespace gemmd::client
