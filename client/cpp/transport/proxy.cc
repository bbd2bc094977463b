#include "client/cpp/transport/proxy.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

namespace gemmd::client {
namespace {

constexpr std::string_view kThisHost = "127.0.0.0/8,0.0.0.0/32,::/127,::ffff:127.0.0.0/104";

// The name and value of the first of `variables` that is set.
std::pair<std::string, std::string> FirstSet(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (const char* value = std::getenv(variable)) return {variable, value};
  }
  return {};
}

// Empty unless `text` is an IP address.
std::vector<bool> BitsOf(const std::string& text) {
  const bool v6 = absl::StrContains(text, ':');
  unsigned char bytes[16] = {};
  if (inet_pton(v6 ? AF_INET6 : AF_INET, text.c_str(), bytes) != 1) return {};
  std::vector<bool> bits(v6 ? 128 : 32);
  for (size_t i = 0; i < bits.size(); ++i) bits[i] = (bytes[i / 8] << i % 8 & 0x80) != 0;
  return bits;
}

// `entry` is the end of a name, or a range such as "10.0.0.0/8".
bool Covers(std::string_view entry, const std::string& host) {
  const std::pair<std::string, std::string> range = absl::StrSplit(entry, '/');
  size_t length = 0;
  if (!absl::SimpleAtoi(range.second, &length)) return absl::EndsWithIgnoreCase(host, entry);
  const std::vector<bool> network = BitsOf(range.first);
  const std::vector<bool> address = BitsOf(host);
  return !address.empty() && address.size() == network.size() && length <= address.size() &&
         std::equal(address.begin(), address.begin() + length, network.begin());
}

bool IsListed(const std::string& host, std::string_view list) {
  const std::vector<std::string_view> entries = absl::StrSplit(list, ',', absl::SkipWhitespace());
  return std::ranges::any_of(
      entries, [&](auto entry) { return Covers(absl::StripAsciiWhitespace(entry), host); });
}

}  // namespace

std::string ProxyVariableFor(const Target& target) {
  // `no_proxy` lists names, and would not match what they resolve to.
  if (!target.authority.empty()) return {};
  const auto [variable, proxy] = FirstSet({"grpc_proxy", "https_proxy", "http_proxy"});
  const std::string host = HostOf(target.address);
  const bool direct = !proxy.starts_with("http://") || host.empty() ||
                      absl::EqualsIgnoreCase(host, "localhost") || IsListed(host, kThisHost) ||
                      IsListed(host, FirstSet({"no_grpc_proxy", "no_proxy"}).second);
  return direct ? "" : variable;
}

}  // namespace gemmd::client
