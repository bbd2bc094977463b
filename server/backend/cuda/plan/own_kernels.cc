// When a product goes to one of our specialised kernels. What each can take is in its header.
#include <algorithm>

#include "gemmd/kernels/mixed_gemm.h"
#include "gemmd/kernels/split_gemm.h"
#include "gemmd/kernels/tiny_gemm.h"
#include "server/backend/cuda/plan/lt_method.h"
#include "server/backend/cuda/plan/plan_builder.h"

namespace gemmd::server {
namespace {

using Arithmetic = ops::Arithmetic<View>;

// On a short batch of larger members the library's kernels end a microsecond sooner.
constexpr int64_t kAlwaysTinySide = 16;
constexpr int64_t kLeastTinyBatch = 256;
// Beyond these the library wins: on aligned members, and with its tensor cores for F64.
constexpr int64_t kMostAlignedTinySide = 32;
constexpr double kMostTinyWorkInF64 = 24 * 24 * 16;

// A smaller result leaves so many multiprocessors idle that ordinary arithmetic is as fast.
constexpr int64_t kLeastSplitResult = 1 << 20;
constexpr int64_t kLeastSplitSide = 256;

// One block walks a tile's whole k.
constexpr int64_t kMostMixedDepth = 2048;

bool SameLayout(const View& a, const View& b) {
  return static_cast<const Layout&>(a) == b && static_cast<bool>(a) == static_cast<bool>(b);
}

bool SuitsTiny(const Arithmetic& arithmetic, const Product& product, int64_t count) {
  const bool f64 = arithmetic.accumulator == DataType::kF64;
  const int64_t side = std::max({product.m(), product.n(), product.k()});
  const bool aligned = IsVectorAligned(product.a.elements) && IsVectorAligned(product.b.elements) &&
                       IsVectorAligned(product.results.d);
  return (!f64 || product.work() <= kMostTinyWorkInF64) &&
         (!aligned || side <= kMostAlignedTinySide) &&
         (count >= kLeastTinyBatch || side <= kAlwaysTinySide) &&
         kernels::TinyGemmTakes(arithmetic.Map(Unplaced), product.Map(Unplaced));
}

// Whether the library would use F32 arithmetic, and the caller has not asked for just that.
bool MaySplit(const PlanBuilder& plan, const Arithmetic& arithmetic, const Product& product) {
  using enum DataType;
  if (arithmetic.accumulator != kF32) return false;
  const LtMethod best =
      MethodsFor(arithmetic, product.a, Transposed(product.b), plan.gpu()).front();
  if (best.a.type != kF32 || best.precision == Precision::kTf32) return false;
  return arithmetic.precision == Precision::kSplit ||
         (product.a.elements.type != kF32 && product.b.elements.type != kF32);
}

// Decodes what the kernel cannot read, such as integers.
Operand Readable(PlanBuilder& plan, const Operand& operand) {
  const View& elements = operand.elements;
  if (operand.quantized() || IsWideFloat(elements.type) || IsFp8(elements.type)) return operand;
  return InAlignedRows(plan, operand, DataType::kF32);
}

}  // namespace

bool PlanTiny(PlanBuilder& plan, const Arithmetic& arithmetic, const Product& product) {
  if (!SuitsTiny(arithmetic, product, product.batch())) return false;
  plan.Emit(Gemm{arithmetic, {product}}, {Launch::Kernel::kTiny});
  return true;
}

bool PlanTinyList(PlanBuilder& plan, const Gemm& gemm) {
  const Product& first = gemm.products[0];
  auto alike = [&](const Product& other) {
    return SameLayout(other.a.elements, first.a.elements) && !other.a.quantized() &&
           SameLayout(other.b.elements, first.b.elements) && !other.b.quantized() &&
           SameLayout(other.results.c, first.results.c) &&
           SameLayout(other.results.d, first.results.d) && !other.results.bias &&
           !other.results.pre_activation;
  };
  if (first.batch() > 1 || !SuitsTiny(gemm.arithmetic, first, std::ssize(gemm.products)) ||
      !std::ranges::all_of(gemm.products, alike))
    return false;
  plan.Emit(gemm, {Launch::Kernel::kTiny});
  return true;
}

bool PlanSplit(PlanBuilder& plan, const Arithmetic& arithmetic, const Product& product) {
  if (plan.gpu().capability != 90 || product.batch() > kMostMembersApart ||
      product.m() * product.n() < kLeastSplitResult ||
      std::min({product.m(), product.n(), product.k()}) < kLeastSplitSide ||
      !MaySplit(plan, arithmetic, product))
    return false;
  const PlanBuilder::Mark mark = plan.mark();
  for (int64_t i = 0; i < product.batch(); ++i) {
    auto member = [i](const View& view, Access) { return Member(view, i); };
    Gemm one = {arithmetic.Map(member), {product.Map(member)}};
    for (Operand* operand : {&one.products[0].a, &one.products[0].b})
      *operand = Readable(plan, *operand);
    if (!kernels::SplitGemmTakes(one.arithmetic.Map(Unplaced), one.products[0].Map(Unplaced))) {
      plan.Rewind(mark);
      return false;
    }
    plan.Emit(one, {.kernel = Launch::Kernel::kSplit,
                    .workspace_bytes =
                        kernels::SplitGemmWorkspaceBytes(product.m(), product.n(), product.k())});
  }
  return true;
}

bool SuitsMixed(const Arithmetic& arithmetic, const Product& product) {
  return product.k() <= kMostMixedDepth &&
         kernels::MixedGemmTakes(arithmetic.Map(Unplaced), product.Map(Unplaced));
}

}  // namespace gemmd::server
