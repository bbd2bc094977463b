#include "client/cpp/replicas/pipeline.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include <grpcpp/alarm.h>

#include "client/cpp/replicas/router.h"
#include "client/cpp/replicas/staging.h"
#include "client/cpp/wire/decode.h"

namespace gemmd::client {
namespace {

// Large enough to spread a message's cost over many small products, and small enough that the
// server starts on one message while the next is on its way.
constexpr int64_t kMessageBytes = 256 << 10;
// Enough for one call's upload to overlap another's download.
constexpr int kConcurrentTransfers = 4;

}  // namespace

// Lives until the server has let go of its memory, which may be long after its callback.
class Pipeline::Call final : public Submission, public std::enable_shared_from_this<Call> {
 public:
  Call(Router& router, Program program, Callback<ProgramResult> done, CallContext context)
      : router_(router),
        program_(std::move(program)),
        done_(std::move(done)),
        context_(std::move(context)),
        request_(program_, context_.options),
        retries_(context_.deadline) {
    Submission::program = &request_.tagged;
    deadline = context_.deadline;
    writes = !request_.writes.empty();
    ordered = writes || !request_.reads.empty();
  }

  // Needed once, before anything else is done with it.
  void Join(Pipeline& pipeline) {
    pipeline_ = &pipeline;
    counted_.emplace(pipeline);
    DetourLargeResults(request_, pipeline.instance_);
  }

  const Request& request() const { return request_; }

  // From here on the deadline ends the call at any time, unless the call is claimed.
  void SetAlarm() {
    if (!context_.deadline) return;
    alarm_.emplace().Set(OnWallClock(*context_.deadline), [weak = weak_from_this()](bool due) {
      if (const auto call = due ? weak.lock() : nullptr) {
        call->expired_ = true;
        call->Finish(TimedOut());
      }
    });
  }

  // Prepare, for a call whose alarm is set.
  void Upload() {
    if (!Claim()) {
      failure.emplace(TimedOut());
      return;
    }
    Prepare();
    Unclaim();
  }

  // Makes the message ready to send, or sets `failure`.
  void Prepare() {
    Instance& instance = pipeline_->instance_;
    try {
      temporaries_ = PlaceOperands(request_, instance, context_);
    } catch (const Error& error) {
      failure = Failure::Of(error);
      return;
    }
    bytes = static_cast<int64_t>(request_.message.ByteSizeLong()) + kEnvelopeBytes;
    if (bytes > instance.max_message_bytes()) {  // It would end the stream, and others' calls.
      failure.emplace(Error(ErrorCode::kResourceExhausted,
                            "the program takes " + std::to_string(bytes) +
                                " bytes, over the server's max_message_bytes",
                            ErrorReason::kLimitExceeded));
    }
  }

  // Queues the message on `stream`, or sets `failure`.
  void Send() { failure = stream->Enqueue(shared_from_this()); }

  void Finish(const Error& error) {
    if (Claim()) done_(Outcome<ProgramResult>(Needs::Of(request_).Explain(error)));
  }

  // Ends the call, unless it can be tried on another replica.
  void Fail(const Failure& why) {
    const bool elsewhere =
        why.code() == ErrorCode::kUnavailable || why.code() == ErrorCode::kNotFound;
    if (ordered || !elsewhere) return Finish(why);
    pipeline_->threads_.Post([self = shared_from_this(), why] { self->MoveOn(why); });
  }

  void OnResult(v1::TaggedResult& result) override {
    if (!result.has_error()) {
      if (Claim()) Deliver(result.response());
      return;
    }
    const Failure why = Decode(result.error());
    if (why.reason() != ErrorReason::kReplyTooLarge || repeated_) return Fail(why);
    if (!Claim()) return;
    const std::shared_ptr<Call> again = Successor();
    again->Join(*pipeline_);
    again->repeated_ = true;
    again->writers_before = writers_before;
    DetourAllResults(again->request_);
    if (!pipeline_->Resubmit(again)) done_(Outcome<ProgramResult>(why));
  }

  void OnBreak(const Failure& why) override {
    for (const auto* buffers : {&request_.reads, &request_.writes}) {
      for (const BufferRef* buffer : *buffers) {
        if (buffer->hold) buffer->hold->Retire();
      }
    }
    Fail(why);
  }

  // The pipeline's, under its mutex.
  std::shared_ptr<Stream> stream;  // The one that was open when the call was made.
  uint64_t writers_before = 0;
  bool ready = false;
  bool missed_write = false;       // An earlier call that it needs was never sent.
  std::optional<Failure> failure;  // Why it cannot be sent. Until `ready`, it is Prepare's.

 private:
  static constexpr int64_t kEnvelopeBytes = 64;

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

  // Whether the callback, and the caller's result memory, are this thread's to use.
  bool Claim() { return !claimed_.exchange(true); }

  void Unclaim() {
    claimed_ = false;
    if (expired_) Finish(TimedOut());
  }

  // The same call anew. It takes over the callback, which this one must have claimed.
  std::shared_ptr<Call> Successor() const {
    auto next = std::make_shared<Call>(router_, program_, done_, context_);
    next->retries_ = retries_;
    return next;
  }

  void MoveOn(const Failure& why) {
    ReplicaPtr replica;
    try {
      replica = router_.AfterFailure(Needs::Of(request_), pipeline_->replica_, why, retries_);
    } catch (const Error& error) {
      return Finish(error);
    }
    if (!replica) return Finish(why);
    retries_.Wait();
    if (Claim()) replica->pipeline.Start(Successor());
  }

