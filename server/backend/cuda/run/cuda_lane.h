// A lane on a GPU: a stream with its own cuBLAS handle, staging and scratch memory.
#pragma once

#include <array>
#include <memory>

#include "server/backend/backend.h"
#include "server/backend/cuda/cuda_executable.h"
#include "server/backend/cuda/gpu.h"
#include "server/backend/cuda/run/graph_recorder.h"
#include "server/backend/cuda/run/launcher.h"

namespace gemmd::server {

class CudaLane final : public Lane {
 public:
  static absl::StatusOr<std::unique_ptr<CudaLane>> Create(Gpu& gpu, bool urgent);

  absl::StatusOr<RunReport> Run(const Executable& executable, Bindings& bindings,
                                Checkpoint checkpoint) override;

  // The parts of Run, for a caller that times or checks the launches by themselves. Neither waits.
  absl::Status Upload(const CudaExecutable& executable, const Placement& placement);
  // With `confined`, every step that can stays off the reserve, which must exist.
  absl::Status Enqueue(const CudaExecutable& executable, const Placement& placement,
                       bool confined = false);
  cudaStream_t stream() const { return streams_.main.get(); }

 private:
  enum Milestone { kStart, kUploaded, kComputed, kDownloaded, kMilestones };
  struct Work {
    const CudaExecutable& executable;
    Bindings& bindings;
    Placement placement;
    Checkpoint checkpoint;
    double enqueued_seconds = 0;  // Since the stream last ran dry.
    // The cache may drop a graph, and its tables with it, while it runs.
    absl::InlinedVector<std::shared_ptr<const Graph>, 1> replayed;
  };

  CudaLane(Gpu& gpu, bool urgent)
      : gpu_(gpu), urgent_(urgent), streams_{.lt{gpu}}, graphs_(gpu, streams_) {}

  bool IsInTheWay(const CudaExecutable& executable) const;
  absl::StatusOr<RunReport> Execute(Work& work);
  absl::StatusOr<RunReport> ReplayWithCopies(Work& work, const Graph& graph);
  absl::StatusOr<RunReport> CopyAndCompute(Work& work, bool may_replay);
  absl::Status Compute(Work& work, bool may_replay);
  absl::Status Announce(Work& work, double seconds);
  absl::Status Download(Work& work);
  absl::Status Sleep();
  absl::Status Pass(Milestone milestone);

  Gpu& gpu_;
  const bool urgent_;
  LaneStreams streams_;
  GraphRecorder graphs_;
  DeviceBlock scratch_;
  std::array<Event, kMilestones> milestones_;
  Event sleep_event_;
};

}  // namespace gemmd::server
