#include "server/scheduler/batch_runner.h"

#include <absl/cleanup/cleanup.h>

#include "server/base/errors.h"

namespace gemmd::server {

BatchRunner::Runs BatchRunner::Run(Merging merging, std::span<const Invocation> jobs,
                                   Interrupt while_compiling, Checkpoint while_running) {
  Runs runs;
  if (jobs.size() > 1) {
    LaneRun run = RunMerged(merging, jobs, while_compiling, while_running);
    const Reason reason = ReasonOf(run.report.status());
    if (reason != Reason::kOutOfMemory && reason != Reason::kLimitExceeded) {
      runs.push_back(std::move(run));
      return runs;
    }
  }
  for (const Invocation& job : jobs) {
    runs.push_back(job.bindings->calls > 1
                       ? RunMerged(job.program->stacking().value_or(merging), {&job, 1},
                                   while_compiling, while_running)
                       : RunOne(*job.program, *job.bindings, while_compiling, while_running));
  }
  return runs;
}

BatchRunner::LaneRun BatchRunner::RunMerged(Merging merging, std::span<const Invocation> jobs,
                                            Interrupt while_compiling, Checkpoint while_running) {
  MergedCall merged = merger_.Merge(merging, jobs);
  LaneRun run = RunOne(*merged.program, merged.bindings, while_compiling, while_running);
  if (run.report.ok()) Merger::Distribute(merging, merged, jobs);
  run.jobs = static_cast<int>(jobs.size());
  return run;
}

BatchRunner::LaneRun BatchRunner::RunOne(const Program& program, Bindings& bindings,
                                         Interrupt while_compiling, Checkpoint while_running) {
  auto executable = program.Compiled(compiler_, while_compiling);
  if (!executable.ok()) return {1, nullptr, executable.status()};
  // The copies before the first step are the device's work too.
  if (absl::Status status = while_running(0); !status.ok()) return {1, nullptr, std::move(status)};
  return {1, *executable,
          bindings.repeat > 1 && !program.flow().checks.empty()
              ? RunCheckedRounds(program, **executable, bindings, while_running)
              : lane_->Run(**executable, bindings, while_running)};
}

// A later round would hide a failed check, so each comes back to the host. The first that fails is
// the last.
absl::StatusOr<RunReport> BatchRunner::RunCheckedRounds(const Program& program,
                                                        const Executable& executable,
                                                        Bindings& bindings, Checkpoint checkpoint) {
  const int64_t rounds = std::exchange(bindings.repeat, 1);
  const absl::Cleanup restore = [&] { bindings.repeat = rounds; };
  RunReport total;
  for (int64_t round = 0; round < rounds; ++round) {
    const absl::StatusOr<RunReport> report = lane_->Run(executable, bindings, checkpoint);
    if (round > 0 && ReasonOf(report.status()) == Reason::kOutOfMemory) {
      return Error(Reason::kExecutionFailed, "after ", round, " rounds, ",
                   report.status().message(), "; destinations may have been written");
    }
    ABSL_RETURN_IF_ERROR(report.status());
    total.copy_in_seconds += report->copy_in_seconds;
    total.compute_seconds += report->compute_seconds;
    total.copy_out_seconds += report->copy_out_seconds;
    if (!program.CheckResults(bindings).ok()) break;
  }
  return total;
}

}  // namespace gemmd::server
