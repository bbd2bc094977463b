// One request's way from its message to its response, whichever transport carried it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <absl/time/clock.h>

#include "gemmd/v1/call.pb.h"
#include "server/calls/failed_writes.h"
#include "server/calls/packed_calls.h"
#include "server/calls/services.h"
#include "server/scheduler/job.h"

namespace gemmd::server {

// A subclass sends the answer. However a call ends, it gets Respond once and then Flush once.
class Call : public JobListener {
 public:
  // `response` is empty, and lives until Respond.
  Call(Services& services, RpcMetrics& metrics, Account& account, Message& response,
       absl::Time deadline)
      : services_(services),
        metrics_(metrics),
        account_(account),
        response_(response),
        deadline_(deadline) {}

  // Admits a request that the device has to run. Returns its job, unless the call is refused or is
  // a repeat. Nothing points into `request` afterwards. If `request` is the latest call of a
  // `pack`, the job may take some of the following ones along, and then this answers them all.
  static std::optional<Job> Start(std::unique_ptr<Call> call, Message& request,
                                  const v1::CallOptions& options, PackedCalls* pack = nullptr);

  // Serves a request that `serve` can answer at once.
  static void Answer(std::unique_ptr<Call> call, const v1::CallOptions& options,
                     absl::FunctionRef<absl::Status(const Programs::Context&)> serve);

  static void Refuse(std::unique_ptr<Call> call, const absl::Status& why);

  // Takes host memory from the tenant's share of max_queued_bytes. `what` needs it.
  static absl::StatusOr<Budget::Reservation> Hold(Services& services, Account& account,
                                                  int64_t bytes, std::string_view what);

  absl::Status BeforeRun(Job& job) override;
  void Done(const Outcome& outcome, Job& job) final;

  // How many calls it answers.
  int calls() const { return calls_; }
  // The host memory that an admitted call has reserved.
  int64_t held_bytes() const { return held_.amount(); }

 protected:
  struct Ending {
    absl::Status status;
    // Covers the request and the response, and should be kept until the response is sent.
    Budget::Reservation held;
    std::vector<FailedWrites::Write> failed_writes;
    bool batched = false;  // Whether its lane has other calls to answer too.
  };
  virtual void Respond(Ending ending) = 0;
  // Called before and during any part of Start or Answer that may take long. Returns whether the
  // caller is still there.
  virtual bool WhileBusy() = 0;

 private:
  // Returns the call if it has to be served, and otherwise sees to its answer.
  static std::unique_ptr<Call> UnlessRepeated(std::unique_ptr<Call> call,
                                              const v1::CallOptions& options);
  void Repeat(const RequestLog::Record* first);
  absl::Status WithContext(absl::FunctionRef<absl::Status(const Programs::Context&)> work);
  absl::StatusOr<Job> Admit(const Message& request, Programs::Bound& bound, PackedCalls* pack);
  void Deliver(const Outcome& outcome, Job& job);
  void End(Ending ending);

  Services& services_;
  RpcMetrics& metrics_;
  Account& account_;
  Message& response_;
  const absl::Time deadline_;
  const absl::Time start_ = absl::Now();

  int calls_ = 1;
  std::optional<RequestLog::Key> request_key_;
  Budget::Reservation held_;
  std::shared_ptr<const Decoded> decoded_;
  Arguments::Buffers buffers_;
  std::vector<BufferInfo> new_buffers_;
};

}  // namespace gemmd::server
