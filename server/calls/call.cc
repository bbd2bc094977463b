#include "server/calls/call.h"

#include <algorithm>

#include <absl/log/log.h>
#include <nvtx3/nvtx3.hpp>

#include "server/base/fair_share.h"

namespace gemmd::server {
namespace {

constexpr size_t kLongestRequestId = 128;
// Room in a reply for its CallStats and, on a stream, its tag.
constexpr int64_t kEnvelopeBytes = 256;

// Every call costs something like this, which the limit on their number bounds.
constexpr int64_t kUncountedProgramBytes = 64 << 10;
// Taking a buffer from the device's pool and clearing it, beyond its bytes.
constexpr double kNewBufferSeconds = 20e-6;
// Of a pack, by one job. More would save nothing, and would overrun a stream's window by more.
constexpr int64_t kMostTakenAlong = 63;

// The response to every request that becomes a job has such a field.
v1::CallStats& StatsOf(Message& response) {
  const google::protobuf::Descriptor& type = *response.GetDescriptor();
  int index = type.field_count() - 1;
  while (type.field(index)->message_type() != v1::CallStats::descriptor()) --index;
  return *google::protobuf::DownCastMessage<v1::CallStats>(
      response.GetReflection()->MutableMessage(&response, type.field(index)));
}

absl::StatusOr<int64_t> RepeatOf(const Message& request) {
  const auto* call = As<v1::RunProgramRequest>(request);
  if (call == nullptr || !call->has_repeat()) return 1;
  if (call->repeat() >= 1) return call->repeat();
  return Invalid(Field() / "repeat", "is ", call->repeat(), "; it must be at least 1");
}

Cost CostOfCall(const Decoded& decoded, int64_t repeat, const Speeds& speeds) {
  Cost cost = decoded.program->cost();
  // Even a round without steps takes some time.
  cost.seconds += static_cast<double>(repeat - 1) * std::max(cost.seconds, 1e-6);
  for (const Decoded::NewBuffer& buffer : decoded.new_buffers) {
    cost.seconds +=
        kNewBufferSeconds + static_cast<double>(buffer.spec.bytes) / speeds.memory_bytes;
  }
  return cost;
}

// How many of the calls that are `left` in a pack can share the job of the one before them. Calls
// that the merger would stack anyway then cost no decoding, scheduling or message each.
int MostToTakeAlong(const Decoded& decoded, int left, int64_t reply_room) {
  const Program& program = *decoded.program;
  if (left == 0 || !program.stacking() || !decoded.reusable || !decoded.new_buffers.empty() ||
      !decoded.reply.only_bytes() || !program.flow().checks.empty())
    return 0;
  const Cost& cost = program.cost();
  const double by_time = (kShortJobSeconds - cost.seconds) / cost.own_seconds;
  const int64_t by_size = reply_room / std::max<int64_t>(decoded.delivered_bytes, 1);
  const double most = std::min<int64_t>({left, by_size, kMostTakenAlong});
  return static_cast<int>(by_time < most ? std::max(by_time, 0.0) : most);
}

void TakeAlong(int more, PackedCalls& pack, const Arguments& arguments, Job& job) {
  auto input = job.bindings.inputs.begin();
  for (const v1::Matrix* matrix : arguments.payloads()) *input++ = pack.DataOf(*matrix, more);
  for (; input != job.bindings.inputs.end(); ++input) *input = Repeated(*input, 1 + more);
  pack.Skip(more);
  job.bindings.calls += more;
  Cost& cost = job.cost;
  cost.seconds += more * cost.own_seconds;
  cost.own_seconds *= 1 + more;
  cost.upload_bytes *= 1 + more;
  cost.reply_bytes *= 1 + more;
}

bool MayHaveWritten(const absl::Status& status) {
  const Reason reason = ReasonOf(status);
  return status.ok() || reason == Reason::kExecutionFailed || reason == Reason::kDeviceCheck;
}

// A bad request concerns only its sender.
void LogFailure(const Tenant& tenant, const absl::Status& status) {
  switch (ReasonOf(status)) {
    case Reason::kOverloaded:
      LOG_EVERY_N_SEC(WARNING, 1) << "refusing calls of " << Quoted(tenant) << ": "
                                  << status.message();
      break;
    case Reason::kOutOfMemory:
      LOG(WARNING) << "no memory for a call of " << Quoted(tenant) << ": " << status.message();
      break;
    case Reason::kExecutionFailed:
    case Reason::kDeviceFailed:
      LOG(ERROR) << "a call of " << Quoted(tenant) << " failed: " << status.message();
      break;
    default:
      break;
  }
}

}  // namespace

std::unique_ptr<Call> Call::UnlessRepeated(std::unique_ptr<Call> call,
                                           const v1::CallOptions& options) {
  const std::string& id = options.request_id();
  if (id.empty()) return call;
  if (id.size() > kLongestRequestId) {
    Refuse(std::move(call), Invalid(Field() / "options" / "request_id", "has ", id.size(),
                                    " bytes; the limit is ", kLongestRequestId));
    return nullptr;
  }
  const bool first = call->account_.requests.Begin(id, [&call] {
    return [call = std::move(call)](const RequestLog::Record* record) { call->Repeat(record); };
  });
  if (first) call->request_key_ = id;
  return call;
}

void Call::Repeat(const RequestLog::Record* first) {
  absl::Status status;
  if (first == nullptr) {
    status = Error(
        Reason::kRepeatedRequest,
        "options.request_id is that of a call which has just ended without running; send it again");
  } else if (first->reply_type != response_.GetTypeName()) {
    status =
        Invalid(Field() / "options" / "request_id", "was already used for another kind of call");
  } else if (!first->status.ok()) {
    status = first->status;
  } else if (!first->reply || !response_.ParseFromString(*first->reply)) {
    status =
        WithReason(absl::AlreadyExistsError("options.request_id is that of a call which succeeded, "
                                            "and whose reply was too large or too old to keep"),
                   Reason::kRepeatedRequest);
  }
  End({std::move(status)});
  Flush();
}

void Call::Refuse(std::unique_ptr<Call> call, const absl::Status& why) {
  call->End({why});
  call->Flush();
}

absl::Status Call::WithContext(absl::FunctionRef<absl::Status(const Programs::Context&)> work) {
  const auto interrupt = [this] {
    if (absl::Now() >= deadline_)
      return absl::DeadlineExceededError("the deadline passed while the request was being checked");
    return WhileBusy() ? absl::OkStatus()
                       : absl::CancelledError("the call was cancelled before it started");
  };
  return work({services_.store, services_.limits, services_.backend.info().speeds,
               services_.instance_id, interrupt});
}

void Call::Answer(std::unique_ptr<Call> call, const v1::CallOptions& options,
                  absl::FunctionRef<absl::Status(const Programs::Context&)> serve) {
  call = UnlessRepeated(std::move(call), options);
  if (!call) return;
  call->WhileBusy();
  call->End({call->WithContext(serve)});
  call->Flush();
}

std::optional<Job> Call::Start(std::unique_ptr<Call> call, Message& request,
                               const v1::CallOptions& options, PackedCalls* pack) {
  const nvtx3::scoped_range range("decode");
  call = UnlessRepeated(std::move(call), options);
  if (!call) return std::nullopt;

  Programs::Bound bound;
  const absl::Status status = call->WithContext([&](const Programs::Context& context) {
    return call->account_.programs.Bind(context, request, call->response_, bound);
  });
  absl::StatusOr<Job> job = status.ok() ? call->Admit(request, bound, pack) : status;
  if (!job.ok()) {
    std::vector<FailedWrites::Write> writes = FailedWrites::Of(bound.arguments);
    bound = {};
    call->End({.status = job.status(), .failed_writes = std::move(writes)});
    call->Flush();
    return std::nullopt;
  }

  // A call that changes nothing can simply run again.
  if (call->request_key_ && !job->program->writes_buffers() && bound.decoded->new_buffers.empty()) {
    call->account_.requests.End(*std::exchange(call->request_key_, std::nullopt), nullptr);
  }
  job->listener = std::move(call);
  return *std::move(job);
}

absl::StatusOr<Budget::Reservation> Call::Hold(Services& services, Account& account, int64_t bytes,
                                               std::string_view what) {
  const Budget& all = services.accounts.queued_bytes();
  Budget& own = account.queued_bytes;
  if (bytes > all.limit()) {
    return Error(Reason::kLimitExceeded, what, " need ", bytes, " bytes, but the limit is ",
                 all.limit(), " (max_queued_bytes); use buffers");
  }
  if (!services.many_tenants || WithinFairShare(bytes, own.used(), all.used(), all.limit())) {
    if (auto held = own.TryReserve(bytes)) return *std::move(held);
  }
  return WithRetryDelay(
      Error(Reason::kOverloaded, what, " need ", bytes, " bytes, but the tenant's calls hold ",
            own.used(), ", its share of ", all.limit(), " (max_queued_bytes); try again later"),
      services.scheduler.RetryDelay(account.tenant));
}

absl::StatusOr<Job> Call::Admit(const Message& request, Programs::Bound& bound, PackedCalls* pack) {
  const Limits& limits = services_.limits;
  const Decoded& decoded = *bound.decoded;
  const int64_t reply_bytes = decoded.delivered_bytes + decoded.template_bytes + kEnvelopeBytes;
  if (reply_bytes > limits.max_message_bytes) {
    return Error(Reason::kReplyTooLarge, "the results have ", decoded.result_bytes,
                 " bytes and the reply would have up to ", reply_bytes, ", but the limit is ",
                 limits.max_message_bytes,
                 " (max_message_bytes); send results to buffers and read those in chunks");
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t repeat, RepeatOf(request));
  const Cost cost = CostOfCall(decoded, repeat, services_.backend.info().speeds);
  if (absl::Seconds(cost.seconds) > limits.max_run_time) {
    return Error(Reason::kLimitExceeded, "the request would run for about ", cost.seconds,
                 " s, but the limit is ", limits.max_run_time, " (max_run_time); split it");
  }
  // A large program counts too. The calls that share one each count a part, the first all of it.
  const int64_t program_bytes =
      std::max<int64_t>(decoded.program->host_bytes() - kUncountedProgramBytes, 0) /
      std::max<int64_t>(bound.decoded.use_count() - 1, 1);
  auto hold = [&](int calls) {
    return Hold(services_, account_,
                calls * (cost.upload_bytes + decoded.delivered_bytes) + program_bytes,
                "the request and its reply");
  };
  int more = pack != nullptr && repeat == 1
                 ? MostToTakeAlong(decoded, pack->left(), limits.max_message_bytes - reply_bytes)
                 : 0;
  absl::StatusOr<Budget::Reservation> held = hold(1 + more);
  while (!held.ok() && more > 0) held = hold(1 + (more /= 2));
  ABSL_ASSIGN_OR_RETURN(held_, std::move(held));

  Job job = {decoded.program, bound.bindings(), cost, deadline_};
  if (more > 0) {
    TakeAlong(more, *pack, bound.arguments, job);
    calls_ += more;
  }
  job.bindings.repeat = repeat;
  job.bindings.tenant = account_.tenant;
  buffers_ = bound.arguments.TakeBuffers();
  decoded_ = bound.decoded;
  return job;
}

// New buffers are made this late so that a call which is refused, expires or is cancelled has
// taken nothing from the device.
absl::Status Call::BeforeRun(Job& job) {
  for (const auto& [wanted, field] : decoded_->new_buffers) {
    BufferSpec spec = wanted;
    spec.id = services_.store.NewId();
    spec.tenant = account_.tenant;
    auto buffer = services_.store.Reserve(std::move(spec), /*shared=*/false, [&](int64_t size) {
      return services_.backend.Allocate(size);
    });
    if (!buffer.ok()) return About(field, buffer.status());
    job.bindings.buffers.push_back(buffer->memory);
    new_buffers_.push_back(*std::move(buffer));
  }
  return absl::OkStatus();
}

void Call::Deliver(const Outcome& outcome, Job& job) {
  decoded_->reply.Fill(response_, job.bindings, [this](size_t index) -> std::string_view {
    return index < buffers_.size() ? buffers_[index].spec().id
                                   : new_buffers_[index - buffers_.size()].spec->id;
  });
  for (const BufferInfo& buffer : new_buffers_) services_.store.Add(buffer);

  const RunReport& report = *outcome.report;
  v1::CallStats& stats = StatsOf(response_);
  stats.set_queue_seconds(absl::ToDoubleSeconds(outcome.queued));
  stats.set_copy_in_seconds(report.copy_in_seconds);
  stats.set_compute_seconds(report.compute_seconds);
  stats.set_copy_out_seconds(report.copy_out_seconds);
  stats.set_batch_size(outcome.batch_size);
  stats.set_kernel(outcome.executable->kernel_names());

  services_.metrics.RecordJob(calls_, outcome.queued, job.cost.upload_bytes, job.cost.reply_bytes);
  for (const auto& [type, flops] : job.program->flops())
    services_.metrics.RecordFlops(type, flops * static_cast<double>(job.bindings.repeat * calls_));
}

void Call::Done(const Outcome& outcome, Job& job) {
  Ending ending = {.status = outcome.status, .batched = outcome.batch_size > calls_};
  if (outcome.status.ok()) {
    Deliver(outcome, job);
  } else {
    ending.failed_writes = FailedWrites::Of(job);
  }
  End(std::move(ending));
}

void Call::End(Ending ending) {
  const absl::Status& status = ending.status;
  buffers_.clear();
  new_buffers_.clear();
  if (request_key_) {
    std::unique_ptr<RequestLog::Record> record;
    if (MayHaveWritten(status)) {
      record = std::make_unique<RequestLog::Record>(status, response_.GetTypeName());
    }
    if (status.ok() && response_.ByteSizeLong() <= RequestLog::kLargestReply)
      record->reply = response_.SerializeAsString();
    account_.requests.End(*request_key_, std::move(record));
  }
  if (!status.ok()) LogFailure(account_.tenant, status);
  // Making a buffer can find the device dead before any lane does.
  if (!status.ok() && ReasonOf(status) == Reason::kDeviceFailed && !services_.scheduler.failed()) {
    services_.scheduler.Fail(status);
  }
  metrics_.Record(status.code(), absl::Now() - start_, calls_);
  ending.held = std::move(held_);
  Respond(std::move(ending));
}

}  // namespace gemmd::server
