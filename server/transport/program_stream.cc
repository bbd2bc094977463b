#include "server/transport/program_stream.h"

#include <deque>

#include <absl/cleanup/cleanup.h>
#include <absl/container/flat_hash_map.h>

#include "common/wire/attendant.h"
#include "server/calls/call.h"
#include "server/calls/failed_writes.h"
#include "server/calls/packed_calls.h"
#include "server/decode/decoder.h"
#include "server/transport/grpc_wire.h"
#include "server/transport/refusal.h"

namespace gemmd::server {
namespace {

constexpr int64_t kPackedBytes = 1 << 20;
// What a program counts as at least, which bounds how many a stream can have outstanding.
constexpr int64_t kLeastCharge = 16 << 10;
// A long message reaches the scheduler in parts, so that the device starts while the rest decodes.
constexpr size_t kProgramsPerSubmit = 64;
// The next message may arrive while one of up to this size is decoded.
constexpr size_t kReadAheadBytes = 1 << 20;
// A message that waits longer for room in the window counts against its tenant's queued bytes.
constexpr absl::Duration kFreeWait = absl::Milliseconds(500);

// A message whose programs have not all been decoded.
struct Arrival {
  explicit Arrival(size_t size) : bytes(size) {}

  SmallArena<(16 << 10)> arena;  // Enough for about 16 small programs.
  v1::ExecuteStreamRequest& request =
      *google::protobuf::Arena::Create<v1::ExecuteStreamRequest>(arena.get());
  const size_t bytes;
  const absl::Time time = absl::Now();
  int next_program = 0;
  std::optional<PackedCalls> calls;  // Of the program that is being decoded.
  Budget::Reservation held;
};

}  // namespace

// One read is outstanding while the window has room, and one write while there are results. Each
// program holds its share of the window from when it is decoded until its result has been written.
class ProgramStreams::Stream final : public ProgramReactor {
 public:
  Stream(ProgramStreams& owner, grpc::CallbackServerContext& context, Account& account)
      : owner_(owner),
        services_(owner.services_),
        context_(context),
        account_(account),
        deadline_(absl::FromChrono(context.deadline())) {}

  // Starts the stream, or carries on with it. With an error, closes it.
  void Proceed(const absl::Status& closed) {
    mutex_.lock();
    closed_.Update(closed);
    AdvanceAndUnlock();
  }

  // Why the stream should close, if it should.
  absl::Status Review() const {
    ABSL_ASSIGN_OR_RETURN(const Account* account, owner_.authenticator_.Authenticate(context_));
    if (account != &account_) {
      return Error(Reason::kBadCredentials, "the token now belongs to another tenant");
    }
    const absl::Duration age = services_.limits.max_connection_age;
    if (age == absl::ZeroDuration() || absl::Now() - opened_ < age) return absl::OkStatus();
    return Error(Reason::kStreamExpired, "the stream is over ", age,
                 " old (max_connection_age); open another");
  }

  // Makes the tenant pay for the messages that wait. If it cannot, drops them and says why.
  absl::Status ChargeForBacklog() {
    const absl::MutexLock lock(mutex_);
    if (admitting_) return absl::OkStatus();
    for (const std::unique_ptr<Arrival>& arrival : arrivals_) {
      if (arrival->held.amount() > 0 || absl::Now() - arrival->time < kFreeWait) continue;
      const auto bytes =
          static_cast<int64_t>(arrival->bytes + arrival->arena.get()->SpaceAllocated());
      auto held =
          Call::Hold(services_, account_, bytes, "the programs that wait for the stream's window");
      if (!held.ok()) {
        arrivals_.clear();
        dropped_ = true;
        return closed_ = held.status();
      }
      arrival->held = *std::move(held);
    }
    return absl::OkStatus();
  }

  void OnReadDone(bool ok) override {
    auto arrival = std::make_unique<Arrival>(bytes_.Length());
    absl::Status parsed = ok ? Parse(bytes_, services_.limits, arrival->request) : absl::OkStatus();
    bytes_.Clear();
    ok = ok && parsed.ok();
    mutex_.lock();
    reading_ = false;
    reads_ended_ = !ok;
    read_status_ = std::move(parsed);
    if (ok && !finished_ && !dropped_ && arrival->request.programs_size() > 0)
      arrivals_.push_back(std::move(arrival));
    AdmitAndUnlock();
  }

