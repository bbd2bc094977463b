#include "client/tests/relay.h"

#include <algorithm>
#include <thread>

#include <grpcpp/server_builder.h>

#include "client/cpp/transport/channel.h"
#include "gemmd/v1/service.grpc.pb.h"

namespace gemmd::test {

class Relay::Service final : public v1::GemmService::Service {
 public:
  Service(Relay& relay, const std::string& address) : relay_(relay), stub_(client::Dial(address)) {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .RegisterService(this)
                  .BuildAndStart();
    relay_.address_ = "127.0.0.1:" + std::to_string(port);
  }

  grpc::Status GetServerInfo(grpc::ServerContext* context, const v1::GetServerInfoRequest* request,
                             v1::GetServerInfoResponse* response) override {
    grpc::Status status = stub_.GetServerInfo(Onward(*context).get(), *request, response);
    if (relay_.old) response->set_version("0.1.0");
    return status;
  }

  grpc::Status CreateBuffer(grpc::ServerContext* context, const v1::CreateBufferRequest* request,
                            v1::CreateBufferResponse* response) override {
    return stub_.CreateBuffer(Onward(*context).get(), *request, response);
  }

  grpc::Status DeleteBuffer(grpc::ServerContext* context, const v1::DeleteBufferRequest* request,
                            v1::DeleteBufferResponse* response) override {
    return stub_.DeleteBuffer(Onward(*context).get(), *request, response);
  }

  grpc::Status PrepareProgram(grpc::ServerContext* context,
                              const v1::PrepareProgramRequest* request,
                              v1::PrepareProgramResponse* response) override {
    ++relay_.prepares;
    if (relay_.old) return {grpc::UNIMPLEMENTED, ""};
    return stub_.PrepareProgram(Onward(*context).get(), *request, response);
  }

  grpc::Status ExecuteStream(grpc::ServerContext* context,
                             grpc::ServerReaderWriter<v1::ExecuteStreamResponse,
                                                      v1::ExecuteStreamRequest>* client) override {
    const auto onward = Onward(*context);
    const auto gemmd = stub_.ExecuteStream(onward.get());
    std::thread answers([&] {
      for (v1::ExecuteStreamResponse response; gemmd->Read(&response);) {
        for (const auto& result : response.results()) relay_.shared_results += result.calls() > 1;
        client->Write(response);
      }
    });
    for (v1::ExecuteStreamRequest request; client->Read(&request);) {
      for (v1::TaggedProgram& entry : *request.mutable_programs()) Inspect(entry);
      gemmd->Write(request);
    }
    gemmd->WritesDone();
    answers.join();
    return gemmd->Finish();
  }

 private:
  static std::unique_ptr<grpc::ClientContext> Onward(const grpc::ServerContext& context) {
    return grpc::ClientContext::FromServerContext(context);
  }

  void Inspect(v1::TaggedProgram& entry) {
    if (!entry.has_prepared()) {
      ++relay_.ordinary_calls;
      return;
    }
    ++relay_.prepared_entries;
    relay_.prepared_calls += std::max<int>(entry.calls(), 1);
    if (!relay_.old) return;
    entry.clear_prepared();
    entry.clear_calls();
    entry.mutable_program();
  }

  Relay& relay_;
  v1::GemmService::Stub stub_;
  std::unique_ptr<grpc::Server> server_;
};

Relay::Relay(const std::string& server) : service_(std::make_unique<Service>(*this, server)) {}
Relay::~Relay() = default;

}  // namespace gemmd::test
