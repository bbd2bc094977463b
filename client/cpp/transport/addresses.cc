#include "client/cpp/transport/addresses.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "client/cpp/refuse.h"
#include "gemmd/error.h"

namespace gemmd::client {
namespace {

// gRPC's own forms of address.
constexpr std::string_view kSocketSchemes[] = {"unix:", "unix-abstract:", "vsock:"};
constexpr std::string_view kNetworkSchemes[] = {"dns:", "xds:", "ipv4:", "ipv6:"};

bool HasScheme(std::string_view address, std::span<const std::string_view> schemes) {
  return std::ranges::any_of(schemes, [&](auto scheme) { return address.starts_with(scheme); });
}

struct HostAndPort {
  std::string_view host;  // Without brackets.
  std::optional<std::string_view> port;
};

HostAndPort Split(std::string_view address) {
  HostAndPort parts = {address};
  const size_t colon = address.rfind(':');
  if (colon != std::string_view::npos && !address.ends_with(']')) {
    parts = {address.substr(0, colon), address.substr(colon + 1)};
  }
  if (absl::ConsumePrefix(&parts.host, "[")) absl::ConsumeSuffix(&parts.host, "]");
  return parts;
}

bool IsDnsName(const std::string& host) {
  in_addr literal = {};
  return !absl::StrContains(host, ':') && inet_pton(AF_INET, host.c_str(), &literal) != 1;
}

bool IsPort(std::string_view text) {
  int port = 0;
  return std::ranges::all_of(text, absl::ascii_isdigit) && absl::SimpleAtoi(text, &port) &&
         port >= 1 && port <= 65535;
}

// gRPC would look a malformed address up as a name, and report only that this failed.
void CheckForm(const std::string& address) {
  const auto [host, port] = Split(address);
  const char* forbidden = address.starts_with('[') ? "/@[] \t" : "/@[] \t:";
  if (!host.empty() && host.find_first_of(forbidden) == std::string_view::npos &&
      (!port || IsPort(*port))) {
    return;
  }
  Refuse("the address '" + address +
         "' must be HOST:PORT, such as localhost:50051 or [::1]:50051, or unix:PATH" +
         (absl::StrContains(address, "://") ? "; it takes no scheme, and TLS is an option" : ""));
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

std::string HostOf(std::string_view address) {
  if (HasScheme(address, kSocketSchemes)) return {};
  if (HasScheme(address, kNetworkSchemes)) {
    address.remove_prefix(address.find(':') + 1);
    address.remove_prefix(address.rfind('/') + 1);
  }
  return std::string(Split(address).host);
}

Addresses::Addresses(const std::string& list) {
  for (const std::string_view part : absl::StrSplit(list, ',')) {
    const std::string address(absl::StripAsciiWhitespace(part));
    if (address.empty()) Refuse("the list of addresses '" + list + "' has an empty entry");
    Entry& entry = entries_.emplace_back(Entry{{{address}}});
    if (HasScheme(address, kSocketSchemes) || HasScheme(address, kNetworkSchemes)) continue;
    CheckForm(address);
    const auto [host, port] = Split(address);
    if (!port || !IsDnsName(std::string(host))) continue;
    entry.host = host;
    entry.port = *port;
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
