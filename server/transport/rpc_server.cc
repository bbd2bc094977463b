#include "server/transport/rpc_server.h"

#include <optional>

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/wire/event_engine.h"
#include "common/wire/transport.h"
#include "server/base/errors.h"
#include "server/process/periodic.h"
#include "server/transport/gemm_service.h"
#include "server/transport/tls.h"
#include "transport/health.pb.h"

namespace gemmd::server {
namespace {

constexpr char kServiceName[] = "gemmd.v1.GemmService";
constexpr absl::Duration kReviewInterval = absl::Milliseconds(500);
// How long a peer may take over a handshake, or to answer a ping.
constexpr absl::Duration kPeerPatience = absl::Seconds(20);
// Clients may ping this often, through long calls and idle spells alike.
constexpr absl::Duration kLeastPingInterval = absl::Seconds(5);

void SetUpConnections(grpc::ServerBuilder& builder, const Endpoint& endpoint,
                      const Limits& limits) {
  auto set = [&](const char* name, int64_t value) {
    builder.AddChannelArgument(name, static_cast<int>(value));
  };
  auto set_time = [&](const char* name, absl::Duration time) {
    set(name, absl::ToInt64Milliseconds(time));
  };
  for (const auto& [name, value] : wire::kTransportArguments) set(name, value);
  // Otherwise a second server would silently share the port, and half the calls would miss their
  // buffers.
  set(GRPC_ARG_ALLOW_REUSEPORT, 0);

  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes));
  builder.SetResourceQuota(grpc::ResourceQuota("gemmd").Resize(limits.max_transport_bytes));
  set(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, limits.max_connections);
  set(GRPC_ARG_MAX_CONCURRENT_STREAMS, limits.max_connection_calls);
  // A few compressed bytes could become a whole message's worth, outside the quota.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);

  set_time(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kPeerPatience);
  set_time(GRPC_ARG_KEEPALIVE_TIME_MS, endpoint.keepalive_interval);
  set_time(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPeerPatience);
  set_time(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kLeastPingInterval);
  set(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  if (limits.max_connection_age > absl::ZeroDuration()) {
    set_time(GRPC_ARG_MAX_CONNECTION_AGE_MS, limits.max_connection_age);
  }
}

bool Failing(const WatchedFiles* files) { return files != nullptr && files->failing(); }

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(const Endpoint& endpoint, Services& services)
      : endpoint_(endpoint),
        limits_(services.limits),
        authenticator_(endpoint, services.accounts),
        streams_(services, authenticator_),
        service_(NewGemmService(services, authenticator_, streams_)) {}

  absl::Status LoadCredentials() {
    ABSL_ASSIGN_OR_RETURN(credentials_, tls_.Load(endpoint_));
    ABSL_RETURN_IF_ERROR(authenticator_.Load());
    reviews_.emplace(kReviewInterval, [this] {
      for (WatchedFiles* files : {tls_.files(), authenticator_.files()}) {
        if (files != nullptr) files->Poll();
      }
      streams_.Review();
    });
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Listen() override {
    const std::string& listen = endpoint_.listen;
    grpc::EnableDefaultHealthCheckService(true);
    // gRPC serves health without its descriptors, which reflection needs.
    google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(listen, credentials_, &port);
    builder.RegisterService(service_.get());
    SetUpConnections(builder, endpoint_, limits_);
    server_ = builder.BuildAndStart();
    if (!server_ || port == 0) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", Quoted(listen), " (--listen); is it in use?"));
    }
    server_->GetHealthCheckService()->SetServingStatus(kServiceName, true);
    if (listen.starts_with("unix") || !listen.ends_with(":0")) return listen;
    return absl::StrCat(listen.substr(0, listen.size() - 1), port);
  }

  bool tls_failing() override { return Failing(tls_.files()); }
  bool tokens_failing() override { return Failing(authenticator_.files()); }

  void Drain(absl::Duration patience) override {
    Fail(Error(Reason::kShuttingDown, "the server is stopping"));
    server_->Shutdown(absl::ToChronoTime(absl::Now() + patience));
  }

  void Fail(const absl::Status& why) override {
    server_->GetHealthCheckService()->Shutdown();
    streams_.CloseAll(why);
  }

 private:
  const Endpoint endpoint_;
  const Limits& limits_;
  Tls tls_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  Authenticator authenticator_;
  ProgramStreams streams_;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Periodic> reviews_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Create(const Endpoint& endpoint,
                                                             Services& services) {
  // gRPC runs handlers on the engine of the whole process, whichever a server is given.
  namespace engine = grpc_event_engine::experimental;
  engine::SetDefaultEventEngine(
      wire::NewEventEngine(engine::CreateEventEngine(), absl::ToChronoNanoseconds(endpoint.spin)));
  auto server = std::make_unique<GrpcServer>(endpoint, services);
  ABSL_RETURN_IF_ERROR(server->LoadCredentials());
  return server;
}

}  // namespace gemmd::server
