#include "client/cpp/pipeline.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include <grpcpp/alarm.h>

#include "client/cpp/decode.h"
#include "client/cpp/staging.h"

namespace gemmd::client {
namespace {

// Large enough to spread a message's cost over many small products, and small enough that the
// server starts on one message while the next is on its way.
constexpr int64_t kMessageBytes = 256 << 10;
// Enough for one call's upload to overlap another's download.
constexpr int kConcurrentTransfers = 4;

}  // namespace

// Lives until the server has let go of its memory, which may be long after its callback.
class Pipeline::Call final : public Receiver, public std::enable_shared_from_this<Call> {
 public:
  Call(Pipeline& pipeline, Program program, Callback<ProgramResult> done, CallContext context)
      : pipeline_(pipeline),
        counted_(pipeline),
        program_(std::move(program)),
        done_(std::move(done)),
        context_(std::move(context)),
        request_(program_, context_.options) {
    DetourLargeResults(request_, pipeline_.instance_);
  }

  const Request& request() const { return request_; }

  // Makes the message ready to send, or sets `failure`. From here on the caller's operands are no
  // longer read, so the deadline can end the call at any time.
  void Prepare() {
    Instance& instance = pipeline_.instance_;
    try {
      temporaries_ = PlaceOperands(request_, instance, context_);
    } catch (const Error& error) {
      failure = error;
      return;
    }
    bytes_ = static_cast<int64_t>(request_.message.ByteSizeLong()) + kEnvelopeBytes;
    if (bytes_ > instance.max_message_bytes()) {  // It would end the stream, and others' calls.
      failure.emplace(ErrorCode::kResourceExhausted,
                      "the program takes " + std::to_string(bytes_) +
                          " bytes, over the server's max_message_bytes",
                      ErrorReason::kLimitExceeded);
    } else if (context_.deadline) {
      alarm_.emplace().Set(OnWallClock(*context_.deadline), [weak = weak_from_this()](bool due) {
        if (const auto call = due ? weak.lock() : nullptr) {
          call->Fail({ErrorCode::kDeadlineExceeded, "the call's timeout has passed"});
        }
      });
    }
  }

  // Queues the message on `stream`, or sets `failure`.
  void Send() {
    request_.tagged.set_failures_seen(failures_seen);
    if (!stream->Enqueue(request_.tagged, bytes_, context_.deadline, shared_from_this())) {
      failure.emplace(
          ErrorCode::kUnavailable,
          "the stream to gemmd at " + pipeline_.instance_.control().address() + " has ended");
    }
  }

  void Fail(const Error& error) {
    if (Claim()) done_(Outcome<ProgramResult>(error));
  }

  void OnResult(v1::TaggedResult& result) override {
    if (!Claim()) return;
    if (!result.has_error()) return Deliver(result.response());
    const Error error(static_cast<ErrorCode>(result.error().code()), result.error().message(),
                      static_cast<ErrorReason>(result.error().reason()));
    if (error.reason() == ErrorReason::kReplyTooLarge && !repeated_) {
      auto again = std::make_shared<Call>(pipeline_, program_, done_, context_);
      again->repeated_ = true;
      again->writers_before = writers_before;
      DetourAllResults(again->request_);
      if (pipeline_.Resubmit(again)) return;
    }
    done_(Outcome<ProgramResult>(error));
  }

  void OnBreak(const Error& error) override {
    for (const auto* buffers : {&request_.reads, &request_.writes}) {
      for (const BufferRef* buffer : *buffers) {
        if (buffer->hold) buffer->hold->Retire();
      }
    }
    Fail(error);
  }

  // The pipeline's, under its mutex.
  std::shared_ptr<Stream> stream;  // The one that was open when the call was made.
  uint64_t failures_seen = 0;
  uint64_t writers_before = 0;
  bool ready = false;
  bool missed_write = false;     // An earlier call that it needs was never sent.
  std::optional<Error> failure;  // Why it cannot be sent. Until `ready`, it is Prepare's.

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

  void Deliver(const v1::ExecuteResponse& response) {
    temporaries_.clear();
    Fetches fetches;
    ProgramResult result;
    try {
      result = Decode(response, request_.slots, pipeline_.instance_.leases(), fetches);
    } catch (const Error& error) {
      return done_(Outcome<ProgramResult>(error));
    }
    if (fetches.downloads.empty()) return done_(Outcome(std::move(result)));
    pipeline_.threads_.Post([self = shared_from_this(), fetches = std::move(fetches),
                             result = std::move(result)]() mutable {
      try {
        self->pipeline_.instance_.transfers().Read(fetches.downloads, self->context_);
      } catch (const Error& error) {
        return self->done_(Outcome<ProgramResult>(error));
      }
      self->done_(Outcome(std::move(result)));
    });
  }

  Pipeline& pipeline_;
  const Counted counted_;
  const Program program_;  // Holds every buffer and shared block that the call uses.
  const Callback<ProgramResult> done_;
  const CallContext context_;
  Request request_;
  int64_t bytes_ = 0;
  std::vector<std::shared_ptr<Hold>> temporaries_;
  std::optional<grpc::Alarm> alarm_;
  std::atomic<bool> claimed_ = false;
  bool repeated_ = false;
};

Pipeline::Pipeline(Instance& instance) : instance_(instance), threads_(kConcurrentTransfers) {}

void Pipeline::Close() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  lock.unlock();
  instance_.transfers().Cancel();
  if (stream_) stream_->Cancel();
  std::unique_lock calls_lock(calls_mutex_);
  no_calls_.wait(calls_lock, [this] { return calls_ == 0; });
}

void Pipeline::Submit(Program program, Callback<ProgramResult> done, const CallContext& context) {
  const auto call = std::make_shared<Call>(*this, std::move(program), std::move(done), context);
  if (!NeedsUpload(call->request(), instance_)) {
    call->Prepare();
    call->ready = true;
  }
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
  Admit(call, lock);
  return true;
}

void Pipeline::Admit(const std::shared_ptr<Call>& call, std::unique_lock<std::mutex>& lock) {
  if (closing_) {
    lock.unlock();
    return call->Fail({ErrorCode::kCancelled, "the client was destroyed"});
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
      call->Prepare();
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
      call.failure.emplace(ErrorCode::kCancelled, "the client was destroyed");
    } else if (call.missed_write) {
      call.failure.emplace(ErrorCode::kAborted, "an earlier write that this call needs has failed",
                           ErrorReason::kDependencyFailed);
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
