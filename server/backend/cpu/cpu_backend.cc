#include "server/backend/cpu/cpu_backend.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <optional>

#include <absl/time/clock.h>
#include <cblas.h>

#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/host_memory.h"
#include "server/backend/reply_bytes.h"
#include "server/base/errors.h"
#include "server/program/arena.h"
#include "server/program/tiled_search.h"

namespace gemmd::server {
namespace {

void RunOp(const Op& op, const Placement& placement) {
  std::visit(Overloaded{[&](const Gemm& gemm) {
                          const auto arithmetic = gemm.arithmetic.Map(placement);
                          for (const auto& product : gemm.products) {
                            cpu::Multiply(arithmetic, product.Map(placement));
                          }
                        },
                        [&](const GroupedGemm& gemm) {
                          std::vector<ops::Experts<Tensor>> experts;
                          experts.reserve(gemm.experts.size());
                          for (const auto& some : gemm.experts)
                            experts.push_back(some.Map(placement));
                          cpu::Multiply(gemm.rows.Map(placement), experts);
                        },
                        [&](const MoveScales& list) {
                          for (const auto& array : list.arrays) {
                            cpu::Move(list.move, array.Map(placement));
                          }
                        },
                        [&](const auto& other) { cpu::Run(other.Map(placement)); }},
             op);
}

class CpuLane final : public Lane {
 public:
  CpuLane(const DeviceInfo& info, Budget& scratch) : info_(info), scratch_(scratch) {}

  absl::StatusOr<RunReport> Run(const Executable& executable, Bindings& bindings,
                                Checkpoint checkpoint) override {
    const int64_t bytes = executable.arena().bytes();
    const std::optional<Budget::Reservation> counted = scratch_.TryReserve(bytes);
    if (!counted) {
      return Error(Reason::kOutOfMemory, "the program needs ", bytes,
                   " bytes of memory beside the buffers, but ", scratch_.used(), " of ",
                   scratch_.limit(), " are in use");
    }
    ABSL_ASSIGN_OR_RETURN(const auto memory, AllocateOnHost(bytes));
    const Placement placement(executable, bindings, memory->data());
    const Dataflow& plan = executable.plan();

    RunReport report;
    absl::Time last = absl::Now();
    auto lap = [&last] {
      const absl::Time start = std::exchange(last, absl::Now());
      return absl::ToDoubleSeconds(last - start);
    };
    for (const int slot : executable.transfers()) {
      placement.ForEachUploadedPiece(slot, [&](int64_t offset, std::string_view piece) {
        std::memcpy(placement.Address(slot) + offset, piece.data(), piece.size());
      });
    }
    report.copy_in_seconds = lap();

    for (const int slot : executable.arena().checks())
      std::memset(placement.Address(slot), 0, plan.slots[slot].bytes);
    for (int64_t round = 0; round < bindings.repeat; ++round) {
      ABSL_RETURN_IF_ERROR(RunSteps(executable, placement, checkpoint));
    }
    report.compute_seconds = lap();

    bindings.results.assign(plan.results, {});
    for (const int index : executable.transfers()) {
      const Slot& slot = plan.slots[index];
      if (slot.returned())
        AppendCopy(bindings.results[slot.result], placement.Address(index), slot.bytes);
    }
    report.copy_out_seconds = lap();
    return report;
  }

 private:
  absl::Status RunSteps(const Executable& executable, const Placement& placement,
                        Checkpoint checkpoint) const {
    const Dataflow& plan = executable.plan();
    const std::vector<Arena::Clearing>& clearings = executable.arena().clearings();
    auto clearing = clearings.begin();
    for (size_t i = 0; i < plan.steps.size(); ++i) {
      ABSL_RETURN_IF_ERROR(checkpoint(SecondsOf(plan.steps[i], plan, info_.speeds)));
      for (; clearing != clearings.end() && clearing->step == i; ++clearing) {
        std::memset(placement.Address(clearing->slot), 0, plan.slots[clearing->slot].bytes);
      }
      try {
        RunOp(plan.steps[i].op, placement);
      } catch (const std::bad_alloc&) {
        return Error(Reason::kExecutionFailed, "op ", plan.steps[i].origin,
                     " ran out of host memory; destinations may have been written");
      }
    }
    return absl::OkStatus();
  }

  const DeviceInfo& info_;
  Budget& scratch_;
};

int64_t HostMemoryBytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

// Its configuration starts with its name and version.
std::string BlasLibrary() {
  const std::string configuration = openblas_get_config();
  return configuration.substr(0, configuration.find(' ', configuration.find(' ') + 1));
}

class CpuBackend final : public Backend {
 public:
  const DeviceInfo& info() const override { return info_; }

  // A GPU's programs use what the buffers leave of its memory. Here they share the host with
  // everything else, so they get as much again as buffers and queued requests may hold.
  void SetLimits(const Limits& limits) override {
    const int64_t most = info_.memory_bytes / 3;
    scratch_.emplace(std::min(
        std::min(limits.max_resident_bytes, most) + std::min(limits.max_queued_bytes, most), most));
  }

  absl::StatusOr<std::shared_ptr<const Executable>> Compile(Dataflow flow, Interrupt) override {
    TileSearches(flow, {.scores = 1 << 24, .table_elements = 1 << 27});
    return std::make_shared<Executable>(std::move(flow), [](const Step&, size_t) { return "cpu"; });
  }

  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes) override {
    if (bytes <= info_.memory_bytes) return AllocateOnHost(bytes);
    return Error(Reason::kOutOfMemory, "the host has no room for ", bytes, " bytes");
  }
  absl::StatusOr<std::unique_ptr<Memory>> Pin(void* pages, int64_t bytes) override {
    return std::make_unique<Memory>(pages, bytes, /*on_host=*/true);
  }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane(bool /*urgent*/) override {
    return std::make_unique<CpuLane>(info_, *scratch_);
  }

 private:
  DeviceInfo info_ = {.backend = "cpu",
                      .name = absl::StrCat("CPU (OpenBLAS ", openblas_get_corename(), ")"),
                      .blas_library = BlasLibrary(),
                      .memory_bytes = HostMemoryBytes(),
                      .buffer_bytes = HostMemoryBytes() / 2,
                      .speeds = {.narrow_flops = 6e10,
                                 .f32_flops = 6e10,
                                 .f64_flops = 3e10,
                                 .integer_flops = 3e9,
                                 .memory_bytes = 1e9,
                                 .link_bytes = 5e9}};
  std::optional<Budget> scratch_{info_.memory_bytes / 3};  // For the arenas of all lanes.
};

}  // namespace

std::unique_ptr<Backend> NewCpuBackend() {
  // We cut products into tiles ourselves, so that their bits do not depend on the number of cores.
  openblas_set_num_threads(1);
  return std::make_unique<CpuBackend>();
}

}  // namespace gemmd::server
