#include "client/cpp/transport/credentials.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <system_error>
#include <utility>

#include <absl/strings/ascii.h>
#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>

#include "client/cpp/refuse.h"
#include "gemmd/error.h"

namespace gemmd::client {
namespace {

using grpc::experimental::FileWatcherCertificateProvider;

constexpr unsigned kReloadSeconds = 1;
constexpr size_t kMostTokenFileBytes = 16 << 10;

std::string OrEnvironment(const std::string& given, const char* variable) {
  const char* value = std::getenv(variable);
  return given.empty() && value != nullptr ? value : given;
}

// The program may change its folder before the file is read again.
std::string Absolute(const std::string& path) {
  std::error_code error;
  const std::string absolute = std::filesystem::absolute(path, error);
  return error ? path : absolute;
}

std::string ReadStart(const std::string& path, size_t bytes) {
  std::ifstream file(path, std::ios::binary);
  std::string text(bytes, '\0');
  file.read(text.data(), std::ssize(text));
  if (file.bad() || !file.is_open()) {
    Refuse("cannot read " + path + ": " + std::generic_category().message(errno));
  }
  text.resize(file.gcount());
  return text;
}

std::string Bearer(std::string_view text, const std::string& what) {
  const std::string_view token = absl::StripAsciiWhitespace(text);
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    Refuse(what + " must be one word of printable ASCII");
  }
  return "Bearer " + std::string(token);
}

std::string BearerInFile(const std::string& path) {
  std::string text = ReadStart(path, kMostTokenFileBytes);
  if (text.size() == kMostTokenFileBytes) Refuse(path + " is too long to be a token");
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {  // ASCII as UTF-16.
    text.erase(0, 2);
    std::erase(text, '\0');
  }
  return Bearer(text, "the token in " + path);
}

bool UsesTls(const ClientOptions& options) {
  if (options.tls) return *options.tls;
  if (!(options.tls_ca + options.tls_cert + options.tls_key + options.tls_server_name).empty()) {
    return true;
  }
  const std::string setting = absl::AsciiStrToLower(OrEnvironment({}, "GEMMD_TLS"));
  if (setting == "1" || setting == "true") return true;
  if (setting == "0" || setting == "false") return false;
  if (!setting.empty()) Refuse("GEMMD_TLS is '" + setting + "'; it must be 1, true, 0 or false");
  return std::ranges::any_of(
      std::array{"GEMMD_TLS_CA", "GEMMD_TLS_CERT", "GEMMD_TLS_KEY", "GEMMD_TLS_SERVER_NAME"},
      [](const char* variable) { return !OrEnvironment({}, variable).empty(); });
}

std::shared_ptr<FileWatcherCertificateProvider> Watch(const std::string& key,
                                                      const std::string& cert,
                                                      const std::string& ca) {
  for (const std::string& path : {key, cert, ca}) {
    if (!path.empty() && ReadStart(path, 1).empty()) Refuse(path + " is empty");
  }
  return std::make_shared<FileWatcherCertificateProvider>(Absolute(key), Absolute(cert),
                                                          Absolute(ca), kReloadSeconds);
}

std::shared_ptr<grpc::ChannelCredentials> TlsOf(const ClientOptions& options) {
  const std::string ca = OrEnvironment(options.tls_ca, "GEMMD_TLS_CA");
  const std::string cert = OrEnvironment(options.tls_cert, "GEMMD_TLS_CERT");
  const std::string key = OrEnvironment(options.tls_key, "GEMMD_TLS_KEY");
  if (cert.empty() != key.empty()) Refuse("a client certificate needs both tls_cert and tls_key");
  // A bad file is named here, where gRPC would only fail to connect.
  if (!ca.empty() && !Watch({}, {}, ca)->ValidateCredentials().ok()) {
    Refuse(ca + " holds no PEM certificate");
  }
  if (!cert.empty() && !Watch(key, cert, {})->ValidateCredentials().ok()) {
    Refuse(cert + " and " + key + " are not a PEM certificate and its unencrypted key");
  }
  grpc::experimental::TlsChannelCredentialsOptions tls;
  // With a watcher for each, gRPC would log that the other's file is missing.
  const auto files = ca.empty() && cert.empty() ? nullptr : Watch(key, cert, ca);
  if (!ca.empty()) tls.set_root_certificate_provider(files);
  if (!cert.empty()) tls.set_identity_certificate_provider(files);
  return grpc::experimental::TlsCredentials(tls);
}

}  // namespace

Credentials::Credentials(const ClientOptions& options) {
  std::string token = options.token;
  token_file_ = options.token_file;
  if (token.empty() && token_file_.empty()) {
    token = OrEnvironment({}, "GEMMD_TOKEN");
    token_file_ = OrEnvironment({}, "GEMMD_TOKEN_FILE");
  }
  if (!token.empty() && has_token_file()) Refuse("both a token and a token file are set; give one");
  if (!token.empty()) bearer_ = Bearer(token, "the token");
  if (has_token_file()) {
    bearer_ = BearerInFile(token_file_);
    token_file_ = Absolute(token_file_);
  }
  has_token_ = !bearer_.empty();

  const bool tls = UsesTls(options);
  channel_ = tls ? TlsOf(options) : grpc::InsecureChannelCredentials();
  if (tls) server_name_ = OrEnvironment(options.tls_server_name, "GEMMD_TLS_SERVER_NAME");
}

int Credentials::Authorize(grpc::ClientContext& context) const {
  if (!has_token_) return 0;
  const std::lock_guard lock(mutex_);
  context.AddMetadata("authorization", bearer_);
  return token_version_;
}

void Credentials::ReloadToken() {
  if (!has_token_file()) return;
  try {
    const std::string bearer = BearerInFile(token_file_);
    const std::lock_guard lock(mutex_);
    if (std::exchange(bearer_, bearer) != bearer) ++token_version_;
  } catch (const Error&) {
    return;
  }
}

bool Credentials::HasTokenAfter(int refused_version) {
  ReloadToken();
  return token_version_ != refused_version;
}

}  // namespace gemmd::client
