// A call of a program, on its way through the scheduler.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include "server/backend/backend.h"
#include "server/program/cost.h"
#include "server/program/program.h"

namespace gemmd::server {

// A job that is estimated to take longer does not run on the urgent lane.
inline constexpr double kShortJobSeconds = 200e-6;

struct Outcome {
  absl::Status status;
  // The rest is set when the status is OK.
  absl::Duration queued;
  int batch_size = 0;
  // Of the whole batch.
  const RunReport* report = nullptr;
  const Executable* executable = nullptr;
};

struct Job;

// Whoever waits for a job. The scheduler holds no lock while it calls these, from any thread.
class JobListener {
 public:
  virtual ~JobListener() = default;

  // Called just before the job runs, and may add buffers to its bindings. An error ends the job
  // instead.
  virtual absl::Status BeforeRun(Job& /*job*/) { return absl::OkStatus(); }
  // Called once. On success the job's bindings have its results. After a failure, no job that was
  // ordered behind this one starts until this returns.
  virtual void Done(const Outcome& outcome, Job& job) = 0;
  // Called once, after Done has been called for all the jobs that ended together with this one.
  virtual void Flush() {}
};

struct Job {
  std::shared_ptr<const Program> program;
  Bindings bindings;
  Cost cost;
  absl::Time deadline = absl::InfiniteFuture();  // For starting; after that, only Cancel stops it.
  std::unique_ptr<JobListener> listener;

  std::string_view tenant() const { return bindings.tenant; }
};

}  // namespace gemmd::server
