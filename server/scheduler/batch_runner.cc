#include "server/scheduler/batch_runner.h"

#include "server/base/errors.h"

namespace gemmd::server {

std::vector<Run> RunBatch(Lane& lane, Merging merging, std::span<Job* const> jobs,
                          Checkpoint checkpoint) {
  std::vector<Run> runs;
  if (jobs.size() > 1) {
    std::vector<Program*> members;
    members.reserve(jobs.size());
    for (Job* job : jobs) members.push_back(&job->program);
    MergedProgram merged(merging, members);
    absl::StatusOr<RunReport> report = lane.Run(merged.program(), checkpoint);
    if (report.ok()) merged.DistributeReplies();
    if (report.ok() || ReasonOf(report.status()) != Reason::kOutOfMemory) {
      runs.push_back({jobs, std::move(report)});
      return runs;
    }
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    runs.push_back({jobs.subspan(i, 1), lane.Run(jobs[i]->program, checkpoint)});
  }
  return runs;
}

}  // namespace gemmd::server
