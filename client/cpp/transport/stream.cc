#include "client/cpp/transport/stream.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "client/cpp/transport/packing.h"
#include "common/wire/error_details.h"
#include "gemmd/v1/service.grpc.pb.h"

namespace gemmd::client {
namespace {

using Submissions = std::vector<std::shared_ptr<Submission>>;

struct Delivery {
  std::shared_ptr<Submission> submission;
  const v1::TaggedResult* result;
  Part part;
};

thread_local Stream* delivering_for = nullptr;

class Reactor final
    : public Stream,
      public std::enable_shared_from_this<Reactor>,
      public grpc::ClientBidiReactor<v1::ExecuteStreamRequest, v1::ExecuteStreamResponse> {
 public:
  Reactor(const Connection& connection, int64_t message_bytes)
      : connection_(connection), stub_(connection.channel()), message_bytes_(message_bytes) {}

  std::optional<Failure> Enqueue(std::shared_ptr<Submission> submission) override {
    const std::lock_guard lock(mutex_);
    if (cancelled_) return ClientDestroyed();
    if (ended_) {
      return Failure(
          {ErrorCode::kUnavailable, "the stream to gemmd at " + connection_.name() + " has ended"});
    }
    if (!Queue(std::move(submission))) return MissedWrite();
    return std::nullopt;
  }

  void Flush() override { Write(0); }
  void FlushSoon() override { Write(delivering_for == this ? message_bytes_ : 0); }

  void Cancel() override {
    std::unique_lock lock(mutex_);
    cancelled_ = true;
    const std::shared_ptr<grpc::ClientContext> context = self_ ? context_ : nullptr;
    const Submissions orphans = context ? Submissions() : TakeUnanswered();
    lock.unlock();
    if (context) context->TryCancel();
    for (const auto& orphan : orphans) orphan->OnBreak(ClientDestroyed());
  }

  bool ended() const override { return ended_; }
  uint64_t failures() const override { return failures_; }

 private:
  // Needs `mutex_`. Refuses a program that may need a write which failed on an earlier call,
  // because the server will not know of it.
  bool Queue(std::shared_ptr<Submission> submission) {
    const uint64_t seen = submission->failures_seen;
    if (submission->ordered && seen < must_have_seen_) {
      if (submission->writes) {
        ++earlier_failures_;
        must_have_seen_ = failures_to_last_write_ = ++failures_;
      }
      return false;
    }
    submission->tag = ++last_tag_;
    submission->failures_seen_on_call = seen - std::min(seen, earlier_failures_);
    submission->sent = false;
    queued_bytes_ += submission->bytes;
    unanswered_.emplace(last_tag_, submission);
    queue_.push_back(std::move(submission));
    return true;
  }

  // Needs `mutex_`. In the order submitted.
  Submissions TakeUnanswered() {
    Submissions all;
    all.reserve(unanswered_.size());
    for (auto& [tag, submission] : unanswered_) all.push_back(std::move(submission));
    std::ranges::sort(all, {}, [](const auto& submission) { return submission->tag; });
    unanswered_.clear();
    queue_.clear();
    queued_bytes_ = 0;
    return all;
  }

  // Starts a message if none is on its way and at least `least_bytes` are queued.
  void Write(int64_t least_bytes) {
    std::unique_lock lock(mutex_);
    if (writing_ || reads_ended_ || writes_ended_ || queue_.empty() || queued_bytes_ < least_bytes)
      return;
    writing_ = true;
    // A call keeps the token that it began with, so it ends once its programs are answered.
    if (self_ && connection_.credentials().token_version() != token_version_) {
      lock.unlock();
      return StartWritesDone();
    }
    for (int64_t packed = 0; packed < message_bytes_ && !queue_.empty(); queue_.pop_front()) {
      Submission& next = *queue_.front();
      if (packed > 0 && next.bytes > message_bytes_) break;
      next.sent = true;
      packed += next.bytes;
      queued_bytes_ -= next.bytes;
      lent_.push_back(std::move(queue_.front()));
    }
    const bool starts_call = !self_;
    if (starts_call) {
      self_ = shared_from_this();
      context_ = std::make_shared<grpc::ClientContext>();
      takes_packs_ = false;
    }
    const bool packs = takes_packs_;
    lock.unlock();
    auto* message = google::protobuf::Arena::Create<v1::ExecuteStreamRequest>(&outgoing_arena_);
    Pack(lent_, packs, *message);
    if (!starts_call) return StartWrite(message);
    token_version_ = connection_.credentials().Authorize(*context_);
    stub_.async()->ExecuteStream(context_.get(), this);
    // Writes start outside gRPC's callbacks. The hold goes when no more of them can.
    AddHold();
    Read();
    StartWrite(message);
    StartCall();
  }

  void OnWriteDone(bool ok) override {
    outgoing_arena_.Reset();
    lent_.clear();
    std::unique_lock lock(mutex_);
    writing_ = false;
    writes_ended_ = !ok;
    const bool last = reads_ended_;
    lock.unlock();
    if (last) return RemoveHold();
    Flush();
  }

  void OnWritesDoneDone(bool /*ok*/) override { OnWriteDone(false); }

  void Read() {
    google::protobuf::ArenaOptions options;
    options.start_block_size = 8 << 10;  // About 16 small results.
    incoming_arena_ = std::make_unique<google::protobuf::Arena>(options);
    incoming_ = google::protobuf::Arena::Create<v1::ExecuteStreamResponse>(incoming_arena_.get());
    StartRead(incoming_);
  }

  // Needs `mutex_`.
  void TakeAnswered(const v1::TaggedResult& result, std::vector<Delivery>& deliveries) {
    const int64_t calls = std::clamp<int64_t>(result.calls(), 1, kMostCallsInPack);
    // The call for an unknown handle is sent again, ahead of all that depend on it.
    const bool fails_writes =
        result.has_error() && result.error().reason() != v1::ERROR_REASON_PROGRAM_NOT_FOUND;
    for (int64_t i = 0; i < calls; ++i) {
      if (result.has_error()) ++failures_;
      auto entry = unanswered_.extract(result.tag() + i);
      if (!entry) continue;
      const Submission& submission = *entry.mapped();
      if (fails_writes && submission.writes) failures_to_last_write_ = failures_;
      if (submission.payload->form && !result.response().results().empty()) takes_packs_ = true;
      deliveries.push_back({std::move(entry.mapped()), &result, {i, calls}});
    }
  }

  void OnReadDone(bool ok) override {
    std::unique_lock lock(mutex_);
    if (!ok) {
      reads_ended_ = true;
      const bool last = !writing_;
      lock.unlock();
      if (last) RemoveHold();
      return;
    }
    const std::unique_ptr<google::protobuf::Arena> arena = std::move(incoming_arena_);
    std::vector<Delivery> deliveries;
    deliveries.reserve(incoming_->results_size());
    for (const v1::TaggedResult& result : incoming_->results()) TakeAnswered(result, deliveries);
    lock.unlock();
    // The next message arrives, on another thread, while this one is delivered.
    Read();
    Stream* const outer = std::exchange(delivering_for, this);
    for (auto& [submission, result, part] : deliveries) {
      std::exchange(submission, nullptr)->OnResult(*result, part);
    }
    delivering_for = outer;
    Flush();
  }

  void OnDone(const grpc::Status& status) override {
    const bool goes_on = GoesOnAfter(status);
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Reactor> self = std::move(self_);
    Submissions orphans = TakeUnanswered();
    if (!cancelled_ && goes_on) {
      reads_ended_ = writes_ended_ = false;
      earlier_failures_ = failures_;
      must_have_seen_ = failures_to_last_write_;
      std::erase_if(orphans, [this](const auto& orphan) { return Queue(orphan); });
      lock.unlock();
      Flush();
      for (const auto& orphan : orphans) orphan->OnBreak(MissedWrite());
      return;
    }
    ended_ = true;
    const bool cancelled = cancelled_;
    lock.unlock();
    if (orphans.empty()) return;
    const grpc::Status closed(grpc::UNAVAILABLE, "it closed the stream");
    Failure failure =
        cancelled ? ClientDestroyed() : connection_.FailureOf(status.ok() ? closed : status);
    const bool lost = failure.lost || cancelled;
    for (const auto& orphan : orphans) {
      failure.lost = lost && orphan->sent;
      orphan->OnBreak(failure);
    }
  }

  // Whether the unanswered programs have not run, and a new call would take them.
  bool GoesOnAfter(const grpc::Status& status) const {
    if (status.ok() || status.error_code() == grpc::UNAUTHENTICATED) {
      return connection_.credentials().HasTokenAfter(token_version_);
    }
    return wire::ReasonOf(status) == v1::ERROR_REASON_STREAM_EXPIRED;
  }

  const Connection& connection_;
  v1::GemmService::Stub stub_;
  const int64_t message_bytes_;
  // These four belong to whoever set `writing_`. The message borrows its programs.
  int token_version_ = 0;
  alignas(16) char outgoing_block_[8 << 10];
  google::protobuf::Arena outgoing_arena_{outgoing_block_, sizeof(outgoing_block_)};
  Submissions lent_;
  std::unique_ptr<google::protobuf::Arena> incoming_arena_;
  v1::ExecuteStreamResponse* incoming_ = nullptr;

  std::mutex mutex_;
  std::shared_ptr<Reactor> self_;  // While a call is in progress.
  std::shared_ptr<grpc::ClientContext> context_;
  std::deque<std::shared_ptr<Submission>> queue_;
  int64_t queued_bytes_ = 0;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Submission>> unanswered_;
  uint64_t last_tag_ = 0;
  bool writing_ = false;
  bool writes_ended_ = false;
  bool reads_ended_ = false;
  // Whether this call's server has run a prepared program. One from before those would answer only
  // the first call of a pack.
  bool takes_packs_ = false;
  bool cancelled_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<uint64_t> failures_ = 0;
  uint64_t earlier_failures_ = 0;  // Those that the server has not counted on the present call.
  uint64_t failures_to_last_write_ = 0;
  uint64_t must_have_seen_ = 0;
};

}  // namespace

void Stream::FlushHeld() {
  if (delivering_for != nullptr) delivering_for->Flush();
}

std::shared_ptr<Stream> Stream::Open(const Connection& connection, int64_t message_bytes) {
  return std::make_shared<Reactor>(connection, message_bytes);
}

}  // namespace gemmd::client
