#include "client/cpp/transport/connection.h"

#include <tuple>
#include <utility>

#include <absl/strings/match.h>

#include "client/cpp/transport/channel.h"
#include "client/cpp/transport/proxy.h"
#include "common/wire/error_details.h"
#include "gemmd/v1/service.grpc.pb.h"

namespace gemmd::client {
namespace {

using Service = v1::GemmService::Stub;

template <typename Request, typename Response>
using Method = grpc::Status (Service::*)(grpc::ClientContext*, const Request&, Response*);

constexpr std::tuple kMethods = {
    &Service::Execute,        &Service::CreateBuffer,   &Service::WriteBuffer,
    &Service::ReadBuffer,     &Service::PublishBuffers, &Service::RenewBuffers,
    &Service::GetBuffer,      &Service::ListBuffers,    &Service::DeleteBuffer,
    &Service::GetServerInfo,  &Service::ListTenants,    &Service::GetMxfp8ScalesSize,
    &Service::PrepareProgram, &Service::RunProgram};

std::shared_ptr<grpc::Channel> DialTarget(const Target& target, const Credentials& credentials,
                                          bool proxied) {
  grpc::ChannelArguments arguments;
  // This is also the name that the server's certificate must have.
  const std::string& authority =
      credentials.server_name().empty() ? target.authority : credentials.server_name();
  if (!authority.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, authority);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, proxied ? 1 : 0);
  return Dial(target.address, credentials.channel(), arguments);
}

// Only its message tells a call that gRPC never sent from one whose connection broke.
bool WasNeverSent(const std::string& message) {
  return message.starts_with("failed to connect to all addresses") ||
         message.starts_with("errors resolving") || message.starts_with("DNS resolution failed");
}

bool WasSilence(const std::string& message) {
  return absl::StrContains(message, "ping timeout") || absl::StrContains(message, "keepalive");
}

}  // namespace

struct Connection::Stub {
  Service service;
};

Connection::Connection(Target target, std::shared_ptr<Credentials> credentials)
    : target_(std::move(target)),
      credentials_(std::move(credentials)),
      proxy_variable_(ProxyVariableFor(target_)),
      channel_(DialTarget(target_, *credentials_, !proxy_variable_.empty())),
      stub_(new Stub{Service(channel_)}) {}

Connection::~Connection() = default;

template <typename Response, typename Request>
Response Connection::Attempt(const Request& request, Deadline deadline) {
  grpc::ClientContext context;
  if (deadline) context.set_deadline(OnWallClock(*deadline));
  const int token = credentials_->Authorize(context);
  Response response;
  const auto method = std::get<Method<Request, Response>>(kMethods);
  const grpc::Status status = (stub_->service.*method)(&context, request, &response);
  if (status.ok()) return response;
  if (status.error_code() == grpc::UNAUTHENTICATED && credentials_->HasTokenAfter(token)) {
    return Attempt<Response>(request, deadline);
  }
  throw FailureOf(status);
}

Failure Connection::FailureOf(const grpc::Status& status) const {
  auto code = static_cast<ErrorCode>(status.error_code());
  const auto reason = static_cast<ErrorReason>(wire::ReasonOf(status));
  std::string message = status.error_message();
  // The library cancels no call that gets here: a server does, with those that arrive as it stops.
  if (code == ErrorCode::kUnavailable || code == ErrorCode::kCancelled) {
    code = ErrorCode::kUnavailable;
    message = "gemmd at " + name() + " is unavailable: " + message;
  }
  Failure failure({code, message, reason, wire::RetryDelayOf(status)});
  failure.lost = IsLoss(code, reason) && !WasNeverSent(status.error_message());
  failure.silent = failure.lost && WasSilence(status.error_message());
  return failure;
}

std::string Connection::name() const {
  // The variable's value may hold a password.
  if (!proxy_variable_.empty()) {
    return target_.address + " (through the proxy in $" + proxy_variable_ + ")";
  }
  if (target_.authority.empty()) return target_.address;
  return target_.authority + " (" + target_.address + ")";
}

template v1::ExecuteResponse Connection::Attempt(const v1::ExecuteRequest&, Deadline);
template v1::PrepareProgramResponse Connection::Attempt(const v1::PrepareProgramRequest&, Deadline);
template v1::RunProgramResponse Connection::Attempt(const v1::RunProgramRequest&, Deadline);
template v1::CreateBufferResponse Connection::Attempt(const v1::CreateBufferRequest&, Deadline);
template v1::WriteBufferResponse Connection::Attempt(const v1::WriteBufferRequest&, Deadline);
template v1::ReadBufferResponse Connection::Attempt(const v1::ReadBufferRequest&, Deadline);
template v1::PublishBuffersResponse Connection::Attempt(const v1::PublishBuffersRequest&, Deadline);
template v1::RenewBuffersResponse Connection::Attempt(const v1::RenewBuffersRequest&, Deadline);
template v1::GetBufferResponse Connection::Attempt(const v1::GetBufferRequest&, Deadline);
template v1::ListBuffersResponse Connection::Attempt(const v1::ListBuffersRequest&, Deadline);
template v1::DeleteBufferResponse Connection::Attempt(const v1::DeleteBufferRequest&, Deadline);
template v1::GetServerInfoResponse Connection::Attempt(const v1::GetServerInfoRequest&, Deadline);
template v1::ListTenantsResponse Connection::Attempt(const v1::ListTenantsRequest&, Deadline);
template v1::GetMxfp8ScalesSizeResponse Connection::Attempt(const v1::GetMxfp8ScalesSizeRequest&,
                                                            Deadline);

}  // namespace gemmd::client
