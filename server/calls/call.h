// One request's way from its wire form to its response, whichever RPC carried it.
#pragma once

#include <memory>
#include <optional>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/time/clock.h>
#include <absl/time/time.h>
#include <google/protobuf/message.h>

#include "gemmd/v1/call.pb.h"
#include "server/calls/services.h"
#include "server/decode/decoder.h"
#include "server/scheduler/job.h"

namespace gemmd::server {

// A subclass sends the answer. However a call ends, it gets Respond once and then Flush once.
class Call : public JobListener {
 public:
  // `response` lives until Respond.
  Call(Services& services, RpcMetrics& metrics, Account& account,
       google::protobuf::Message& response)
      : services_(services), metrics_(metrics), account_(account), response_(response) {}

  // Decodes and admits a request that the device has to run. Returns its job, unless the call is
  // refused or is a repeat. `stats` is part of the response.
  static std::optional<Job> Prepare(std::unique_ptr<Call> call, const v1::CallOptions& options,
                                    absl::Time deadline, v1::CallStats& stats,
                                    absl::FunctionRef<absl::Status(Decoder&)> decode);

  // Serves a request that `serve` can answer at once.
  static void Answer(std::unique_ptr<Call> call, const v1::CallOptions& options,
                     absl::FunctionRef<absl::Status()> serve);

  // Takes host memory from the tenant's share of max_queued_bytes. `what` needs it.
  static absl::StatusOr<Budget::Reservation> Hold(Services& services, Account& account,
                                                  int64_t bytes, std::string_view what);

  void Done(const Outcome& outcome, Program& program) final;

  // The host memory that an admitted call has reserved.
  int64_t held_bytes() const { return held_.amount(); }

 protected:
  // `held` covers the request and the response, and should be kept until the response is sent.
  // `program` is null if the request was not valid.
  virtual void Respond(const absl::Status& status, Budget::Reservation held,
                       const Program* program) = 0;

  // Runs `send`, which hands a response to gRPC. That writes to the socket and takes longer than a
  // small product, so a lane that has many to answer leaves it to gRPC's threads.
  void Send(absl::AnyInvocable<void()> send) const;

  Services& services() const { return services_; }
  const Tenant& tenant() const { return account_.tenant; }

 private:
  // Returns the call if it has to be served, and otherwise sees to its answer.
  static std::unique_ptr<Call> UnlessRepeated(std::unique_ptr<Call> call,
                                              const v1::CallOptions& options);
  void Repeat(const RequestLog::Record* first);

  absl::StatusOr<Job> Admit(Decoded decoded);
  void Deliver(const Outcome& outcome, Program& program);
  void End(const absl::Status& status, const Program* program);

  Services& services_;
  RpcMetrics& metrics_;
  Account& account_;
  google::protobuf::Message& response_;
  const absl::Time start_ = absl::Now();
  v1::CallStats* stats_ = nullptr;
  std::optional<RequestLog::Key> request_key_;
  Budget::Reservation held_;
  bool batched_ = false;
  Cost cost_;
  std::vector<std::pair<DataType, double>> flops_;
  std::vector<Decoded::Delivery> deliveries_;
  std::vector<BufferStore::WriteClaim> claims_;
  std::vector<BufferInfo> new_buffers_;
};

}  // namespace gemmd::server
