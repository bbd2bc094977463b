#include "server/transport/authenticator.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <grpc/grpc_security_constants.h>

#include "server/base/errors.h"

namespace gemmd::server {
namespace {

std::string_view TextOf(const grpc::string_ref& text) { return {text.data(), text.size()}; }

}  // namespace

Authenticator::Authenticator(const Endpoint& endpoint, Accounts& accounts)
    : accounts_(accounts),
      anyone_(endpoint.authenticates() ? nullptr : &accounts.Of(kDefaultTenant)),
      takes_certificates_(!endpoint.tls_client_ca.empty()),
      tokens_file_{"--tokens_file", endpoint.tokens_file} {}

absl::Status Authenticator::Load() {
  if (tokens_file_.path.empty()) return absl::OkStatus();
  files_.emplace(std::vector{tokens_file_}, [this](std::span<const std::string> contents) {
    return tokens_file_.About(SetTokens(contents[0]));
  });
  ABSL_RETURN_IF_ERROR(files_->Load());
  // Later on, an empty file is how the last token is revoked.
  if (!by_token_.empty()) return absl::OkStatus();
  return tokens_file_.About(absl::InvalidArgumentError("has no line of TENANT TOKEN"));
}

absl::Status Authenticator::SetTokens(std::string_view file) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Token> tokens, ParseTokens(file));
  absl::flat_hash_map<TokenDigest, Account*> by_token;
  for (const Token& token : tokens) {
    by_token.emplace(TokenDigest(token.secret), &accounts_.Of(token.tenant));
  }
  const absl::MutexLock lock(mutex_);
  by_token_.swap(by_token);
  return absl::OkStatus();
}

absl::StatusOr<Account*> Authenticator::Authenticate(const grpc::ServerContextBase& context) {
  if (anyone_ != nullptr) return anyone_;
  if (files_) {
    const auto& metadata = context.client_metadata();
    const auto header = metadata.find("authorization");
    if (header != metadata.end()) return ByToken(TextOf(header->second));
  }
  if (takes_certificates_) return ByCertificate(*context.auth_context());
  return Error(Reason::kBadCredentials,
               "the call has no token; send the metadata \"authorization: Bearer TOKEN\"");
}

absl::StatusOr<Account*> Authenticator::ByToken(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return Error(Reason::kBadCredentials, "the authorization metadata must be \"Bearer TOKEN\"");
  }
  const TokenDigest digest(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  const absl::ReaderMutexLock lock(mutex_);
  const auto known = by_token_.find(digest);
  if (known != by_token_.end()) return known->second;
  return Error(Reason::kBadCredentials, "the token is not one that this server knows");
}

// The handshake has verified the certificate.
absl::StatusOr<Account*> Authenticator::ByCertificate(const grpc::AuthContext& peer) {
  for (const char* property :
       {GRPC_X509_CN_PROPERTY_NAME, GRPC_PEER_URI_PROPERTY_NAME, GRPC_PEER_DNS_PROPERTY_NAME}) {
    const std::vector<grpc::string_ref> names = peer.FindPropertyValues(property);
    if (names.empty() || names.front().empty()) continue;
    const std::string_view name = TextOf(names.front());
    if (!std::ranges::all_of(name, absl::ascii_isprint)) break;
    return &accounts_.Of(name);
  }
  return Error(Reason::kBadCredentials,
               "the client certificate names no tenant; it needs a common name, a URI or a DNS "
               "name, in printable ASCII");
}

}  // namespace gemmd::server
