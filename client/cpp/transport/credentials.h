// How a client proves who it is, and checks who the server is.
#pragma once

#include <atomic>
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

  // How often the token has changed.
  int token_version() const { return token_version_; }

  // Adds the token, if there is one, and returns its version.
  int Authorize(grpc::ClientContext& context) const;
  // Keeps the old token while the file holds none.
  void ReloadToken();
  // Whether there is a newer token to try, now that a server has refused one.
  bool HasTokenAfter(int refused_version);

 private:
  std::shared_ptr<grpc::ChannelCredentials> channel_;
  std::string server_name_;
  std::string token_file_;
  bool has_token_ = false;
  mutable std::mutex mutex_;
  std::string bearer_;
  std::atomic<int> token_version_ = 0;
};

}  // namespace gemmd::client
