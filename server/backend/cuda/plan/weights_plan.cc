// When a product goes to the kernels that read 8-bit and 4-bit weights at their own size.
#include <algorithm>
#include <limits>

#include "gemmd/kernels/few_rows_gemm.h"
#include "gemmd/kernels/weights_gemm.h"
#include "server/backend/cuda/plan/lt_method.h"
#include "server/backend/cuda/plan/plan_builder.h"

namespace gemmd::server {
namespace {

using Arithmetic = ops::Arithmetic<View>;

// The kernel for few rows is one launch and not three, and reads the weights once for this many.
constexpr int64_t kMostFewRows = 16;
// It does not divide k among blocks, so a long k needs enough columns to fill the GPU.
constexpr int64_t kMostDepthPerColumn = 2;
constexpr int64_t kAnyDepth = 4096;

// With more rows than these, the library wins: on FP8 with block scales, on FP8 that must be copied
// first, and on weights that are first decoded to 16 bits or to TF32.
constexpr int64_t kMostRowsOnBlocks = 64;
constexpr int64_t kMostRowsOnCopies = 512;
constexpr int64_t kMostRowsOnDecoded = 512;
constexpr int64_t kMostRowsInTf32 = 1024;

bool IsAlongK(const View& lines) { return lines.col_stride == 1 || lines.cols == 1; }

// How many rows may meet one matrix of `weights` (n x k) before the library is quicker.
int64_t MostRows(const PlanBuilder& plan, const Arithmetic& arithmetic, const Operand& rows,
                 const Operand& weights) {
  const LtMethod best = MethodsFor(arithmetic, rows, weights, plan.gpu()).front();
  if (best.narrow) {
    const bool as_they_lie = IsVectorAligned(weights.elements) && weights.elements.rows % 8 == 0;
    if (!IsAlongK(weights.elements)) return 0;
    return !as_they_lie ? kMostRowsOnCopies : HasBlocks(weights.recipe) ? kMostRowsOnBlocks : 0;
  }
  // TF32 runs at half speed, and so do the two pieces that an F16 row becomes beside MX weights.
  if (best.precision == Precision::kTf32 && HasByteScales(weights.recipe)) return kMostRowsInTf32;
  if (BitsOf(best.a.type) > 16) return std::numeric_limits<int64_t>::max();
  return IsAlongK(weights.elements) ? std::min(kMostRowsOnDecoded, weights.elements.rows) : 0;
}

// Rows that a BF16 holds exactly are decoded to it, unless both sides are E4M3.
Operand ReadyRows(PlanBuilder& plan, Operand rows, const Operand& weights) {
  auto is_e4m3 = [](const Operand& m) {
    return m.elements.type == DataType::kF8E4M3 && !HasByteScales(m.recipe);
  };
  if (BitsOf(rows.elements.type) > 8 || (rows.quantized() && !HasByteScales(rows.recipe)) ||
      (is_e4m3(rows) && is_e4m3(weights)))
    return rows;
  return InAlignedRows(plan, rows, DataType::kBF16);
}

// Copies what of `weights` (n x k) does not lie as the kernel reads it.
Operand ReadyWeights(PlanBuilder& plan, Operand weights) {
  View& elements = weights.elements;
  if (!IsAlongK(elements) && BitsOf(elements.type) == 8)
    elements = InAlignedRows(plan, {elements}, elements.type).elements;
  View& scales = weights.scales;
  const bool in_pairs =
      scales.col_stride == 1 && (scales.offset | scales.row_stride | scales.batch_stride) % 2 == 0;
  if (weights.recipe == Recipe::kNvfp4 && !weights.swizzled && !in_pairs)
    scales = InAlignedRows(plan, {scales}, scales.type).elements;
  return weights;
}

bool TryFewRows(PlanBuilder& plan, const Arithmetic& arithmetic, Product product) {
  const View rows = product.a.elements;
  const int64_t columns = product.n() * product.batch();
  if (product.m() > kMostFewRows || BitsOf(rows.type) != 16 ||
      product.k() > std::max(kAnyDepth, kMostDepthPerColumn * columns))
    return false;
  product.a = InAlignedRows(plan, product.a, rows.type);
  if (!kernels::FewRowsGemmTakes(arithmetic.Map(Unplaced), product.Map(Unplaced))) return false;
  plan.Emit(Gemm{arithmetic, {product}}, {Launch::Kernel::kFewRows});
  return true;
}

bool TryWeights(PlanBuilder& plan, const Arithmetic& arithmetic, Product product) {
  const Operand weights = Transposed(product.b);
  if (IsSmall(product) || product.m() > MostRows(plan, arithmetic, product.a, weights))
    return false;
  product.a = ReadyRows(plan, product.a, weights);
  product.b = Transposed(ReadyWeights(plan, weights));
  const ops::Product<Tensor> unplaced = product.Map(Unplaced);
  if (!kernels::WeightsGemmTakes(arithmetic.Map(Unplaced), unplaced)) return false;
  plan.Emit(Gemm{arithmetic, {product}},
            {.kernel = Launch::Kernel::kWeights,
             .workspace_bytes = kernels::WeightsGemmWorkspaceBytes(unplaced)});
  return true;
}

}  // namespace

bool PlanWeights(PlanBuilder& plan, const Arithmetic& arithmetic, const Product& given) {
  if (plan.gpu().capability != 90 || arithmetic.accumulator != DataType::kF32) return false;
  // Where either side could be the weights, the longer one is.
  const Product wide = given.m() <= given.n() ? given : given.Transposed();
  for (const Product& product : {wide, wide.Transposed()}) {
    if (BitsOf(product.b.elements.type) > 8) continue;
    for (const auto attempt : {TryFewRows, TryWeights}) {
      const PlanBuilder::Mark mark = plan.mark();
      if (attempt(plan, arithmetic, product)) return true;
      plan.Rewind(mark);
    }
  }
  return false;
}

bool PlanNarrowExperts(PlanBuilder& plan, GroupedGemm gemm) {
  const Operand first = Transposed(gemm.experts[0].b);
  Operand& a = gemm.rows.a;
  if (plan.gpu().capability != 90 || gemm.rows.accumulator != DataType::kF32 ||
      BitsOf(first.elements.type) > 8)
    return false;
  const PlanBuilder::Mark mark = plan.mark();
  a = ReadyRows(plan, a, first);
  for (auto& some : gemm.experts) some.b = Transposed(ReadyWeights(plan, Transposed(some.b)));
  const ops::GroupedRows<Tensor> rows = gemm.rows.Map(Unplaced);
  const std::vector<ops::Experts<Tensor>> experts = UnplacedExperts(gemm);
  if (plan.BytesSince(mark) > kMostScratchBytes || !kernels::WeightsGemmTakes(rows, experts)) {
    plan.Rewind(mark);
    return false;
  }
  plan.Emit(std::move(gemm),
            {.kernel = Launch::Kernel::kWeights,
             .workspace_bytes = kernels::WeightsGemmWorkspaceBytes(rows, experts)});
  return true;
}

}  // namespace gemmd::server
