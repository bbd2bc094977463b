#include "client/cpp/replicas/pipeline.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include <grpcpp/alarm.h>

#include "client/cpp/replicas/router.h"

namespace gemmd::client {
namespace {

// Large enough to spread a message's cost over many small products, and small enough that the
// server starts on one message while the next is on its way.
constexpr int64_t kMessageBytes = 256 << 10;
constexpr int64_t kEnvelopeBytes = 64;
// Enough for one call's upload to overlap another's download.
constexpr int kConcurrentTransfers = 4;

}  // namespace

// Lives until the server has let go of its memory, which may be long after its callback.
//
// Whoever has claimed it may use its work, the caller's memory and the callback. The callback's
// claim is for good.
class Pipeline::Call final : public Submission,
                             public Turn,
                             public std::enable_shared_from_this<Call> {
 public:
  Call(Router& router, std::unique_ptr<Work> work, Callback<ProgramResult> done,
       CallContext context)
      : footprint(work->footprint()),
        router_(router),
        work_(std::move(work)),
        done_(std::move(done)),
        context_(std::move(context)),
        retries_(context_.deadline) {
    deadline = context_.deadline;
    writes = !footprint.writes.empty();
    ordered = writes || !footprint.reads.empty();
  }

  // Needed once. Returns whether it is staged, or has failed, without blocking.
  bool Join(Pipeline& pipeline) {
    pipeline_ = &pipeline;
    counted_.emplace(pipeline);
    const bool staged = Stage(/*may_block=*/false);
    if (deadline) SetAlarm();
    return staged;
  }

  // Blocks until it is staged, or has failed.
  void StageSlowly() {
    if (!Claim()) {
      failure.emplace(TimedOut());
      return;
    }
    Stage(/*may_block=*/true);
    Unclaim();
  }

  // Any name may be writable, and be written by a call that is yet to come.
  bool has_buffers() const { return ordered || !footprint.named.empty(); }
  // Whether its place in the order must be kept until the server has answered.
  bool provisional() const { return has_buffers() && payload != nullptr && payload->form; }

  void Finish(const Error& error) {
    if (Claim()) done_(Outcome<ProgramResult>(Needs::Of(footprint).Explain(error)));
  }

  // Ends the call, unless it can be tried on another replica.
  void Fail(const Failure& why) {
    const bool elsewhere =
        why.code() == ErrorCode::kUnavailable || why.code() == ErrorCode::kNotFound;
    if (ordered || !elsewhere) return Finish(why);
    Lock lock(pipeline_->mutex_);
    const bool overtaken = pipeline_->UsesWrittenName(footprint);
    lock.unlock();
    if (overtaken) return Finish(why);
    pipeline_->threads_.Post([self = shared_from_this(), why] { self->MoveOn(why); });
  }

  void OnResult(const v1::TaggedResult& result, Part part) override {
    if (!Claim()) return Settle(result.has_error());
    if (result.has_error()) return Refused(Decode(result.error()));
    const Answer answer = {result.response().results(), result.response().stats(), part};
    Fetches fetches;
    ProgramResult decoded;
    try {
      decoded = work_->Finish(pipeline_->instance_, answer, fetches);
    } catch (const Error& error) {
      if (error.reason() == ErrorReason::kProgramNotFound) return Refused(Failure(error));
      Settle(false);
      return done_(Outcome<ProgramResult>(error));
    }
    Settle(false);
    if (fetches.downloads.empty()) return done_(Outcome(std::move(decoded)));
    Unclaim();  // It may have to wait for a thread.
    pipeline_->threads_.Post(
        [self = shared_from_this(), fetches = std::move(fetches),
         decoded = std::move(decoded)]() mutable { self->Download(fetches, std::move(decoded)); });
  }

  void OnBreak(const Failure& why) override {
    for (const auto* buffers : {&footprint.reads, &footprint.writes}) {
      for (const BufferRef* buffer : *buffers) {
        if (buffer->hold) buffer->hold->Retire();
      }
    }
    Settle(false);  // The stream refuses what depends on it.
    Fail(why);
  }

  const Footprint& footprint;
  // The pipeline's, under its mutex.
  std::shared_ptr<Stream> stream;  // The one that was open when the call was made.
  uint64_t writers_before = 0;
  bool ready = false;              // It is staged or has failed, and waits only for its turn.
  std::optional<Failure> failure;  // Why it cannot be sent. Until `ready`, it is the stager's.

 private:
  // Keeps the pipeline from being destroyed.
  class Counted {
   public:
    explicit Counted(Pipeline& pipeline) : pipeline_(pipeline) {
      const std::lock_guard lock(pipeline_.calls_mutex_);
      ++pipeline_.calls_;
    }
    ~Counted() {
      const std::lock_guard lock(pipeline_.calls_mutex_);
      if (--pipeline_.calls_ == 0) pipeline_.no_calls_.notify_all();
    }

   private:
    Pipeline& pipeline_;
  };

  bool Claim() { return !claimed_.exchange(true); }

  void Unclaim() {
    claimed_ = false;
    if (expired_) Finish(TimedOut());
  }

  // Whatever blocks under a claim has the same deadline.
  void SetAlarm() {
    alarm_.emplace().Set(OnWallClock(*deadline), [weak = weak_from_this()](bool due) {
      if (const auto call = due ? weak.lock() : nullptr) {
        call->expired_ = true;
        call->Finish(TimedOut());
      }
    });
  }

  bool Stage(bool may_block) {
    Instance& instance = pipeline_->instance_;
    try {
      payload = work_->Stage(instance, context_, may_block);
    } catch (const Error& error) {
      failure = Failure::Of(error);
      return true;
    }
    if (payload == nullptr) return false;
    bytes = payload->bytes() + kEnvelopeBytes;
    if (bytes > instance.max_message_bytes()) {  // It would end the stream, and others' calls.
      failure.emplace(Error(ErrorCode::kResourceExhausted,
                            "the program takes " + std::to_string(bytes) +
                                " bytes, over the server's max_message_bytes",
                            ErrorReason::kLimitExceeded));
    }
    return true;
  }

  void Settle(bool failed) {
    if (provisional()) pipeline_->Settle(*this, failed);
  }

  // Gives up the claim.
  void Refused(const Failure& why) {
    const bool recovers = work_->Recover(pipeline_->instance_, why);
    Unclaim();
    if (recovers && pipeline_->Resend(shared_from_this(), why)) return;
    Settle(true);
    Fail(why);
  }

  void Download(const Fetches& fetches, ProgramResult result) {
    if (!Claim()) return;
    try {
      pipeline_->instance_.transfers().Read(fetches.downloads, context_);
    } catch (const Error& error) {
      Unclaim();
      return Fail(Failure::Of(error));
    }
    done_(Outcome(std::move(result)));
  }

  // A new call takes over the work and the callback.
  void MoveOn(const Failure& why) {
    ReplicaPtr replica;
    try {
      replica = router_.AfterFailure(Needs::Of(footprint), pipeline_->replica_, why, retries_);
    } catch (const Error& error) {
      return Finish(error);
    }
    if (!replica) return Finish(why);
    retries_.Wait();
    if (!Claim()) return;
    const auto next = std::make_shared<Call>(router_, std::move(work_), std::move(done_), context_);
    next->retries_ = retries_;
    replica->pipeline.Start(next);
  }

  Router& router_;
  Pipeline* pipeline_ = nullptr;
  std::optional<Counted> counted_;
  std::unique_ptr<Work> work_;  // Holds every buffer and shared block that the call uses.
  Callback<ProgramResult> done_;
  const CallContext context_;
  Retries retries_;
  std::optional<grpc::Alarm> alarm_;
  std::atomic<bool> claimed_ = false;
  std::atomic<bool> expired_ = false;
};

Pipeline::Pipeline(Replica& replica)
    : replica_(replica), instance_(replica.instance), threads_(kConcurrentTransfers) {}

void Pipeline::Close() {
  Lock lock(mutex_);
  closing_ = true;
  lock.unlock();
  instance_.transfers().Cancel();
  if (stream_) stream_->Cancel();
  Lock calls_lock(calls_mutex_);
  no_calls_.wait(calls_lock, [this] { return calls_ == 0; });
}

void Pipeline::Submit(Router& router, std::unique_ptr<Work> work, Callback<ProgramResult> done,
                      const CallOptions& options) {
  ReplicaPtr replica;  // It outlives `call`, which its destructor would wait for.
  const auto call =
      std::make_shared<Call>(router, std::move(work), std::move(done), CallContext(options));
  try {
    replica = router.Choose(Needs::Of(call->footprint), call->deadline);
  } catch (const Error& error) {
    return call->Finish(error);
  }
  replica->pipeline.Start(call);
}

void Pipeline::Start(const std::shared_ptr<Call>& call) {
  const bool staged = call->Join(*this);
  Lock lock(mutex_);
  if (closing_) {
    lock.unlock();
    return call->Fail(ClientDestroyed());
  }
  if (!stream_ || stream_->ended()) {
    stream_ = Stream::Open(instance_.control(), std::min(kMessageBytes, instance_.chunk_bytes()));
  }
  call->stream = stream_;
  call->failures_seen = stream_->failures();
  call->writers_before = writers_;
  if (call->writes) ++writers_;
  for (const BufferRef* buffer : call->footprint.writes) {
    if (const std::string name = AliasOf(*buffer); !name.empty()) WrittenBit(name) = true;
  }
  call->ordered = call->ordered || UsesWrittenName(call->footprint);
  if (call->has_buffers() && (!staged || call->provisional() || !ordering_.empty())) {
    ordering_.Enter(call, call->footprint);
  }
  if (!staged) return StageLater(call);
  call->ready = true;
  Advance({call}, lock);
}

bool Pipeline::Resend(const std::shared_ptr<Call>& call, const Error& refusal) {
  const Lock lock(mutex_);
  // The server has noted the writes as failed, unless it did not know the program.
  if (call->writes && refusal.reason() != ErrorReason::kProgramNotFound) return false;
  if (call->has_buffers() && !call->entered()) {
    // Later calls may have changed what it reads.
    if (writers_ != call->writers_before && (call->ordered || UsesWrittenName(call->footprint)))
      return false;
    ordering_.Enter(call, call->footprint);
  }
  StageLater(call);
  return true;
}

void Pipeline::Settle(Call& call, bool failed) {
  Lock lock(mutex_);
  Calls due;
  Leave(call, failed, due);
  if (!due.empty()) Advance(std::move(due), lock);
}

bool Pipeline::UsesWrittenName(const Footprint& footprint) {
  return writers_ > 0 &&
         std::ranges::any_of(footprint.named, [this](const BufferRef* buffer) -> bool {
           return WrittenBit(buffer->name);
         });
}

void Pipeline::StageLater(const std::shared_ptr<Call>& call) {
  threads_.Post([this, call] {
    call->StageSlowly();
    Lock lock(mutex_);
    call->ready = true;
    Advance({call}, lock);
  });
}

void Pipeline::Leave(Call& call, bool failed, Calls& due) {
  if (!call.entered()) return;
  for (const std::shared_ptr<Turn>& turn : ordering_.Leave(call, failed)) {
    due.push_back(std::static_pointer_cast<Call>(turn));
  }
}

void Pipeline::Advance(Calls due, Lock& lock) {
  Calls failed;
  for (size_t i = 0; i < due.size(); ++i) {
    Call& call = *due[i];
    if (!call.ready || call.blocked()) continue;
    call.ready = false;
    if (closing_) {
      call.failure = ClientDestroyed();
    } else if (call.missed_write()) {
      call.failure = MissedWrite();
    }
    const bool provisional = call.provisional();
    if (!call.failure) call.failure = call.stream->Enqueue(due[i]);
    if (call.failure) failed.push_back(due[i]);
    if (call.failure || !provisional) Leave(call, call.failure.has_value(), due);
  }
  const std::shared_ptr<Stream> stream = stream_;
  lock.unlock();
  stream->FlushSoon();
  for (const std::shared_ptr<Call>& call : failed) call->Fail(*call->failure);
}

}  // namespace gemmd::client
