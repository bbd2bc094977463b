// How a client proves who it is, and checks who the server is.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "gemmd/options.h"

namespace grpc {
class ChannelCredentials;
class ClientContext;
}  // namespace grpc

namespace gemmd::client {

// Thread-safe. gRPC watches the TLS files by itself.
class Credentials {
 public:
  // Completes `options` from the environment. Throws Error, naming any file that will not do.
  explicit Credentials(const ClientOptions& options);

  const std::shared_ptr<grpc::ChannelCredentials>& channel() const { return channel_; }
  // What certificates must name instead of the address's host; may be empty.
  const std::string& server_name() const { return server_name_; }
  bool has_token_file() const { return !token_file_.empty(); }

  // Adds the token, if there is one.
  void Authorize(grpc::ClientContext& context) const;
  // Keeps the old token while the file holds none.
  void ReloadToken();

 private:
  std::shared_ptr<grpc::ChannelCredentials> channel_;
  std::string server_name_;
  std::string token_file_;
  bool has_token_ = false;
  mutable std::mutex mutex_;
  std::string bearer_;
};

}  // namespace gemmd::client