  void OnWriteDone(bool ok) override {
    mutex_.lock();
    const Outgoing written = std::move(messages_.front());
    messages_.pop_front();
    window_used_ -= written.charge;
    writing_ = false;
    broken_ |= !ok;
    AdmitAndUnlock();
  }

  void OnCancel() override {
    mutex_.lock();
    broken_ = true;
    const auto tickets = tickets_;
    mutex_.unlock();
    for (const auto& [sequence, ticket] : tickets) services_.scheduler.Cancel(ticket);
    mutex_.lock();
    AdvanceAndUnlock();
  }

  void OnDone() override {
    {
      const absl::MutexLock lock(owner_.mutex_);
      owner_.streams_.erase(this);
    }
    delete this;
  }

 private:
  struct Outgoing {
    v1::ExecuteStreamResponse response;
    std::vector<Budget::Reservation> held;
    int64_t bytes = 0;
    int64_t charge = 0;
  };

  class ProgramCall final : public Call {
   public:
    // It is call number `index` of the entry `program`.
    ProgramCall(Stream& stream, const v1::TaggedProgram& program, int index, absl::Time deadline,
                std::unique_ptr<v1::TaggedResult> result)
        : Call(stream.services_, stream.owner_.metrics_, stream.account_,
               *result->mutable_response(), deadline),
          stream_(stream),
          result_(std::move(result)),
          sequence_(stream.programs_seen_++),
          failures_seen_(program.failures_seen()) {
      result_->set_tag(program.tag() + index);
    }

    absl::Status BeforeRun(Job& job) override {
      if (stream_.any_failure_) {
        const absl::MutexLock lock(stream_.mutex_);
        if (stream_.failed_writes_.Blocks(job, sequence_, failures_seen_)) {
          return Error(
              Reason::kDependencyFailed,
              "the program touches bytes that an earlier one on this stream failed to write");
        }
      }
      return Call::BeforeRun(job);
    }

    void Flush() override {
      stream_.mutex_.lock();
      --stream_.unanswered_;
      stream_.AdvanceAndUnlock(batched_);
    }

   private:
    void Respond(Ending ending) override {
      const absl::Status& status = ending.status;
      batched_ = ending.batched;
      if (!status.ok()) {
        v1::ProgramError& error = *result_->mutable_error();
        error.set_code(static_cast<int>(status.code()));
        error.set_message(status.message());
        error.set_reason(static_cast<v1::ErrorReason>(ReasonOf(status)));
        if (const auto delay = RetryDelayOf(status))
          SetDuration(*delay, *error.mutable_retry_delay());
      }
      if (calls() > 1) result_->set_calls(calls());
      const auto bytes = static_cast<int64_t>(result_->ByteSizeLong());

      const absl::MutexLock lock(stream_.mutex_);
      if (!status.ok()) {
        stream_.failed_writes_.Add(ending.failed_writes, sequence_, stream_.failures_);
        stream_.failures_ += calls();
        stream_.any_failure_ = true;
      }
      stream_.tickets_.erase(sequence_);
      Outgoing& message = stream_.RoomFor(bytes);
      message.response.mutable_results()->AddAllocated(result_.release());
      message.held.push_back(std::move(ending.held));
      message.charge += charge_;
    }

    bool WhileBusy() override {
      wire::Attendant::StepAside();
      return !stream_.context_.IsCancelled();
    }

    friend class Stream;
    Stream& stream_;
    std::unique_ptr<v1::TaggedResult> result_;
    const uint64_t sequence_;
    const uint64_t failures_seen_;
    int64_t charge_ = kLeastCharge;
    bool batched_ = false;
  };

