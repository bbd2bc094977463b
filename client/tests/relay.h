// A gRPC server on loopback that passes a stream's calls on to gemmd, and counts how they travel.
#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace gemmd::test {

// It knows GetServerInfo, CreateBuffer, DeleteBuffer, PrepareProgram and ExecuteStream, and must
// outlive its clients.
class Relay {
 public:
  explicit Relay(const std::string& server);
  ~Relay();

  const std::string& address() const { return address_; }

  // While set, it says that it is release 0.1.0, and has no prepared programs.
  std::atomic<bool> old = false;

  std::atomic<int> prepares = 0;
  std::atomic<int> ordinary_calls = 0;
  std::atomic<int> prepared_calls = 0;
  std::atomic<int> prepared_entries = 0;
  std::atomic<int> shared_results = 0;  // Those that answer several calls.

 private:
  class Service;

  std::string address_;
  std::unique_ptr<Service> service_;
};

}  // namespace gemmd::test
