#include "client/cpp/stream.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "client/cpp/encode.h"
#include "gemmd/v1/service.grpc.pb.h"

namespace gemmd::client {
namespace {

thread_local const Stream* delivering_for = nullptr;

class Reactor final
    : public Stream,
      public grpc::ClientBidiReactor<v1::ExecuteStreamRequest, v1::ExecuteStreamResponse> {
 public:
  Reactor(const Connection& connection, int64_t message_bytes)
      : connection_(connection), stub_(connection.channel()), message_bytes_(message_bytes) {}

  void Start(std::shared_ptr<Reactor> self) {
    self_ = std::move(self);
    stub_.async()->ExecuteStream(&context_, this);
    // Writes start outside gRPC's callbacks. The hold goes when no more of them can.
    AddHold();
    Read();
    StartCall();
  }

  bool Enqueue(v1::TaggedProgram& program, int64_t bytes, Deadline deadline,
               std::shared_ptr<Receiver> receiver) override {
    const std::lock_guard lock(mutex_);
    if (ended_) return false;
    program.set_tag(++last_tag_);
    receivers_.emplace(last_tag_, receiver);
    queue_.push_back({{std::move(receiver), &program}, bytes, deadline});
    queued_bytes_ += bytes;
    return true;
  }

  void Flush() override { Write(0); }
  void FlushSoon() override { Write(delivering_for == this ? message_bytes_ : 0); }
  void Cancel() override { context_.TryCancel(); }
  bool ended() const override { return ended_; }
  uint64_t failures() const override { return failures_; }

 private:
  struct Queued {
    std::shared_ptr<v1::TaggedProgram> program;
    int64_t bytes;
    Deadline deadline;
  };

  // Starts a message if none is on its way and at least `least_bytes` are queued.
  void Write(int64_t least_bytes) {
    std::unique_lock lock(mutex_);
    if (writing_ || ended_ || write_failed_ || queue_.empty() || queued_bytes_ < least_bytes)
      return;
    writing_ = true;
    for (int64_t packed = 0; packed < message_bytes_ && !queue_.empty(); queue_.pop_front()) {
      Queued& next = queue_.front();
      if (packed > 0 && next.bytes > message_bytes_) break;
      if (next.deadline) {
        const Clock::duration left = std::max(*next.deadline - Clock::now(), Clock::duration(1));
        Encode(left, *next.program->mutable_timeout());
      }
      outgoing_.mutable_programs()->UnsafeArenaAddAllocated(next.program.get());
      lent_.push_back(std::move(next.program));
      packed += next.bytes;
      queued_bytes_ -= next.bytes;
    }
    lock.unlock();
    StartWrite(&outgoing_);
  }

  void OnWriteDone(bool ok) override {
    outgoing_.mutable_programs()->UnsafeArenaExtractSubrange(0, outgoing_.programs_size(), nullptr);
    lent_.clear();
    std::unique_lock lock(mutex_);
    writing_ = false;
    write_failed_ = !ok;
    const bool last = ended_;
    lock.unlock();
    if (last) return RemoveHold();
    Flush();
  }

  void Read() {
    google::protobuf::ArenaOptions options;
    options.start_block_size = 8 << 10;  // About 16 small results.
    incoming_arena_ = std::make_unique<google::protobuf::Arena>(options);
    incoming_ = google::protobuf::Arena::Create<v1::ExecuteStreamResponse>(incoming_arena_.get());
    StartRead(incoming_);
  }

  void OnReadDone(bool ok) override {
    std::unique_lock lock(mutex_);
    if (!ok) {
      ended_ = true;
      const bool last = !writing_;
      lock.unlock();
      if (last) RemoveHold();
      return;
    }
    const std::unique_ptr<google::protobuf::Arena> arena = std::move(incoming_arena_);
    v1::ExecuteStreamResponse& response = *incoming_;
    std::vector<std::shared_ptr<Receiver>> receivers;
    receivers.reserve(response.results_size());
    for (const v1::TaggedResult& result : response.results()) {
      if (result.has_error()) ++failures_;
      auto entry = receivers_.extract(result.tag());
      receivers.push_back(entry ? std::move(entry.mapped()) : nullptr);
    }
    lock.unlock();
    // The next message arrives, on another thread, while this one is delivered.
    Read();
    const Stream* const outer = std::exchange(delivering_for, this);
    for (int i = 0; i < response.results_size(); ++i) {
      if (const auto receiver = std::move(receivers[i])) {
        receiver->OnResult(*response.mutable_results(i));
      }
    }
    delivering_for = outer;
    Flush();
  }

  void OnDone(const grpc::Status& status) override {
    const std::shared_ptr<Reactor> self = std::move(self_);
    std::unique_lock lock(mutex_);
    const auto orphans = std::exchange(receivers_, {});
    const auto unsent = std::exchange(queue_, {});
    lock.unlock();
    if (orphans.empty()) return;
    const Error error = connection_.ErrorOf(
        status.ok() ? grpc::Status(grpc::UNAVAILABLE, "it closed the stream") : status);
    for (const auto& [tag, receiver] : orphans) receiver->OnBreak(error);
  }

  const Connection& connection_;
  v1::GemmService::Stub stub_;
  const int64_t message_bytes_;
  grpc::ClientContext context_;
  std::shared_ptr<Reactor> self_;
  // These two belong to whoever set `writing_`. The message borrows its programs.
  v1::ExecuteStreamRequest outgoing_;
  std::vector<std::shared_ptr<v1::TaggedProgram>> lent_;
  std::unique_ptr<google::protobuf::Arena> incoming_arena_;
  v1::ExecuteStreamResponse* incoming_ = nullptr;

  std::mutex mutex_;
  std::deque<Queued> queue_;
  int64_t queued_bytes_ = 0;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Receiver>> receivers_;
  uint64_t last_tag_ = 0;
  bool writing_ = false;
  bool write_failed_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<uint64_t> failures_ = 0;
};

}  // namespace

std::shared_ptr<Stream> Stream::Open(const Connection& connection, int64_t message_bytes) {
  auto reactor = std::make_shared<Reactor>(connection, message_bytes);
  reactor->Start(reactor);
  return reactor;
}

}  // namespace gemmd::client
