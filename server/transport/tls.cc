#include "server/transport/tls.h"

#include <absl/status/status_macros.h>
#include <grpcpp/security/tls_credentials_options.h>

#include "server/auth/pem.h"

namespace gemmd::server {
namespace {

namespace tls = grpc::experimental;

enum Role { kChain, kKey, kClientCa };

// gRPC's own file watcher would take a damaged certificate, or one whose key has yet to follow.
absl::Status Install(tls::InMemoryCertificateProvider& provider, std::span<const FlagFile> files,
                     std::span<const std::string> pem) {
  ABSL_RETURN_IF_ERROR(files[kChain].About(CheckCertificates(pem[kChain])));
  ABSL_RETURN_IF_ERROR(files[kKey].About(CheckKey(pem[kKey], pem[kChain])));
  if (files.size() > kClientCa) {
    ABSL_RETURN_IF_ERROR(files[kClientCa].About(CheckCertificates(pem[kClientCa])));
    ABSL_RETURN_IF_ERROR(provider.UpdateRoot(pem[kClientCa]));
  }
  return provider.UpdateIdentityKeyCertPair(
      std::vector<tls::IdentityKeyOrSignerCertPair>{{pem[kKey], pem[kChain]}});
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Tls::Load(const Endpoint& endpoint) {
  if (endpoint.tls_cert.empty()) return grpc::InsecureServerCredentials();
  const auto provider = std::make_shared<tls::InMemoryCertificateProvider>();
  ABSL_ASSIGN_OR_RETURN(auto options, tls::TlsServerCredentialsOptions::Create(provider));
  std::vector<FlagFile> files = {{"--tls_cert", endpoint.tls_cert},
                                 {"--tls_key", endpoint.tls_key}};
  if (!endpoint.tls_client_ca.empty()) {
    files.push_back({"--tls_client_ca", endpoint.tls_client_ca});
    options.set_root_certificate_provider(provider);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  files_.emplace(files, [provider, files](std::span<const std::string> pem) {
    return Install(*provider, files, pem);
  });
  ABSL_RETURN_IF_ERROR(files_->Load());
  return tls::TlsServerCredentials(options);
}

}  // namespace gemmd::server
