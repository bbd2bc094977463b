// Notices which programs a lane runs again and again, and records them as CUDA graphs.
#pragma once

#include <memory>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "server/backend/backend.h"
#include "server/backend/cuda/cuda_executable.h"
#include "server/backend/cuda/gpu.h"
#include "server/backend/cuda/run/launcher.h"

namespace gemmd::server {

// Serves one lane.
class GraphRecorder {
 public:
  // Recording takes about as long as so many runs gain.
  static constexpr int kRunsBeforeRecording = 8;

  GraphRecorder(Gpu& gpu, LaneStreams& streams) : gpu_(gpu), streams_(streams) {}

  // Counts a run of the executable's steps at these addresses, and returns the graph to replay for
  // it, if there is one by now. `with_copies`, the graph also copies the uploads from the start of
  // the staging memory, and the results back to it.
  std::shared_ptr<const Graph> ForRun(const CudaExecutable& executable, const Bindings& bindings,
                                      const Placement& placement, bool with_copies);

  // The times of the run for which ForRun has just returned null.
  void NoteTimes(const RunReport& report);

 private:
  struct Sighting {
    int runs = 0;
    RunReport times;
  };

  int64_t LifetimeOf(const CudaExecutable& executable);
  void TellTuner(const CudaExecutable& executable, int64_t replays);
  // Returns its estimated size.
  absl::StatusOr<int64_t> Record(const CudaExecutable& executable, const Placement& placement,
                                 bool with_copies, Graph& graph);

  Gpu& gpu_;
  LaneStreams& streams_;
  std::string key_;                                  // Of the latest run.
  absl::flat_hash_map<size_t, Sighting> sightings_;  // By the hash of the key.
};

}  // namespace gemmd::server
