// A plan in the making.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "server/backend/cuda/plan/planner.h"
#include "server/program/arena.h"

namespace gemmd::server {

class PlanBuilder {
 public:
  // A point to go back to.
  struct Mark {
    size_t steps;
    size_t slots;
  };

  PlanBuilder(Program& program, const GpuTraits& gpu, LtOracle& oracle)
      : program_(program), gpu_(gpu), oracle_(oracle) {}

  bool reproducible() const { return program_.reproducible; }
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
    for (size_t i = mark.steps; i < launches_.size(); ++i) bytes += launches_[i].workspace_bytes;
    return bytes;
  }
  // Whether `test(op, launch)` holds for a step.
  template <typename Test>
  bool AnySince(Mark mark, Test test) const {
    for (size_t i = mark.steps; i < launches_.size(); ++i) {
      if (test(program_.steps[i].op, launches_[i])) return true;
    }
    return false;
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

// A product whose decoded operands and bare sums would take more is done in parts.
inline constexpr int64_t kMostScratchBytes = int64_t{2} << 30;

// As the argument of an op's Map, gives its views addresses that are aligned as the real ones will
// be, for asking a kernel whether it takes them.
inline Tensor Unplaced(const View& view, Access /*access*/ = Access::kRead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {view, view ? reinterpret_cast<void*>(Arena::kAlignment + view.offset) : nullptr};
}

// Some rows of a product. With scales on A, they start as Slice needs them to.
inline Product RowsOf(Product product, Range rows) {
  const Range cols = {0, product.n()};
  product.a = Slice(product.a, rows, {0, product.k()});
  product.results =
      product.results.Map([&](const View& view, Access) { return Slice(view, rows, cols); });
  return product;
}

// planner.cc: any op on device memory.
void PlanOp(PlanBuilder& plan, Op op);
// shared_memory_plan.cc: any op on any memory.
void PlanOnCopies(PlanBuilder& plan, Op op);

// gemm_plan.cc and grouped_plan.cc: these plan anything.
void PlanGemm(PlanBuilder& plan, const Gemm& gemm);
void PlanGroupedGemm(PlanBuilder& plan, const GroupedGemm& gemm);

// Each family of kernels has a function that plans a product, or declines and changes nothing.

// own_kernels.cc: where our kernels beat the library.
bool PlanTiny(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic, const Product& product);
bool PlanTinyList(PlanBuilder& plan, const Gemm& gemm);
bool PlanFewRows(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic,
                 const Product& product);
bool PlanSplit(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic, const Product& product);
// Whether a member of a list belongs in the launch for mixed shapes.
bool SuitsMixed(const ops::Arithmetic<View>& arithmetic, const Product& product);

// lt_plan.cc: cuBLASLt, with whatever must come before and after it.
bool PlanWithLt(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic, const Product& product);
// lt_plan.cc: one pointer-array call for a list of equal shapes.
bool PlanWithCublasBatched(PlanBuilder& plan, const Gemm& gemm);

}  // namespace gemmd::server