  // Needs `mutex_`. The first message is not touched while it is being written.
  Outgoing& RoomFor(int64_t result_bytes) {
    const int64_t most = std::min(kPackedBytes, services_.limits.max_message_bytes);
    const int64_t bytes = result_bytes + 8;  // With its framing.
    if (messages_.size() == size_t{writing_} || messages_.back().bytes + bytes > most)
      messages_.emplace_back();
    messages_.back().bytes += bytes;
    return messages_.back();
  }

  bool HasBacklog() const { return !arrivals_.empty() && !broken_; }
  bool HasRoom() const { return window_used_ < services_.limits.stream_window_bytes; }

  // Needs `mutex_`.
  bool Closing() const { return reads_ended_ || !closed_.ok() || broken_; }
  void ReadIfWanted() {
    const bool wanted =
        arrivals_.empty() || (arrivals_.size() == 1 && arrivals_[0]->bytes <= kReadAheadBytes);
    if (!wanted || reading_ || Closing() || !HasRoom()) return;
    reading_ = true;
    StartRead(&bytes_);
  }

  // Decodes the arrival's next job, and returns what it adds to the window beyond the least charge.
  int64_t Decode(Arrival& arrival, std::vector<Job>& jobs, std::vector<uint64_t>& sequences) {
    v1::TaggedProgram& program = *arrival.request.mutable_programs(arrival.next_program);
    if (!arrival.calls) arrival.calls.emplace(program);
    const absl::Time deadline =
        program.has_timeout() ? std::min(deadline_, arrival.time + ToDuration(program.timeout()))
                              : deadline_;
    auto call = std::make_unique<ProgramCall>(*this, program, arrival.calls->taken(), deadline,
                                              std::make_unique<v1::TaggedResult>());
    const absl::Status valid = arrival.calls->Next();
    const absl::Cleanup advance = [&] {
      if (arrival.calls->left() > 0) return;
      arrival.calls.reset();
      ++arrival.next_program;
    };
    if (!valid.ok()) {
      Call::Refuse(std::move(call), valid);
      return 0;
    }
    ProgramCall& admitted = *call;
    std::optional<Job> job =
        program.has_prepared()
            ? Call::Start(std::move(call), *program.mutable_prepared(),
                          program.prepared().options(), &*arrival.calls)
            : Call::Start(std::move(call), *program.mutable_program(), program.program().options());
    if (!job) return 0;
    admitted.charge_ = std::max(kLeastCharge * admitted.calls(), admitted.held_bytes());
    sequences.push_back(admitted.sequence_);
    jobs.push_back(*std::move(job));
    return admitted.charge_ - kLeastCharge;
  }

  // Submits the programs that have arrived, in order, while the window has room. Only reactions
  // call this, so the stream outlives it.
  void AdmitAndUnlock() {
    if (std::exchange(admitting_, true)) return AdvanceAndUnlock();
    while (HasBacklog() && HasRoom()) {
      ReadIfWanted();
      Arrival& arrival = *arrivals_.front();
      // Another thread reads the next message while this one decodes many calls.
      if (arrival.request.programs_size() > 1 || arrival.request.programs(0).calls() > 1)
        wire::Attendant::StepAside();
      std::unique_ptr<Arrival> spent;
      std::vector<Job> jobs;
      std::vector<uint64_t> sequences;
      while (!spent && !broken_ && HasRoom() && jobs.size() < kProgramsPerSubmit) {
        ++unanswered_;
        window_used_ += kLeastCharge;
        mutex_.unlock();
        const int64_t more = Decode(arrival, jobs, sequences);
        mutex_.lock();
        window_used_ += more;
        if (arrival.next_program < arrival.request.programs_size()) continue;
        spent = std::move(arrivals_.front());
        arrivals_.pop_front();
      }
      for (const uint64_t sequence : sequences) tickets_[sequence];
      // A caller that waits for each answer is served on this thread.
      const bool alone =
          jobs.size() == 1 && jobs[0].bindings.calls == 1 && unanswered_ == 1 && arrivals_.empty();
      mutex_.unlock();
      const std::vector<Scheduler::Ticket> tickets =
          alone ? std::vector{services_.scheduler.RunOrSubmit(std::move(jobs[0]))}
                : services_.scheduler.Submit(jobs);
      if (alone) wire::Attendant::ExpectMore();
      spent.reset();
      mutex_.lock();
      for (size_t i = 0; i < tickets.size(); ++i) {
        if (const auto entry = tickets_.find(sequences[i]); entry != tickets_.end())
          entry->second = tickets[i];
      }
      // OnCancel may have come while these had no tickets yet.
      if (broken_) {
        mutex_.unlock();
        for (const Scheduler::Ticket& ticket : tickets) services_.scheduler.Cancel(ticket);
        mutex_.lock();
      }
    }
    admitting_ = false;
    AdvanceAndUnlock();
  }

