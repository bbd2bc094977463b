#include "server/transport/gemm_service.h"

#include "common/wire/attendant.h"
#include "gemmd/v1/service.grpc.pb.h"
#include "server/calls/call.h"
#include "server/calls/immediate_calls.h"
#include "server/transport/grpc_wire.h"
#include "server/transport/refusal.h"

namespace gemmd::server {
namespace {

using Context = grpc::CallbackServerContext;

// gRPC calls its methods only after the handler has returned it.
class UnaryReactor final : public grpc::ServerUnaryReactor {
 public:
  UnaryReactor(Scheduler& scheduler, const Message& response_type, grpc::ByteBuffer& reply)
      : scheduler_(scheduler), response_(*response_type.New(arena_.get())), reply_(reply) {}

  Message& response() { return response_; }
  void Submit(Job job) { ticket_ = scheduler_.RunOrSubmit(std::move(job)); }
  void Hold(Budget::Reservation held) { held_ = std::move(held); }
  void Reply(const absl::Status& status) {
    Finish(status.ok() ? Serialize(response_, reply_) : ToGrpc(status));
  }

  void OnCancel() override { scheduler_.Cancel(ticket_); }
  void OnDone() override { delete this; }

 private:
  Scheduler& scheduler_;
  Scheduler::Ticket ticket_;
  Budget::Reservation held_;
  SmallArena<2048> arena_;
  Message& response_;
  grpc::ByteBuffer& reply_;
};

class UnaryCall final : public Call {
 public:
  UnaryCall(Services& services, RpcMetrics& metrics, Account& account, Context& context,
            UnaryReactor& reactor)
      : Call(services, metrics, account, reactor.response(), absl::FromChrono(context.deadline())),
        context_(context),
        reactor_(reactor) {}

  void Flush() override {
    wire::Attendant::ExpectMore();  // Only if the call has stayed on the thread that read it.
    Send(batched_, [&reactor = reactor_, status = status_] { reactor.Reply(status); });
  }

 private:
  void Respond(Ending ending) override {
    status_ = std::move(ending.status);
    batched_ = ending.batched;
    reactor_.Hold(std::move(ending.held));
  }
  bool WhileBusy() override {
    wire::Attendant::StepAside();
    return !context_.IsCancelled();
  }

  Context& context_;
  UnaryReactor& reactor_;
  absl::Status status_;
  bool batched_ = false;
};

template <typename Request>
const v1::CallOptions& OptionsOf(const Request& request) {
  if constexpr (requires { request.options(); }) {
    return request.options();
  } else {
    return v1::CallOptions::default_instance();
  }
}

// Its handlers take and give bytes, so that a request can be looked at before it is parsed.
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
    GEMMD_UNARY(PrepareProgram);
    GEMMD_UNARY(CreateBuffer);
    GEMMD_UNARY(WriteBuffer);
    GEMMD_UNARY(ReadBuffer);
    GEMMD_UNARY(PublishBuffers);
    GEMMD_UNARY(RenewBuffers);
    GEMMD_UNARY(GetBuffer);
    GEMMD_UNARY(ListBuffers);
    GEMMD_UNARY(DeleteBuffer);
    GEMMD_UNARY(DeleteBuffers);
    GEMMD_UNARY(GetServerInfo);
    GEMMD_UNARY(ListTenants);
#undef GEMMD_UNARY
    // The two responses have the same fields, so one decoded program serves this and the stream.
    AddUnary<v1::RunProgramRequest, v1::ExecuteResponse>("RunProgram");
    MarkMethodRawCallback(IndexOf("ExecuteStream"), NewStreamHandler([&streams](Context* context) {
                            return streams.Open(*context);
                          }));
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
    MarkMethodRawCallback(IndexOf(rpc),
                          NewUnaryHandler([this, &metrics = services_.metrics.Rpc(rpc)](
                                              Context* context, const grpc::ByteBuffer* request,
                                              grpc::ByteBuffer* reply) {
                            return Handle<Request, Response>(*context, *request, *reply, metrics);
                          }));
  }

  // A response that has statistics belongs to a request that becomes a job.
  template <typename Request, typename Response>
  grpc::ServerUnaryReactor* Handle(Context& context, const grpc::ByteBuffer& bytes,
                                   grpc::ByteBuffer& reply, RpcMetrics& metrics) {
    absl::StatusOr<Account*> account = authenticator_.Authenticate(context);
    if (services_.scheduler.failed()) account = services_.scheduler.Health();
    if (!account.ok())
      return new Refusal<grpc::ServerUnaryReactor>(context, account.status(), metrics);

    auto* reactor = new UnaryReactor(services_.scheduler, Response::default_instance(), reply);
    auto call = std::make_unique<UnaryCall>(services_, metrics, **account, context, *reactor);
    SmallArena<4096> arena;
    Request& request = *google::protobuf::Arena::Create<Request>(arena.get());
    const absl::Status parsed = Parse(bytes, services_.limits, request);
    // Only the operands are accounted for while the call waits, so nothing else of it may stay.
    const_cast<grpc::ByteBuffer&>(bytes).Clear();
    if (!parsed.ok()) {
      Call::Refuse(std::move(call), parsed);
    } else if constexpr (requires(Response response) { response.stats(); }) {
      std::optional<Job> job = Call::Start(std::move(call), request, OptionsOf(request));
      if (job) reactor->Submit(*std::move(job));
    } else {
      auto& response = google::protobuf::DownCastMessage<Response>(reactor->response());
      Call::Answer(std::move(call), OptionsOf(request), [&](const Programs::Context& decoding) {
        if constexpr (std::is_same_v<Request, v1::PrepareProgramRequest>) {
          return (*account)->programs.Prepare(decoding, request, response);
        } else {
          return Serve(services_, **account, request, response);
        }
      });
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
