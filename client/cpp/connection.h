// One connection to a server. This and stream.cc are all that sees gRPC's stubs.
#pragma once

#include <memory>
#include <string>

#include "client/cpp/deadline.h"
#include "client/cpp/retry.h"
#include "gemmd/error.h"

namespace grpc {
class Channel;
class Status;
}  // namespace grpc

namespace gemmd::client {

// Thread-safe. It opens on first use and reopens by itself.
class Connection {
 public:
  explicit Connection(std::string address);
  ~Connection();

  // Makes the unary call that takes a `Request`, once. Throws Error.
  template <typename Response, typename Request>
  Response Attempt(const Request& request, Deadline deadline);

  // The same with retries, for a request that is safe to repeat.
  template <typename Response, typename Request>
  Response Call(const Request& request, Deadline deadline) {
    return Retry(deadline, [&] { return Attempt<Response>(request, deadline); });
  }

  // Names the address when the server could not be reached.
  Error ErrorOf(const grpc::Status& status) const;

  const std::string& address() const { return address_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

 private:
  struct Stub;

  const std::string address_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<Stub> stub_;
};

}  // namespace gemmd::client
