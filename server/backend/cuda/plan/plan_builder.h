// A plan in the making.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "server/backend/cuda/plan/planner.h"
#include "server/base/errors.h"
#include "server/program/arena.h"

namespace gemmd::server {

class PlanBuilder {
 public:
  // A point to go back to.
  struct Mark {
    size_t steps;
    size_t slots;
  };

  PlanBuilder(Dataflow& flow, const GpuTraits& gpu, LtOracle& oracle, Interrupt interrupt,
              int64_t most_steps)
      : flow_(flow), gpu_(gpu), oracle_(oracle), interrupt_(interrupt), most_steps_(most_steps) {}

  bool reproducible() const { return flow_.reproducible; }
  const GpuTraits& gpu() const { return gpu_; }
  const Slot& slot(const View& view) const { return flow_.slots[view.slot]; }

  // How cuBLASLt runs the shape, if it can and gets it right.
  std::optional<LtAlgorithm> AlgorithmFor(const LtShape& shape) const {
    return AnyStrikes(gpu_.defects, shape) ? std::nullopt : oracle_.Find(shape);
  }

  // Whether planning has been interrupted or has gone too far. Whatever is emitted from then on
  // will be thrown away, so every loop and recursion over a request's parts asks.
  bool Stopped() {
    if (stopped_.ok() && std::ssize(launches_) > most_steps_) {
      stopped_ = Error(Reason::kLimitExceeded, "the request would take over ", most_steps_,
                       " launches; split it");
    }
    if (stopped_.ok() && ++looks_ % kLooksPerInterrupt == 0) stopped_ = interrupt_();
    return !stopped_.ok();
  }

  void set_origin(int origin) { origin_ = origin; }
  void Emit(Op op, const Launch& launch = {}) {
    flow_.steps.push_back({std::move(op), origin_});
    launches_.push_back(launch);
  }

  View Temporary(const Layout& layout) { return flow_.AddTemporary(layout); }
  // A 1 x 1 matrix that holds `bits`.
  template <typename Bits>
  View Constant(DataType type, Bits bits) {
    const std::string bytes(reinterpret_cast<const char*>(&bits), sizeof(bits));
    return flow_.Add({type, 1, 1, 1}, {.bytes = sizeof(bits), .constant = bytes});
  }

  Mark mark() const { return {launches_.size(), flow_.slots.size()}; }
  size_t StepsSince(Mark mark) const { return launches_.size() - mark.steps; }
  int64_t BytesSince(Mark mark) const {
    int64_t bytes = 0;
    for (size_t i = mark.slots; i < flow_.slots.size(); ++i) bytes += flow_.slots[i].bytes;
    for (size_t i = mark.steps; i < launches_.size(); ++i) bytes += launches_[i].workspace_bytes;
    return bytes;
  }
  // Whether `test(op, launch)` holds for a step.
  template <typename Test>
  bool AnySince(Mark mark, Test test) const {
    for (size_t i = mark.steps; i < launches_.size(); ++i) {
      if (test(flow_.steps[i].op, launches_[i])) return true;
    }
    return false;
  }
  void Rewind(Mark mark) {
    flow_.steps.resize(mark.steps);
    launches_.resize(mark.steps);
    flow_.slots.resize(mark.slots);
  }

  absl::StatusOr<std::vector<Launch>> TakeLaunches() {
    if (!stopped_.ok()) return stopped_;
    return std::move(launches_);
  }

 private:
  static constexpr int kLooksPerInterrupt = 64;

  Dataflow& flow_;
  const GpuTraits& gpu_;
  LtOracle& oracle_;
  const Interrupt interrupt_;
  const int64_t most_steps_;
  absl::Status stopped_;
  int64_t looks_ = 0;
  std::vector<Launch> launches_;
  int origin_ = 0;
};

// A product whose decoded operands and bare sums would take more is done in parts.
inline constexpr int64_t kMostScratchBytes = int64_t{2} << 30;

// Some families take a launch for each member of a batch. They decline a longer one.
inline constexpr int64_t kMostMembersApart = 4096;
// The side of the tiles that the general product works in.
inline constexpr int64_t kGeneralTile = 64;

// As the argument of an op's Map, gives its views addresses that are aligned as the real ones will
// be, for asking a kernel whether it takes them.
inline Tensor Unplaced(const View& view, Access /*access*/ = Access::kRead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {view, view ? reinterpret_cast<void*>(Arena::kAlignment + view.offset) : nullptr};
}

inline std::vector<ops::Experts<Tensor>> UnplacedExperts(const GroupedGemm& gemm) {
  std::vector<ops::Experts<Tensor>> experts;
  experts.reserve(gemm.experts.size());
  for (const auto& some : gemm.experts) experts.push_back(some.Map(Unplaced));
  return experts;
}

// Whether our general kernel finishes it before several launches could.
inline bool IsSmall(const Product& product) {
  return product.work() * product.batch() < 1 << 21 && product.k() <= 512;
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
// planner.cc: an operand of lines x k, decoded but for its multiplier, in aligned rows of `type`.
// It is copied unless it lies so already.
Operand InAlignedRows(PlanBuilder& plan, Operand operand, DataType type);
// shared_memory_plan.cc: any op on any memory.
void PlanOnCopies(PlanBuilder& plan, Op op);

// gemm_plan.cc and grouped_plan.cc: these plan anything.
void PlanGemm(PlanBuilder& plan, const Gemm& gemm);
void PlanGroupedGemm(PlanBuilder& plan, const GroupedGemm& gemm);

// row_plans.cc: the ops on rows whose kernels need more than one launch, or memory of their own.
void PlanRows(PlanBuilder& plan, ops::TopK<View> op);
void PlanRows(PlanBuilder& plan, ops::Reduce<View> op);
void PlanRows(PlanBuilder& plan, ops::RunningSum<View> op);
void PlanRows(PlanBuilder& plan, ops::Scatter<View> op);
void PlanRows(PlanBuilder& plan, ops::Quantize<View> op);
void PlanRows(PlanBuilder& plan, const ops::Search<View>& op);
// Whether it is better as one step than as a product and a TopK.
bool SuitsSearch(const GpuTraits& gpu, const ops::Search<View>& op);

// Each family of kernels has a function that plans a product, or declines and changes nothing.

// own_kernels.cc: where our kernels beat the library.
bool PlanTiny(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic, const Product& product);
bool PlanTinyList(PlanBuilder& plan, const Gemm& gemm);
bool PlanSplit(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic, const Product& product);
// Whether a member of a list belongs in the launch for mixed shapes.
bool SuitsMixed(const ops::Arithmetic<View>& arithmetic, const Product& product);

// weights_plan.cc: 8-bit and 4-bit weights, read at their own size.
bool PlanWeights(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic,
                 const Product& product);
bool PlanNarrowExperts(PlanBuilder& plan, GroupedGemm gemm);

// lt_plan.cc: cuBLASLt, with whatever must come before and after it.
bool PlanWithLt(PlanBuilder& plan, const ops::Arithmetic<View>& arithmetic, const Product& product);
// lt_plan.cc: one pointer-array call for a list of equal shapes.
bool PlanWithCublasBatched(PlanBuilder& plan, const Gemm& gemm);

}  // namespace gemmd::server
