#include "server/calls/call.h"

#include <algorithm>

#include <absl/log/log.h>
#include <absl/strings/str_join.h>
#include <grpc/event_engine/event_engine.h>
#include <nvtx3/nvtx3.hpp>

#include "server/base/fair_share.h"

namespace gemmd::server {
namespace {

constexpr size_t kLongestRequestId = 128;
// Room in a reply for its CallStats and, on a stream, its tag.
constexpr int64_t kEnvelopeBytes = 256;

std::string KernelNames(const RunReport& report) {
  std::vector<std::string_view> names;
  for (const std::string_view name : report.launches) {
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  return absl::StrJoin(names, "+");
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
    call->End(Invalid(Field() / "options" / "request_id", "has ", id.size(),
                      " bytes; the limit is ", kLongestRequestId),
              nullptr);
    call->Flush();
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
                                            "and whose reply was too large to keep"),
                   Reason::kRepeatedRequest);
  }
  End(status, nullptr);
  Flush();
}

void Call::Answer(std::unique_ptr<Call> call, const v1::CallOptions& options,
                  absl::FunctionRef<absl::Status()> serve) {
  call = UnlessRepeated(std::move(call), options);
  if (!call) return;
  call->End(serve(), nullptr);
  call->Flush();
}

std::optional<Job> Call::Prepare(std::unique_ptr<Call> call, const v1::CallOptions& options,
                                 absl::Time deadline, v1::CallStats& stats,
                                 absl::FunctionRef<absl::Status(Decoder&)> decode) {
  const nvtx3::scoped_range range("decode");
  call = UnlessRepeated(std::move(call), options);
  if (!call) return std::nullopt;
  call->stats_ = &stats;

  auto decode_all = [&]() -> absl::StatusOr<Decoded> {
    Decoder decoder(call->services_.store, call->services_.limits, call->tenant());
    ABSL_RETURN_IF_ERROR(decode(decoder));
    ABSL_RETURN_IF_ERROR(decoder.EndOp());
    return std::move(decoder.decoded());
  };
  absl::StatusOr<Decoded> decoded = decode_all();
  absl::StatusOr<Job> job = decoded.ok() ? call->Admit(*std::move(decoded)) : decoded.status();
  if (!job.ok()) {
    call->End(job.status(), nullptr);
    call->Flush();
    return std::nullopt;
  }
  // A call that changes nothing can simply run again.
  if (call->request_key_ && call->claims_.empty() && call->new_buffers_.empty()) {
    call->account_.requests.End(*std::exchange(call->request_key_, std::nullopt), nullptr);
  }
  job->deadline = deadline;
  job->program.reproducible = options.reproducible();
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

absl::StatusOr<Job> Call::Admit(Decoded decoded) {
  const Limits& limits = services_.limits;
  const int64_t reply_bytes =
      decoded.delivered_bytes + static_cast<int64_t>(response_.ByteSizeLong()) + kEnvelopeBytes;
  if (reply_bytes > limits.max_message_bytes) {
    return Error(Reason::kReplyTooLarge, "the results have ", decoded.result_bytes,
                 " bytes and the reply would have up to ", reply_bytes, ", but the limit is ",
                 limits.max_message_bytes,
                 " (max_message_bytes); send results to buffers and read those in chunks");
  }
  cost_ = CostOf(decoded.program, services_.backend.info().speeds);
  if (absl::Seconds(cost_.seconds) > limits.max_run_time) {
    return Error(Reason::kLimitExceeded, "the request would run for about ", cost_.seconds,
                 " s, but the limit is ", limits.max_run_time, " (max_run_time); split it");
  }
  ABSL_ASSIGN_OR_RETURN(Budget::Reservation held,
                        Hold(services_, account_, cost_.upload_bytes + decoded.delivered_bytes,
                             "the request and its reply"));

  for (auto& [slot, spec, field] : decoded.new_buffers) {
    auto buffer = services_.store.Reserve(std::move(spec), /*shared=*/false, [&](int64_t size) {
      return services_.backend.Allocate(size);
    });
    if (!buffer.ok()) return About(field, buffer.status());
    decoded.program.slots[slot].memory = buffer->memory;
    decoded.program.slots[slot].frozen = true;  // Nothing else can find it yet.
    new_buffers_.push_back(*std::move(buffer));
  }
  for (const Step& step : decoded.program.steps) {
    if (const auto work = GemmWorkOf(step.op)) flops_.emplace_back(work->a, work->flops);
  }
  held_ = std::move(held);
  deliveries_ = std::move(decoded.deliveries);
  claims_ = std::move(decoded.claims);
  return Job{.program = std::move(decoded.program), .cost = cost_, .tenant = tenant()};
}

void Call::Deliver(const Outcome& outcome, Program& program) {
  for (auto& [slot, deliver] : deliveries_) deliver(std::move(program.slots[slot].contents));
  for (const BufferInfo& buffer : new_buffers_) services_.store.Add(buffer);

  const RunReport& report = *outcome.report;
  stats_->set_queue_seconds(absl::ToDoubleSeconds(outcome.queued));
  stats_->set_copy_in_seconds(report.copy_in_seconds);
  stats_->set_compute_seconds(report.compute_seconds);
  stats_->set_copy_out_seconds(report.copy_out_seconds);
  stats_->set_batch_size(outcome.batch_size);
  stats_->set_kernel(KernelNames(report));

  services_.metrics.RecordJob(outcome.queued, cost_.upload_bytes, cost_.reply_bytes);
  for (const auto& [type, flops] : flops_) services_.metrics.RecordFlops(type, flops);
}

void Call::Send(absl::AnyInvocable<void()> send) const {
  if (!batched_) return send();
  grpc_event_engine::experimental::GetDefaultEventEngine()->Run(std::move(send));
}

void Call::Done(const Outcome& outcome, Program& program) {
  batched_ = outcome.batch_size > 1;
  if (outcome.status.ok()) Deliver(outcome, program);
  End(outcome.status, &program);
}

void Call::End(const absl::Status& status, const Program* program) {
  claims_.clear();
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
  if (!status.ok()) LogFailure(tenant(), status);
  // Making a buffer can find the device dead before any lane does.
  if (!status.ok() && ReasonOf(status) == Reason::kDeviceFailed && !services_.scheduler.failed()) {
    services_.scheduler.Fail(status);
  }
  metrics_.Record(status.code(), absl::Now() - start_);
  Respond(status, std::move(held_), program);
}

}  // namespace gemmd::server
