// Plans a GroupedGemm: one of Hopper's kernels if it takes the operands; else, with the sizes known
// here, a list of ordinary products; else the mixed kernel; else one of those kernels on operands
// that are first decoded or realigned; else the general kernel.
#include <algorithm>

#include "gemmd/kernels/grouped_gemm.h"
#include "gemmd/kernels/mixed_gemm.h"
#include "server/backend/cuda/plan/lt_method.h"
#include "server/backend/cuda/plan/plan_builder.h"

namespace gemmd::server {
namespace {

bool PlanMixed(PlanBuilder& plan, const GroupedGemm& gemm) {
  const ops::GroupedRows<Tensor> rows = gemm.rows.Map(Unplaced);
  if (!kernels::MixedGemmTakes(rows, UnplacedExperts(gemm))) return false;
  plan.Emit(gemm, {.kernel = Launch::Kernel::kMixed,
                   .workspace_bytes = kernels::MixedGemmWorkspaceBytes(rows)});
  return true;
}

bool PlanOnHopper(PlanBuilder& plan, GroupedGemm gemm) {
  if (plan.gpu().capability != 90 ||
      !kernels::GroupedGemmTakes(gemm.rows.Map(Unplaced), UnplacedExperts(gemm)))
    return false;
  // The kernel reads one scale from each of many rows at a time.
  Operand& a = gemm.rows.a;
  if (a.recipe == Recipe::kBlock1d && a.scales.row_stride > 1) {
    const View scales = a.scales;
    a.scales = plan.Temporary(Layout::ColumnMajor(scales.type, scales.rows, scales.cols));
    plan.Emit(ops::Convert<View>{{scales}, a.scales});
  }
  plan.Emit(std::move(gemm), {Launch::Kernel::kGrouped});
  return true;
}

bool PlanDecoded(PlanBuilder& plan, GroupedGemm gemm) {
  Operand& a = gemm.rows.a;
  const Operand b = Transposed(gemm.experts[0].b);
  const int64_t groups = gemm.rows.offsets.cols - 1;
  const auto methods = MethodsFor({.accumulator = gemm.rows.accumulator}, a, b, plan.gpu());
  // Scales that would come after the sums are not exact in 16 bits.
  auto decodes = [](const Operand& m) { return !m.quantized() || HasByteScales(m.recipe); };
  // With fewer rows than experts, decoding them all does not pay.
  if (methods.empty() || BitsOf(methods.back().a.type) != 16 || !decodes(a) || !decodes(b) ||
      a.multiplier || a.elements.rows < groups)
    return false;
  const DataType type = methods.back().a.type;
  const PlanBuilder::Mark mark = plan.mark();
  a = InAlignedRows(plan, a, type);
  for (auto& some : gemm.experts)
    some.b = Transposed(InAlignedRows(plan, Transposed(some.b), type));
  if (plan.BytesSince(mark) <= kMostScratchBytes &&
      (PlanOnHopper(plan, gemm) || PlanMixed(plan, gemm)))
    return true;
  plan.Rewind(mark);
  return false;
}

bool PlanAsList(PlanBuilder& plan, const GroupedGemm& gemm) {
  const ops::GroupedRows<View>& rows = gemm.rows;
  const std::vector<int64_t>& offsets = gemm.known_offsets;
  const Operand& a = rows.a;
  const bool cuts_anywhere =
      IsUniform(a.recipe) || (!a.columnwise && !a.swizzled && LineShift(a.recipe) == 0);
  const bool whole_bytes = a.elements.type != DataType::kF4E2M1 || a.elements.row_stride % 2 == 0;
  if (rows.skip || offsets.empty() || !cuts_anywhere || !whole_bytes) return false;
  Gemm list = {{.accumulator = rows.accumulator}};
  const Range cols = {0, rows.d.cols};
  size_t group = 0;
  for (const auto& some : gemm.experts) {
    for (int64_t i = 0; i < some.b.elements.batch; ++i, ++group) {
      const Range range = {offsets[group], offsets[group + 1] - offsets[group]};
      if (range.count == 0) continue;
      list.products.push_back(
          {Slice(a, range, {0, a.elements.cols}),
           some.Map([i](const View& view, Access) { return Member(view, i); }).b,
           {.d = Slice(rows.d, range, cols)}});
    }
  }
  if (!list.products.empty()) PlanGemm(plan, list);
  if (const Range rest = {offsets.back(), rows.d.rows - offsets.back()}; rest.count > 0)
    plan.Emit(Gemm{list.arithmetic, {{.results = {.d = Slice(rows.d, rest, cols)}}}});
  return true;
}

}  // namespace

void PlanGroupedGemm(PlanBuilder& plan, const GroupedGemm& gemm) {
  if (!PlanOnHopper(plan, gemm) && !PlanNarrowExperts(plan, gemm) && !PlanAsList(plan, gemm) &&
      !PlanMixed(plan, gemm) && !PlanDecoded(plan, gemm))
    plan.Emit(gemm);
}

}  // namespace gemmd::server
