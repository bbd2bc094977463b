#include "bench/service/echo.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <mutex>
#include <utility>
#include <vector>

#include "client/cpp/transport/channel.h"
#include "client/cpp/wire/cords.h"
#include "echo.grpc.pb.h"

namespace gemmd::bench {
namespace {

constexpr int64_t kChunkBytes = 2 << 20;
constexpr int kConnections = 8;
constexpr int kChunksInFlight = 16;

using Done = std::function<void(const load::Verdict&)>;

absl::Cord Alias(std::span<const std::byte> memory) {
  return absl::MakeCordFromExternal({reinterpret_cast<const char*>(memory.data()), memory.size()},
                                    [] {});
}

Payload CallOnce(Echo::Stub& stub, const Payload& request) {
  grpc::ClientContext context;
  Payload reply;
  const grpc::Status status = stub.Call(&context, request, &reply);
  if (!status.ok()) throw Error(ErrorCode::kUnavailable, "echo: " + status.error_message());
  if (std::cmp_not_equal(reply.data().size(), request.reply_bytes())) {
    throw Error(ErrorCode::kDataLoss, "echo answered with the wrong size");
  }
  return reply;
}

class EchoCaller final : public load::Caller, grpc::ClientBidiReactor<Payloads, Payloads> {
 public:
  EchoCaller(const std::string& address, EchoSizes sizes) : stub_(client::Dial(address)) {
    payload_.set_data(absl::Cord(std::string(sizes.request_bytes, 'e')));
    payload_.set_reply_bytes(sizes.reply_bytes);
    for (int i = 0; i < sizes.per_message; ++i) *message_.add_payloads() = payload_;
    stub_.async()->Stream(&context_, this);
    AddHold();
    StartRead(&reply_);
    StartCall();
  }

  ~EchoCaller() override {
    context_.TryCancel();
    RemoveHold();
    finished_.get_future().wait();
  }

  load::Verdict Call(int64_t /*call*/) override {
    try {
      CallOnce(stub_, payload_);
      return {};
    } catch (const Error& error) {
      return {error};
    }
  }

  void Start(int64_t /*call*/, Done done) override {
    std::unique_lock lock(mutex_);
    if (broken_) {
      lock.unlock();
      return done(Broken());
    }
    waiting_.push_back(std::move(done));
    const bool idle = unwritten_++ == 0;
    lock.unlock();
    if (idle) StartWrite(&message_);
  }

 private:
  static load::Verdict Broken() { return {Error(ErrorCode::kUnavailable, "echo's stream ended")}; }

  void OnWriteDone(bool ok) override {
    std::unique_lock lock(mutex_);
    const bool more = ok && --unwritten_ > 0;
    lock.unlock();
    if (more) StartWrite(&message_);
  }

  void OnReadDone(bool ok) override {
    std::unique_lock lock(mutex_);
    if (!ok) {
      broken_ = true;
      const std::deque<Done> orphans = std::exchange(waiting_, {});
      lock.unlock();
      for (const Done& done : orphans) done(Broken());
      return;
    }
    const Done done = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    const bool wrong = reply_.payloads_size() != message_.payloads_size();
    StartRead(&reply_);
    done({.wrong = wrong});
  }

  void OnDone(const grpc::Status& /*status*/) override { finished_.set_value(); }

  Echo::Stub stub_;
  grpc::ClientContext context_;
  Payload payload_;
  Payloads message_;
  Payloads reply_;
  std::promise<void> finished_;
  std::mutex mutex_;
  std::deque<Done> waiting_;
  int unwritten_ = 0;
  bool broken_ = false;
};

}  // namespace

EchoServer::EchoServer()
    : process_("exec \"$(dirname \"$(readlink /proc/" + std::to_string(getpid()) +
               "/exe)\")/gemmd-echo\""),
      address_(process_.ReadLine().value_or("")) {
  if (address_.empty()) throw std::runtime_error("gemmd-echo did not start");
}

load::Callers EchoServer::Connect(int clients, EchoSizes sizes) const {
  load::Callers callers;
  for (int i = 0; i < clients; ++i)
    callers.push_back(std::make_unique<EchoCaller>(address_, sizes));
  return callers;
}

struct EchoChunks::Connections {
  // Calls move(stub, part) for each chunk of `memory`.
  template <typename Byte, typename Move>
  void ForEachChunk(std::span<Byte> memory, const Move& move) {
    std::atomic<int64_t> next = 0;
    const auto work = [&](Echo::Stub& stub) {
      for (int64_t start = 0; (start = next.fetch_add(kChunkBytes)) < std::ssize(memory);) {
        move(stub, memory.subspan(start, std::min(kChunkBytes, std::ssize(memory) - start)));
      }
    };
    std::vector<std::future<void>> workers(kChunksInFlight);
    for (int i = 0; i < kChunksInFlight; ++i) {
      workers[i] = std::async(std::launch::async, work, std::ref(stubs[i % kConnections]));
    }
    for (std::future<void>& worker : workers) worker.get();
  }

  std::deque<Echo::Stub> stubs;
};

EchoChunks::EchoChunks(const EchoServer& server) : connections_(std::make_unique<Connections>()) {
  for (int i = 0; i < kConnections; ++i) {
    connections_->stubs.emplace_back(client::Dial(server.address()));
  }
}

EchoChunks::~EchoChunks() = default;

void EchoChunks::Send(std::span<const std::byte> memory) const {
  connections_->ForEachChunk(memory, [](Echo::Stub& stub, std::span<const std::byte> part) {
    Payload request;
    request.set_data(Alias(part));
    CallOnce(stub, request);
  });
}

void EchoChunks::Receive(std::span<std::byte> memory) const {
  connections_->ForEachChunk(memory, [](Echo::Stub& stub, std::span<std::byte> part) {
    Payload request;
    request.set_reply_bytes(std::ssize(part));
    client::CopyCord(CallOnce(stub, request).data(), part);
  });
}

}  // namespace gemmd::bench
