// The echo service, with gemmd's transport settings, on a free loopback port. Prints its address,
// and ends when nobody reads its output any more.
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <deque>
#include <mutex>
#include <string>
#include <utility>

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/wire/transport.h"
#include "echo.grpc.pb.h"

namespace gemmd::bench {
namespace {

// Answers share one block of memory, so they cost no copy.
void Answer(const Payload& request, Payload& reply) {
  static const std::string kBytes(4 << 20, 'e');
  reply.set_data(
      absl::MakeCordFromExternal(std::string_view(kBytes).substr(0, request.reply_bytes()), [] {}));
}

// Reads the next message while earlier answers are still being written.
class EchoStream final : public grpc::ServerBidiReactor<Payloads, Payloads> {
 public:
  EchoStream() { StartRead(&request_); }

 private:
  void OnReadDone(bool ok) override {
    Payloads reply;
    if (ok) {
      for (const Payload& payload : request_.payloads()) Answer(payload, *reply.add_payloads());
    }
    std::unique_lock lock(mutex_);
    const bool idle = replies_.empty();
    const Payloads* next = ok ? &replies_.emplace_back(std::move(reply)) : nullptr;
    ended_ = !ok;
    lock.unlock();
    if (idle && !ok) return Finish(grpc::Status::OK);
    if (idle) StartWrite(next);
    if (ok) StartRead(&request_);
  }

  void OnWriteDone(bool /*ok*/) override {
    std::unique_lock lock(mutex_);
    replies_.pop_front();
    const Payloads* next = replies_.empty() ? nullptr : &replies_.front();
    const bool ended = ended_;
    lock.unlock();
    if (next != nullptr) return StartWrite(next);
    if (ended) Finish(grpc::Status::OK);
  }

  void OnDone() override { delete this; }

  Payloads request_;
  std::mutex mutex_;
  std::deque<Payloads> replies_;  // The first is being written.
  bool ended_ = false;
};

class EchoService final : public Echo::CallbackService {
  grpc::ServerUnaryReactor* Call(grpc::CallbackServerContext* context, const Payload* request,
                                 Payload* reply) override {
    Answer(*request, *reply);
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  grpc::ServerBidiReactor<Payloads, Payloads>* Stream(
      grpc::CallbackServerContext* /*context*/) override {
    return new EchoStream;
  }
};

}  // namespace
}  // namespace gemmd::bench

int main() {
  gemmd::bench::EchoService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  for (const auto& [name, value] : gemmd::wire::kTransportArguments) {
    builder.AddChannelArgument(name, value);
  }
  builder.SetMaxReceiveMessageSize(-1);
  builder.RegisterService(&service);
  const auto server = builder.BuildAndStart();
  if (!server) return 1;
  std::printf("127.0.0.1:%d\n", port);
  std::fflush(stdout);
  pollfd reader_gone = {.fd = STDOUT_FILENO};
  while (poll(&reader_gone, 1, -1) < 0 && errno == EINTR) {
  }
  server->Shutdown(std::chrono::system_clock::now());
}
