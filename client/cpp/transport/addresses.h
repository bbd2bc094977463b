// From the address that a user gives to the addresses of its replicas.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gemmd::client {

// What to dial.
struct Target {
  std::string address;      // As gRPC takes it.
  std::string authority{};  // The "host:port" that the user gave, if `address` was derived from it.
};

// The name or IP address that `address` leads to; empty for a socket without a network.
std::string HostOf(std::string_view address);

// A list of addresses, of which a DNS name stands for all that it resolves to.
class Addresses {
 public:
  // Throws Error if an entry between the commas is no address.
  explicit Addresses(const std::string& list);

  bool is_one_address() const { return entries_.size() == 1 && entries_.front().host.empty(); }

  // Blocks. A name that does not resolve keeps its last addresses; without any, gRPC gets it.
  std::vector<Target> Resolve();

 private:
  struct Entry {
    std::vector<Target> targets;
    std::string host{};  // If it is a DNS name.
    std::string port{};
  };

  std::vector<Entry> entries_;
};

}  // namespace gemmd::client
