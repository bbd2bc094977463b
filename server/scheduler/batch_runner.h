// Runs calls that were taken together.
#pragma once

#include <memory>
#include <span>

#include <absl/container/inlined_vector.h>

#include "server/backend/backend.h"
#include "server/batching/merger.h"

namespace gemmd::server {

// Used by one thread at a time.
class BatchRunner {
 public:
  // One run of the lane, which served the next `jobs` jobs.
  struct LaneRun {
    int jobs;
    std::shared_ptr<const Executable> executable;
    absl::StatusOr<RunReport> report;
  };
  using Runs = absl::InlinedVector<LaneRun, 1>;

  BatchRunner(Compiler& compiler, const Speeds& speeds, std::unique_ptr<Lane> lane)
      : compiler_(compiler), merger_(speeds), lane_(std::move(lane)) {}

  // Runs `jobs` merged into one, or one by one if that is too large for the device.
  Runs Run(Merging merging, std::span<const Invocation> jobs, Interrupt while_compiling,
           Checkpoint while_running);

 private:
  LaneRun RunMerged(Merging merging, std::span<const Invocation> jobs, Interrupt while_compiling,
                    Checkpoint while_running);
  LaneRun RunOne(const Program& program, Bindings& bindings, Interrupt while_compiling,
                 Checkpoint while_running);
  absl::StatusOr<RunReport> RunCheckedRounds(const Program& program, const Executable& executable,
                                             Bindings& bindings, Checkpoint checkpoint);

  Compiler& compiler_;
  Merger merger_;
  std::unique_ptr<Lane> lane_;
};

}  // namespace gemmd::server