  // Starts whatever can start. The stream may be gone by the time that this returns.
  void AdvanceAndUnlock(bool one_of_many = false) {
    if (broken_) messages_.resize(writing_);
    const bool idle = !admitting_ && !HasBacklog();
    ReadIfWanted();
    if (!writing_ && !messages_.empty()) {
      writing_ = true;
      const v1::ExecuteStreamResponse& response = messages_.front().response;
      mutex_.unlock();
      return Send(one_of_many, [this, &response] { StartWrite(&response); });
    }
    const bool finish =
        idle && Closing() && !writing_ && unanswered_ == 0 && !std::exchange(finished_, true);
    if (!finish) return mutex_.unlock();
    absl::Status status = broken_ ? absl::CancelledError() : read_status_;
    if (!broken_ && (dropped_ || !reads_ended_)) {
      status =
          Error(ReasonOf(closed_), closed_.message(), "; programs without a result have not run");
      if (const auto delay = RetryDelayOf(closed_)) status = WithRetryDelay(status, *delay);
    }
    mutex_.unlock();
    Finish(ToGrpc(status));
  }

  ProgramStreams& owner_;
  Services& services_;
  const grpc::CallbackServerContext& context_;
  Account& account_;
  const absl::Time opened_ = absl::Now();
  const absl::Time deadline_;

  grpc::ByteBuffer bytes_;      // For the one thread that is reading.
  uint64_t programs_seen_ = 0;  // For the one that is admitting.

  std::atomic<bool> any_failure_ = false;
  absl::Mutex mutex_;
  std::deque<std::unique_ptr<Arrival>> arrivals_;
  std::deque<Outgoing> messages_;
  absl::flat_hash_map<uint64_t, Scheduler::Ticket>
      tickets_;  // Of unanswered programs, by sequence.
  FailedWrites failed_writes_;
  absl::Status read_status_;  // Why the last message could not be taken.
  absl::Status closed_;       // Why no more messages are read.
  uint64_t failures_ = 0;
  int64_t window_used_ = 0;
  int64_t unanswered_ = 0;
  bool reading_ = false;
  bool admitting_ = false;
  bool writing_ = false;
  bool reads_ended_ = false;
  bool dropped_ = false;  // Programs have been lost, so no later one may run.
  bool broken_ = false;
  bool finished_ = false;
};

ProgramStreams::ProgramStreams(Services& services, Authenticator& authenticator)
    : services_(services),
      authenticator_(authenticator),
      metrics_(services.metrics.Rpc("ExecuteStream")) {}

ProgramReactor* ProgramStreams::Open(grpc::CallbackServerContext& context) {
  const absl::StatusOr<Account*> account = authenticator_.Authenticate(context);
  if (!account.ok()) return new Refusal<ProgramReactor>(context, account.status(), metrics_);
  auto* stream = new Stream(*this, context, **account);
  const absl::MutexLock lock(mutex_);
  streams_.insert(stream);
  stream->Proceed(closed_);
  return stream;
}

void ProgramStreams::Review() {
  const absl::MutexLock lock(mutex_);
  for (Stream* stream : streams_) {
    absl::Status why = stream->ChargeForBacklog();
    why.Update(stream->Review());
    if (!why.ok()) stream->Proceed(why);
  }
}

void ProgramStreams::CloseAll(const absl::Status& why) {
  const absl::MutexLock lock(mutex_);
  closed_.Update(why);
  for (Stream* stream : streams_) stream->Proceed(why);
}

}  // namespace gemmd::server
