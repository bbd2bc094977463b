#include "server/backend/cuda/cuda_executable.h"

#include <algorithm>
#include <atomic>

#include <absl/status/status_macros.h>

#include "gemmd/kernels/work_list.h"

namespace gemmd::server {
namespace {

uint64_t NewId() {
  static std::atomic<uint64_t> next = 0;
  return next++;
}

// The entries of the table that a step's launch reads.
int64_t TableEntries(const Op& op, const Launch& launch) {
  if (const auto* grouped = std::get_if<GroupedGemm>(&op)) return std::ssize(grouped->experts);
  int64_t items = 0;
  if (const auto* gemm = std::get_if<Gemm>(&op)) items = std::ssize(gemm->products);
  if (const auto* list = std::get_if<MoveScales>(&op)) items = std::ssize(list->arrays);
  return items > 1 || launch.kernel == Launch::Kernel::kMixed ? items : 0;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const CudaExecutable>> CudaExecutable::Compile(Dataflow flow,
                                                                              const GpuTraits& gpu,
                                                                              const Speeds& speeds,
                                                                              LtOracle& oracle,
                                                                              Interrupt interrupt) {
  ABSL_ASSIGN_OR_RETURN(std::vector<Launch> launches, Plan(flow, gpu, oracle, interrupt));
  return std::make_shared<CudaExecutable>(std::move(flow), std::move(launches), speeds);
}

CudaExecutable::CudaExecutable(Dataflow planned, std::vector<Launch> launches, const Speeds& speeds)
    : Executable(std::move(planned),
                 [&](const Step& step, size_t i) { return FamilyOf(step.op, launches[i]); }),
      id_(NewId()),
      launches_(std::move(launches)) {
  for (size_t i = 0; i < launches_.size(); ++i) {
    const Step& step = plan().steps[i];
    seconds_ += step_seconds_.emplace_back(
        std::max(SecondsOf(step, plan(), speeds), LeastSecondsOf(step.op, launches_[i])));
    if (CanBeConfined(i) && !plan().reproducible)
      longest_confinable_seconds_ = std::max(longest_confinable_seconds_, step_seconds_[i]);
    const int64_t table = TableEntries(step.op, launches_[i]) *
                          static_cast<int64_t>(kernels::WorkList::kMostBytesPerEntry);
    table_bytes_ += table;
    workspace_bytes_ = std::max(workspace_bytes_, table + launches_[i].workspace_bytes);
  }
}

// The mixed kernel's work is dealt out for all multiprocessors.
bool CudaExecutable::CanBeConfined(size_t step) const {
  const Launch::Kernel kernel = launches_[step].kernel;
  return kernel != Launch::Kernel::kCopy && kernel != Launch::Kernel::kMixed;
}

int64_t CudaExecutable::host_bytes() const {
  return Executable::host_bytes() + std::span(launches_).size_bytes();
}

}  // namespace gemmd::server
