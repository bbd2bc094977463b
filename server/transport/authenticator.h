// Finds out whose call it is.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/server_context.h>

#include "server/auth/tokens.h"
#include "server/auth/watched_files.h"
#include "server/calls/accounts.h"
#include "server/transport/endpoint.h"

namespace gemmd::server {

class Authenticator {
 public:
  Authenticator(const Endpoint& endpoint, Accounts& accounts);

  // Reads the token file, if there is one.
  absl::Status Load();
  // Null without a token file.
  WatchedFiles* files() { return files_ ? &*files_ : nullptr; }

  // The account that the call's token names or, if it has none, its client certificate.
  // Thread-safe.
  absl::StatusOr<Account*> Authenticate(const grpc::ServerContextBase& context);

 private:
  absl::Status SetTokens(std::string_view file);
  absl::StatusOr<Account*> ByToken(std::string_view authorization);
  absl::StatusOr<Account*> ByCertificate(const grpc::AuthContext& peer);

  Accounts& accounts_;
  Account* const anyone_;  // Null if calls need credentials.
  const bool takes_certificates_;
  const FlagFile tokens_file_;
  std::optional<WatchedFiles> files_;
  absl::Mutex mutex_;
  absl::flat_hash_map<TokenDigest, Account*> by_token_;
};

}  // namespace gemmd::server
