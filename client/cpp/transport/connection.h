// One connection to a server. This and stream.cc are all that sees gRPC's stubs.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "client/cpp/transport/addresses.h"
#include "client/cpp/transport/credentials.h"
#include "client/cpp/transport/deadline.h"
#include "client/cpp/transport/retry.h"
#include "gemmd/error.h"

namespace grpc {
class Channel;
class Status;
}  // namespace grpc

namespace gemmd::client {

// Whether a server that fails a call with this may have been running it.
inline bool IsLoss(ErrorCode code, ErrorReason reason) {
  return code == ErrorCode::kUnavailable && reason != ErrorReason::kShuttingDown &&
         reason != ErrorReason::kStreamExpired;
}

// Thread-safe. It opens on first use and reopens by itself.
class Connection {
 public:
  Connection(Target target, std::shared_ptr<Credentials> credentials, bool for_chunks = false);
  ~Connection();

  // Makes the unary call that takes a `Request`, once; again only if the server refuses a token
  // that its file no longer holds. Throws Failure.
  template <typename Response, typename Request>
  Response Attempt(const Request& request, Deadline deadline);

  // The same with retries, for a request that is safe to repeat.
  template <typename Response, typename Request>
  Response Call(const Request& request, Deadline deadline) {
    return Retry(deadline, [&] { return Attempt<Response>(request, deadline); });
  }

  // Names the address when the server could not be reached.
  Failure FailureOf(const grpc::Status& status) const;

  // A new connection to the same address.
  std::shared_ptr<Connection> ForChunks() const {
    return std::make_shared<Connection>(target_, credentials_, /*for_chunks=*/true);
  }

  const Target& target() const { return target_; }
  std::string name() const;  // For messages.
  Credentials& credentials() const { return *credentials_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

 private:
  struct Stub;

  const Target target_;
  const std::shared_ptr<Credentials> credentials_;
  const std::string proxy_variable_;  // Empty without a proxy.
  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<Stub> stub_;
  const bool for_chunks_;
  std::atomic<int> calls_ = 0;  // Unary ones in flight.
};

}  // namespace gemmd::client
