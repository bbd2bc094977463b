#include "server/backend/cpu/cpu_backend.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include <absl/time/clock.h>
#include <cblas.h>

#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/reply_bytes.h"
#include "server/base/errors.h"
#include "server/program/arena.h"
#include "server/program/tiled_search.h"

namespace gemmd::server {
namespace {

// calloc leaves large blocks to the kernel, which zeroes pages only when they are touched.
class HeapMemory final : public Memory {
 public:
  static absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes, int64_t most) {
    void* block = bytes <= most ? std::calloc(bytes + Arena::kAlignment, 1) : nullptr;
    if (block == nullptr) {
      return Error(Reason::kOutOfMemory, "the host has no room for ", bytes, " bytes");
    }
    return std::make_unique<HeapMemory>(block, bytes);
  }

  HeapMemory(void* block, int64_t bytes)
      : Memory(static_cast<std::byte*>(block) +
                   -reinterpret_cast<uintptr_t>(block) % Arena::kAlignment,
               bytes, /*on_host=*/false),
        block_(block) {}
  ~HeapMemory() override { std::free(block_); }

 private:
  void* block_;
};

void RunOp(const Op& op, const Arena& arena) {
  std::visit(Overloaded{[&](const Gemm& gemm) {
                          const auto arithmetic = gemm.arithmetic.Map(arena);
                          for (const auto& product : gemm.products) {
                            cpu::Multiply(arithmetic, product.Map(arena));
                          }
                        },
                        [&](const GroupedGemm& gemm) {
                          std::vector<ops::Experts<Tensor>> experts;
                          experts.reserve(gemm.experts.size());
                          for (const auto& some : gemm.experts) experts.push_back(some.Map(arena));
                          cpu::Multiply(gemm.rows.Map(arena), experts);
                        },
                        [&](const MoveScales& list) {
                          for (const auto& array : list.arrays) {
                            cpu::Move(list.move, array.Map(arena));
                          }
                        },
                        [&](const auto& other) { cpu::Run(other.Map(arena)); }},
             op);
}

class CpuLane final : public Lane {
 public:
  explicit CpuLane(const DeviceInfo& info) : info_(info) {}

  absl::StatusOr<RunReport> Run(Program& program, Checkpoint checkpoint) override {
    TileSearches(program);
    Arena arena(program);
    ABSL_ASSIGN_OR_RETURN(const auto memory,
                          HeapMemory::Allocate(arena.bytes(), info_.memory_bytes));
    arena.Place(memory->data());

    RunReport report;
    absl::Time last = absl::Now();
    auto lap = [&last] {
      const absl::Time start = std::exchange(last, absl::Now());
      return absl::ToDoubleSeconds(last - start);
    };

    for (int i = 0; i < std::ssize(program.slots); ++i) {
      if (!program.slots[i].upload) continue;
      auto* to = reinterpret_cast<char*>(arena.Address(i));
      for (const auto chunk : program.slots[i].contents.Chunks())
        to = std::ranges::copy(chunk, to).out;
    }
    report.copy_in_seconds = lap();

    auto clearing = arena.clearings().begin();
    for (size_t i = 0; i < program.steps.size(); ++i) {
      ABSL_RETURN_IF_ERROR(checkpoint(SecondsOf(program.steps[i], program, info_.speeds)));
      for (; clearing != arena.clearings().end() && clearing->step == i; ++clearing) {
        std::memset(arena.Address(clearing->slot), 0, program.slots[clearing->slot].bytes);
      }
      try {
        RunOp(program.steps[i].op, arena);
      } catch (const std::bad_alloc&) {
        return Error(Reason::kExecutionFailed, "op ", program.steps[i].origin,
                     " ran out of host memory; destinations may have been written");
      }
      report.launches.emplace_back("cpu");
    }
    report.compute_seconds = lap();

    for (int i = 0; i < std::ssize(program.slots); ++i) {
      Slot& slot = program.slots[i];
      if (slot.reply) AppendCopy(slot.contents, arena.Address(i), slot.bytes);
    }
    report.copy_out_seconds = lap();
    return report;
  }

 private:
  const DeviceInfo& info_;
};

int64_t HostMemoryBytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

class CpuBackend final : public Backend {
 public:
  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes) override {
    return HeapMemory::Allocate(bytes, info_.memory_bytes);
  }
  absl::StatusOr<std::unique_ptr<Memory>> Pin(void* pages, int64_t bytes) override {
    return std::make_unique<Memory>(pages, bytes, /*on_host=*/true);
  }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane(bool /*urgent*/) override {
    return std::make_unique<CpuLane>(info_);
  }

 private:
  DeviceInfo info_ = {.backend = "cpu",
                      .name = absl::StrCat("CPU (OpenBLAS ", openblas_get_corename(), ")"),
                      .memory_bytes = HostMemoryBytes(),
                      .buffer_bytes = HostMemoryBytes() / 2,
                      .speeds = {.narrow_flops = 6e10,
                                 .f32_flops = 6e10,
                                 .f64_flops = 3e10,
                                 .integer_flops = 3e9,
                                 .memory_bytes = 1e9,
                                 .link_bytes = 5e9}};
};

}  // namespace

std::unique_ptr<Backend> NewCpuBackend() {
  // The lanes are the parallelism, and a product's bits must not depend on who else is running.
  openblas_set_num_threads(1);
  return std::make_unique<CpuBackend>();
}

}  // namespace gemmd::server
