#include "server/transport/gemm_service.h"

#include "gemmd/v1/service.grpc.pb.h"
#include "server/calls/call.h"
#include "server/calls/immediate_calls.h"
#include "server/decode/decode_ops.h"
#include "server/transport/grpc_wire.h"
#include "server/transport/refusal.h"

namespace gemmd::server {
namespace {

using Context = grpc::CallbackServerContext;

// gRPC calls its methods only after the handler has returned it.
class UnaryReactor final : public grpc::ServerUnaryReactor {
 public:
  explicit UnaryReactor(Scheduler& scheduler) : scheduler_(scheduler) {}

  void Submit(Job job) { ticket_ = scheduler_.Submit({&job, 1}).front(); }
  void Hold(Budget::Reservation held) { held_ = std::move(held); }

  void OnCancel() override { scheduler_.Cancel(ticket_); }
  void OnDone() override { delete this; }

 private:
  Scheduler& scheduler_;
  Scheduler::Ticket ticket_;
  Budget::Reservation held_;
};

class UnaryCall final : public Call {
 public:
  UnaryCall(Services& services, RpcMetrics& metrics, Account& account,
            google::protobuf::Message& response, UnaryReactor& reactor)
      : Call(services, metrics, account, response), reactor_(reactor) {}

  void Flush() override {
    Send([&reactor = reactor_, status = status_] { reactor.Finish(ToGrpc(status)); });
  }

 private:
  void Respond(const absl::Status& status, Budget::Reservation held, const Program*) override {
    status_ = status;
    reactor_.Hold(std::move(held));
  }

  UnaryReactor& reactor_;
  absl::Status status_;
};

template <typename Request>
const v1::CallOptions& OptionsOf(const Request& request) {
  if constexpr (requires { request.options(); }) {
    return request.options();
  } else {
    return v1::CallOptions::default_instance();
  }
}

// Registers its handlers as the generated raw service does, so that requests arrive as bytes and
// can be looked at before they are parsed; but leaves the responses typed.
class GemmService final : public v1::GemmService::Service {
 public:
  GemmService(Services& services, Authenticator& authenticator, ProgramStreams& streams)
      : services_(services), authenticator_(authenticator) {
#define GEMMD_UNARY(Name) AddUnary<v1::Name##Request, v1::Name##Response>(#Name)
    GEMMD_UNARY(Gemm);
    GEMMD_UNARY(GemmStridedBatched);
    GEMMD_UNARY(GemmArray);
    GEMMD_UNARY(GemmGrouped);
    GEMMD_UNARY(SwizzleScales);
    GEMMD_UNARY(UnswizzleScales);
    GEMMD_UNARY(BlockScalesToMxfp8);
    GEMMD_UNARY(GetMxfp8ScalesSize);
    GEMMD_UNARY(Execute);
    GEMMD_UNARY(CreateBuffer);
    GEMMD_UNARY(WriteBuffer);
    GEMMD_UNARY(ReadBuffer);
    GEMMD_UNARY(PublishBuffers);
    GEMMD_UNARY(RenewBuffers);
    GEMMD_UNARY(GetBuffer);
    GEMMD_UNARY(ListBuffers);
    GEMMD_UNARY(DeleteBuffer);
    GEMMD_UNARY(GetServerInfo);
    GEMMD_UNARY(ListTenants);
#undef GEMMD_UNARY
    MarkMethodRawCallback(
        IndexOf("ExecuteStream"),
        new grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, v1::ExecuteStreamResponse>(
            [&streams](Context* context) { return streams.Open(*context); }));
  }

 private:
  static int IndexOf(const char* rpc) {
    return v1::GetServerInfoRequest::descriptor()
        ->file()
        ->service(0)
        ->FindMethodByName(rpc)
        ->index();
  }

  template <typename Request, typename Response>
  void AddUnary(const char* rpc) {
    MarkMethodRawCallback(
        IndexOf(rpc), new grpc::internal::CallbackUnaryHandler<grpc::ByteBuffer, Response>(
                          [this, &metrics = services_.metrics.Rpc(rpc)](
                              Context* context, const grpc::ByteBuffer* bytes, Response* response) {
                            return Handle<Request>(*context, *bytes, *response, metrics);
                          }));
  }

  // A response that has statistics belongs to a request that becomes a job.
  template <typename Request, typename Response>
  grpc::ServerUnaryReactor* Handle(Context& context, const grpc::ByteBuffer& bytes,
                                   Response& response, RpcMetrics& metrics) {
    absl::StatusOr<Account*> account = authenticator_.Authenticate(context);
    if (services_.scheduler.failed()) account = services_.scheduler.Health();
    if (!account.ok())
      return new Refusal<grpc::ServerUnaryReactor>(context, account.status(), metrics);
    auto* reactor = new UnaryReactor(services_.scheduler);
    auto call = std::make_unique<UnaryCall>(services_, metrics, **account, response, *reactor);
    Request request;
    const absl::Status parsed = Parse(bytes, services_.limits, request);
    // Only the operands are accounted for while the call waits, so nothing else of it may stay.
    const_cast<grpc::ByteBuffer&>(bytes).Clear();
    if (!parsed.ok()) {
      Call::Answer(std::move(call), {}, [&] { return absl::Status(parsed); });
      return reactor;
    }
    if constexpr (requires { response.stats(); }) {
      std::optional<Job> job =
          Call::Prepare(std::move(call), OptionsOf(request), absl::FromChrono(context.deadline()),
                        *response.mutable_stats(),
                        [&](Decoder& decoder) { return Decode(decoder, request, {}, response); });
      if (job) reactor->Submit(*std::move(job));
    } else {
      Call::Answer(std::move(call), OptionsOf(request),
                   [&] { return Serve(services_, **account, request, response); });
    }
    return reactor;
  }

  Services& services_;
  Authenticator& authenticator_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewGemmService(Services& services, Authenticator& authenticator,
                                              ProgramStreams& streams) {
  return std::make_unique<GemmService>(services, authenticator, streams);
}

}  // namespace gemmd::server
