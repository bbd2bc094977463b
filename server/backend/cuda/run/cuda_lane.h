// A lane on a GPU: a stream with its own cuBLAS handles, staging and scratch memory.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "server/backend/backend.h"
#include "server/backend/cuda/cuda_support.h"
#include "server/backend/cuda/gpu.h"
#include "server/backend/cuda/plan/planner.h"
#include "server/backend/cuda/run/cublas.h"
#include "server/backend/cuda/run/side_stream.h"
#include "server/backend/cuda/run/staging.h"
#include "server/program/arena.h"

namespace gemmd::server {

class CudaLane final : public Lane {
 public:
  static absl::StatusOr<std::unique_ptr<CudaLane>> Create(Gpu& gpu, bool urgent);

  using Lane::Run;
  absl::StatusOr<RunReport> Run(Program& program, Checkpoint checkpoint) override;

  // The parts of Run, for a caller that times the launches of a plan by themselves.
  std::vector<Launch> PlanFor(Program& program) { return Plan(program, gpu_.traits, cublas_); }
  absl::Status Upload(const Program& program, const Arena& arena);
  absl::Status Enqueue(
      const Program& program, const std::vector<Launch>& launches, const Arena& arena,
      std::byte* workspace, RunReport& report,
      absl::FunctionRef<absl::Status(const Step&)> before_step = [](const Step&) {
        return absl::OkStatus();
      });
  cudaStream_t stream() const { return stream_.get(); }

 private:
  enum Milestone { kStart, kUploaded, kComputed, kDownloaded, kMilestones };

  explicit CudaLane(Gpu& gpu) : gpu_(gpu), cublas_(gpu.algorithms, gpu.tuner) {}

  absl::Status Execute(Program& program, const std::vector<Launch>& launches, const Arena& arena,
                       std::byte* workspace, RunReport& report, Checkpoint checkpoint);
  absl::Status Download(Program& program, const Arena& arena, bool sleep);
  absl::Status Sleep();
  absl::Status Pass(Milestone milestone);

  Gpu& gpu_;
  Stream stream_;
  SideStream side_;
  Staging staging_;
  Cublas cublas_;
  DeviceBlock scratch_;
  std::array<Event, kMilestones> milestones_;
  Event sleep_event_;
};

}  // namespace gemmd::server
