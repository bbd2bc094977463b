// A plan in the making.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "server/backend/cuda/plan/planner.h"

namespace gemmd::server {

class Draft {
 public:
  // A point to go back to.
  struct Mark {
    size_t steps;
    size_t slots;
  };

  Draft(Program& program, const GpuTraits& gpu, LtOracle& oracle)
      : program_(program), gpu_(gpu), oracle_(oracle) {}

  const GpuTraits& gpu() const { return gpu_; }
  LtOracle& oracle() const { return oracle_; }
  const Slot& slot(const View& view) const { return program_.slots[view.slot]; }

  void set_origin(int origin) { origin_ = origin; }
  void Emit(Op op, const Launch& launch = {}) {
    program_.steps.push_back({std::move(op), origin_});
    launches_.push_back(launch);
  }

  View Temporary(const Layout& layout) { return program_.AddTemporary(layout); }
  // A 1 x 1 matrix that holds `bits`.
  template <typename Bits>
  View Constant(DataType type, Bits bits) {
    const std::string_view bytes(reinterpret_cast<const char*>(&bits), sizeof(bits));
    return program_.Add({type, 1, 1, 1},
                        {.bytes = sizeof(bits), .upload = true, .contents = absl::Cord(bytes)});
  }

  Mark mark() const { return {launches_.size(), program_.slots.size()}; }
  size_t StepsSince(Mark mark) const { return launches_.size() - mark.steps; }
  int64_t BytesSince(Mark mark) const {
    int64_t bytes = 0;
    for (size_t i = mark.slots; i < program_.slots.size(); ++i) bytes += program_.slots[i].bytes;
    return bytes;
  }
  void Rewind(Mark mark) {
    program_.steps.resize(mark.steps);
    launches_.resize(mark.steps);
    program_.slots.resize(mark.slots);
  }

  std::vector<Launch> TakeLaunches() { return std::move(launches_); }

 private:
  Program& program_;
  const GpuTraits& gpu_;
  LtOracle& oracle_;
  std::vector<Launch> launches_;
  int origin_ = 0;
};

// Each family of kernels has a function that plans a product, or declines and changes nothing.

// lt_plan.cc: cuBLASLt, with whatever must come before and after it.
bool PlanWithLt(Draft& draft, const ops::Arithmetic<View>& arithmetic, const Product& product);
// lt_plan.cc: one pointer-array call for a list of equal shapes.
bool PlanWithCublasBatched(Draft& draft, const Gemm& gemm);

}  // namespace gemmd::server