  void Deliver(const v1::ExecuteResponse& response) {
    temporaries_.clear();
    Fetches fetches;
    ProgramResult result;
    try {
      result = Decode(response, request_.slots, pipeline_->instance_.leases(), fetches);
    } catch (const Error& error) {
      return done_(Outcome<ProgramResult>(error));
    }
    if (fetches.downloads.empty()) return done_(Outcome(std::move(result)));
    Unclaim();  // It may have to wait for a thread.
    pipeline_->threads_.Post([self = shared_from_this(), fetches = std::move(fetches),
                              result = std::move(result)]() mutable {
      if (!self->Claim()) return;
      try {
        self->pipeline_->instance_.transfers().Read(fetches.downloads, self->context_);
      } catch (const Error& error) {
        self->Unclaim();
        return self->Fail(Failure::Of(error));
      }
      self->done_(Outcome(std::move(result)));
    });
  }

  Router& router_;
  Pipeline* pipeline_ = nullptr;
  std::optional<Counted> counted_;
  const Program program_;  // Holds every buffer and shared block that the call uses.
  const Callback<ProgramResult> done_;
  const CallContext context_;
  Request request_;
  Retries retries_;
  std::vector<std::shared_ptr<Hold>> temporaries_;
  std::optional<grpc::Alarm> alarm_;
  std::atomic<bool> claimed_ = false;
  std::atomic<bool> expired_ = false;
  bool repeated_ = false;
};

Pipeline::Pipeline(Replica& replica)
    : replica_(replica), instance_(replica.instance), threads_(kConcurrentTransfers) {}

void Pipeline::Close() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  lock.unlock();
  instance_.transfers().Cancel();
  if (stream_) stream_->Cancel();
  std::unique_lock calls_lock(calls_mutex_);
  no_calls_.wait(calls_lock, [this] { return calls_ == 0; });
}

void Pipeline::Submit(Router& router, Program program, Callback<ProgramResult> done,
                      const CallContext& context) {
  ReplicaPtr replica;  // It outlives `call`, which its destructor would wait for.
  const auto call = std::make_shared<Call>(router, std::move(program), std::move(done), context);
  try {
    replica = router.Choose(Needs::Of(call->request()), context.deadline);
  } catch (const Error& error) {
    return call->Finish(error);
  }
  replica->pipeline.Start(call);
}

void Pipeline::Start(const std::shared_ptr<Call>& call) {
  call->Join(*this);
  if (!NeedsUpload(call->request(), instance_)) {
    call->Prepare();
    call->ready = true;
  }
  call->SetAlarm();
  std::unique_lock lock(mutex_);
  Admit(call, lock);
}

bool Pipeline::Resubmit(const std::shared_ptr<Call>& call) {
  // Later calls may have missed what it writes, or changed what it reads.
  std::unique_lock lock(mutex_);
  const Request& request = call->request();
  if (!request.writes.empty() || (!request.reads.empty() && writers_ != call->writers_before)) {
    return false;
  }
  call->SetAlarm();
  Admit(call, lock);
  return true;
}

void Pipeline::Admit(const std::shared_ptr<Call>& call, std::unique_lock<std::mutex>& lock) {
  if (closing_) {
    lock.unlock();
    return call->Fail(ClientDestroyed());
  }
  if (!stream_ || stream_->ended()) {
    stream_ = Stream::Open(instance_.control(), std::min(kMessageBytes, instance_.chunk_bytes()));
  }
  const Request& request = call->request();
  call->stream = stream_;
  call->failures_seen = stream_->failures();
  call->writers_before = writers_;
  if (!request.writes.empty()) ++writers_;

  if (!call->ready || waiting_footprint_.ConflictsWith(request)) {
    waiting_.push_back(call);
    waiting_footprint_.Add(request);
    if (call->ready) return;
    threads_.Post([this, call] {
      call->Upload();
      Release(*call);
    });
    return;
  }
  if (!call->failure) call->Send();
  lock.unlock();
  if (call->failure) return call->Fail(*call->failure);
  call->stream->FlushSoon();
}

void Pipeline::Release(Call& uploaded) {
  std::vector<std::shared_ptr<Call>> failed;
  std::unique_lock lock(mutex_);
  uploaded.ready = true;
  Footprint held;
  Footprint unwritten;
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    Call& call = **entry;
    if (!call.missed_write) call.missed_write = unwritten.Feeds(call.request());
    if (!call.ready || held.ConflictsWith(call.request())) {
      held.Add(call.request());
      ++entry;
      continue;
    }
    if (closing_) {
      call.failure = ClientDestroyed();
    } else if (call.missed_write) {
      call.failure = MissedWrite();
    }
    if (!call.failure) call.Send();
    if (call.failure) {
      unwritten.Add(call.request());
      failed.push_back(*entry);
    }
    entry = waiting_.erase(entry);
  }
  waiting_footprint_ = std::move(held);
  lock.unlock();
  Flush();
  for (const std::shared_ptr<Call>& call : failed) call->Fail(*call->failure);
}

void Pipeline::Flush() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Stream> stream = stream_;
  lock.unlock();
  if (stream) stream->Flush();
}

}  // namespace gemmd::client
