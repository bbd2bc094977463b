#include "tests/support/client.h"

#include <tuple>

#include <google/protobuf/text_format.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "absl/strings/str_cat.h"
#include "gemmd/v1/service.grpc.pb.h"
#include "gemmd/wire/v1/status.pb.h"
#include "tests/support/rehearsal.h"

namespace gemmd::test {
namespace {

Outcome OutcomeOf(const grpc::Status& status) {
  Outcome outcome{static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  wire::v1::Status details;
  if (!details.ParseFromString(status.error_details())) return outcome;
  for (const google::protobuf::Any& detail : details.details()) {
    wire::v1::ErrorInfo info;
    if (detail.type_url() == "type.googleapis.com/google.rpc.ErrorInfo" &&
        info.ParseFromString(detail.value()) && info.domain() == "gemmd") {
      std::ignore =
          v1::ErrorReason_Parse(absl::StrCat("ERROR_REASON_", info.reason()), &outcome.reason);
    }
    wire::v1::RetryInfo retry;
    if (detail.type_url() == "type.googleapis.com/google.rpc.RetryInfo" &&
        retry.ParseFromString(detail.value())) {
      outcome.retry_delay = absl::Seconds(retry.retry_delay().seconds()) +
                            absl::Nanoseconds(retry.retry_delay().nanos());
    }
  }
  return outcome;
}

void SetUp(grpc::ClientContext& context, absl::Duration timeout, const std::string& authorization) {
  if (!authorization.empty()) context.AddMetadata("authorization", authorization);
  context.set_deadline(std::chrono::system_clock::now() + absl::ToChronoMicroseconds(timeout));
}

// `start` takes the arguments of a callback stub's unary method.
template <typename Response, typename Request, typename StartFunction>
Pending<Response> StartCall(const Request& request, absl::Duration timeout,
                            const std::string& authorization, StartFunction start) {
  struct State {
    grpc::ClientContext context;
    Request request;
    Response response;
    std::promise<Reply<Response>> promise;
  };
  auto state = std::make_shared<State>();
  state->request = request;
  SetUp(state->context, timeout, authorization);
  Pending<Response> pending{state->promise.get_future(), [state] { state->context.TryCancel(); }};
  start(&state->context, &state->request, &state->response, [state](const grpc::Status& status) {
    state->promise.set_value({OutcomeOf(status), std::move(state->response)});
  });
  return pending;
}

template <typename Response>
Pending<Response> Finished(const Outcome& outcome, Response response) {
  std::promise<Reply<Response>> promise;
  promise.set_value({outcome, std::move(response)});
  return {promise.get_future(), [] {}};
}

class GrpcStream final : public Stream {
 public:
  GrpcStream(v1::GemmService::Stub& stub, const std::string& authorization) {
    SetUp(context_, Client::kTimeout, authorization);
    stream_ = stub.ExecuteStream(&context_);
  }
  ~GrpcStream() override { context_.TryCancel(); }

  bool Write(const v1::ExecuteStreamRequest& request) override { return stream_->Write(request); }
  void WritesDone() override { stream_->WritesDone(); }
  std::optional<v1::ExecuteStreamResponse> Read() override {
    v1::ExecuteStreamResponse response;
    if (!stream_->Read(&response)) return std::nullopt;
    return response;
  }
  Outcome Finish() override { return OutcomeOf(stream_->Finish()); }
  void Cancel() override { context_.TryCancel(); }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::ExecuteStreamRequest, v1::ExecuteStreamResponse>>
      stream_;
};

}  // namespace

std::string Outcome::ToString() const {
  return absl::StrCat(absl::StatusCodeToString(code), " (", v1::ErrorReason_Name(reason),
                      "): ", message);
}

struct Client::Connection {
  std::shared_ptr<grpc::Channel> channel;
  std::string authorization;
  v1::GemmService::Stub stub{channel};
};

Client::Client(const std::string& address, const ClientSetup& setup) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(setup.max_reply_bytes);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (setup.ping_interval > absl::ZeroDuration()) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, absl::ToInt64Milliseconds(setup.ping_interval));
    arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  const auto credentials =
      setup.authority.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({setup.authority, setup.key, setup.certificate});
  connection_ = std::make_unique<Connection>(
      grpc::CreateCustomChannel(address, credentials, arguments), setup.authorization);
}

