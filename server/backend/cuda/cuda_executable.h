// A program as a GPU runs it.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/backend/cuda/plan/planner.h"
#include "server/program/cost.h"
#include "server/program/executable.h"

namespace gemmd::server {

class CudaExecutable final : public Executable {
 public:
  static absl::StatusOr<std::shared_ptr<const CudaExecutable>> Compile(Dataflow flow,
                                                                       const GpuTraits& gpu,
                                                                       const Speeds& speeds,
                                                                       LtOracle& oracle,
                                                                       Interrupt interrupt);
  CudaExecutable(Dataflow plan, std::vector<Launch> launches, const Speeds& speeds);

  // No other executable of this process ever has it.
  uint64_t id() const { return id_; }
  // One of each for every step.
  const std::vector<Launch>& launches() const { return launches_; }
  const std::vector<double>& step_seconds() const { return step_seconds_; }
  double seconds() const { return seconds_; }
  // Whether a step can run on fewer multiprocessors than the GPU has, and lose no more than that.
  bool CanBeConfined(size_t step) const;
  // Of the longest such step. It is 0 for a reproducible program, since the order of a sum may
  // depend on the number of multiprocessors.
  double longest_confinable_seconds() const { return longest_confinable_seconds_; }

  // The arena, and then memory that each launch has to itself while it runs, as for its table.
  int64_t scratch_bytes() const { return arena().bytes() + workspace_bytes_; }
  // Room for the tables of all launches side by side.
  int64_t table_bytes() const { return table_bytes_; }

  int64_t host_bytes() const override;

 private:
  const uint64_t id_;
  const std::vector<Launch> launches_;
  std::vector<double> step_seconds_;
  double seconds_ = 0;
  double longest_confinable_seconds_ = 0;
  int64_t workspace_bytes_ = 0;
  int64_t table_bytes_ = 0;
};

}  // namespace gemmd::server
