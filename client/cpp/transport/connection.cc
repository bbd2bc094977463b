#include "client/cpp/transport/connection.h"

#include <optional>
#include <tuple>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>

#include "client/cpp/transport/channel.h"
#include "client/cpp/transport/proxy.h"
#include "common/wire/attendant.h"
#include "common/wire/error_details.h"
#include "common/wire/event_engine.h"
#include "gemmd/v1/service.grpc.pb.h"

namespace gemmd::client {
namespace {

using Service = v1::GemmService::Stub;

template <typename Request, typename Response>
using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Service::*)(
    grpc::ClientContext*, const Request&, grpc::CompletionQueue*);

constexpr std::tuple kMethods = {
    &Service::AsyncExecute,        &Service::AsyncCreateBuffer,   &Service::AsyncWriteBuffer,
    &Service::AsyncReadBuffer,     &Service::AsyncPublishBuffers, &Service::AsyncRenewBuffers,
    &Service::AsyncGetBuffer,      &Service::AsyncListBuffers,    &Service::AsyncDeleteBuffer,
    &Service::AsyncGetServerInfo,  &Service::AsyncListTenants,    &Service::AsyncGetMxfp8ScalesSize,
    &Service::AsyncPrepareProgram, &Service::AsyncRunProgram,     &Service::AsyncDeleteBuffers};

// How long a caller polls for its answer before it sleeps. The library's own threads never poll.
constexpr std::chrono::microseconds kSpin(2000);

// The engine serves this channel only, so the program's other channels work as they did.
void UseOwnEventEngine(grpc::ChannelArguments& arguments) {
  namespace engine = grpc_event_engine::experimental;
  std::shared_ptr<engine::EventEngine> own =
      wire::NewEventEngine(engine::GetDefaultEventEngine(), /*spin=*/{});
  arguments.SetPointerWithVtable(GRPC_ARG_EVENT_ENGINE, &own,
                                 engine::grpc_event_engine_arg_vtable());
}

// Makes a call that `start` puts on `queue`, and reads its answer on this thread if it can.
void Await(grpc::CompletionQueue& queue, bool attend, absl::FunctionRef<void()> start) {
  void* tag = nullptr;
  bool ok = false;
  std::optional<wire::Attendant> attendant;
  if (attend) attendant.emplace(kSpin);
  start();
  const bool done = attend && attendant->WorkUntil([&] {
    return queue.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
           grpc::CompletionQueue::GOT_EVENT;
  });
  if (!done) queue.Next(&tag, &ok);
}

std::shared_ptr<grpc::Channel> DialTarget(const Target& target, const Credentials& credentials,
                                          bool proxied) {
  grpc::ChannelArguments arguments;
  // This is also the name that the server's certificate must have.
  const std::string& authority =
      credentials.server_name().empty() ? target.authority : credentials.server_name();
  if (!authority.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, authority);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, proxied ? 1 : 0);
  UseOwnEventEngine(arguments);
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

Connection::Connection(Target target, std::shared_ptr<Credentials> credentials, bool for_chunks)
    : target_(std::move(target)),
      credentials_(std::move(credentials)),
      proxy_variable_(ProxyVariableFor(target_)),
      channel_(DialTarget(target_, *credentials_, !proxy_variable_.empty())),
      stub_(new Stub{Service(channel_)}),
      for_chunks_(for_chunks) {}

Connection::~Connection() = default;

template <typename Response, typename Request>
Response Connection::Attempt(const Request& request, Deadline deadline) {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  if (deadline) context.set_deadline(OnWallClock(*deadline));
  const int token = credentials_->Authorize(context);
  Response response;
  const auto method = std::get<Method<Request, Response>>(kMethods);
  grpc::Status status;
  // One of many callers should not read the answers of all, and chunks come in parallel.
  const bool alone = calls_++ == 0;
  const absl::Cleanup ended = [this] { --calls_; };
  Await(queue, /*attend=*/alone && !for_chunks_, [&] {
    (stub_->service.*method)(&context, request, &queue)->Finish(&response, &status, &status);
  });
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
template v1::DeleteBuffersResponse Connection::Attempt(const v1::DeleteBuffersRequest&, Deadline);
template v1::GetServerInfoResponse Connection::Attempt(const v1::GetServerInfoRequest&, Deadline);
template v1::ListTenantsResponse Connection::Attempt(const v1::ListTenantsRequest&, Deadline);
template v1::GetMxfp8ScalesSizeResponse Connection::Attempt(const v1::GetMxfp8ScalesSizeRequest&,
                                                            Deadline);

}  // namespace gemmd::client