Client::~Client() = default;

#define GEMMD_DEFINE_START(Rpc)                                                                  \
  Pending<v1::Rpc##Response> Client::Start(const v1::Rpc##Request& request,                      \
                                           absl::Duration timeout) const {                       \
    v1::Rpc##Response response;                                                                  \
    if (const auto outcome = CallAfterRehearsing(*this, #Rpc, request, response))                \
      return Finished(*outcome, std::move(response));                                            \
    return StartCall<v1::Rpc##Response>(                                                         \
        request, timeout, connection_->authorization,                                            \
        [this](auto... arguments) { connection_->stub.async()->Rpc(std::move(arguments)...); }); \
  }
GEMMD_UNARY_RPCS(GEMMD_DEFINE_START)
#undef GEMMD_DEFINE_START

Reply<std::string> Client::TryBytes(const std::string& method, const std::string& request) const {
  grpc::GenericStub stub(connection_->channel);
  grpc::Slice slice(request);
  const auto start = [&](grpc::ClientContext* context, auto... arguments) {
    stub.UnaryCall(context, method, {}, std::move(arguments)...);
  };
  const Reply<grpc::ByteBuffer> reply =
      StartCall<grpc::ByteBuffer>(grpc::ByteBuffer(&slice, 1), kTimeout, connection_->authorization,
                                  start)
          .Wait();
  if (!reply.ok() || !reply.response.DumpToSingleSlice(&slice).ok()) return {reply, ""};
  return {reply, std::string(slice.begin(), slice.end())};
}

std::unique_ptr<Stream> Client::OpenStream() const {
  return std::make_unique<GrpcStream>(connection_->stub, connection_->authorization);
}

bool Client::connected() const {
  return connection_->channel->GetState(false) == GRPC_CHANNEL_READY;
}

v1::OpResult Client::Run(const v1::Op& op) const {
  v1::ExecuteRequest request;
  *request.add_ops() = op;
  return Call(request).results().at(0);
}

std::string Client::Upload(std::string_view bytes) const {
  v1::CreateBufferRequest request;
  request.set_bytes(std::max<int64_t>(std::ssize(bytes), 1));
  std::string id = Call(request).buffer().id();
  Write(id, bytes);
  return id;
}

void Client::Write(const std::string& id, std::string_view bytes, int64_t offset) const {
  v1::WriteBufferRequest request;
  request.mutable_buffer()->set_id(id);
  request.mutable_buffer()->set_offset(offset);
  request.set_data(bytes);
  Call(request);
}

std::string Client::Download(const std::string& id) const {
  v1::ReadBufferRequest request;
  request.mutable_buffer()->set_id(id);
  return std::string(Call(request).data());
}

void Client::Delete(const std::string& id) const {
  v1::DeleteBufferRequest request;
  request.mutable_buffer()->set_id(id);
  Call(request);
}

void MergeText(std::string_view text, google::protobuf::Message& message) {
  if (!google::protobuf::TextFormat::MergeFromString(text, &message)) {
    throw std::invalid_argument(absl::StrCat("not a ", message.GetTypeName(), ": ", text));
  }
}

std::string Brief(const google::protobuf::Message& message) {
  constexpr size_t kMaxLength = 1500;
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetTruncateStringFieldLongerThan(2);
  std::string text;
  if (!printer.PrintToString(message, &text)) return "(unprintable)";
  return text.substr(0, kMaxLength);
}

}  // namespace gemmd::test
