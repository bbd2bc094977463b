// Chooses among the families of kernels for a Gemm, and cuts up what is too large for one launch.
#include <algorithm>
#include <array>

#include "server/backend/cuda/plan/plan_builder.h"
#include "server/program/cost.h"

namespace gemmd::server {
namespace {

using Arithmetic = ops::Arithmetic<View>;

// The families that a product is offered to, in order. The general kernel takes what they decline.
constexpr std::array kFamilies = {PlanTiny, PlanWeights, PlanSplit, PlanWithLt};

// In a list, products up to this size gain more from sharing a launch than from tensor cores.
constexpr double kListedWork = 1 << 24;
constexpr int64_t kListedDepth = 1024;

// A batch that shares its B is one tall product, if the rows of its members are evenly spaced.
std::optional<Product> FoldedIntoRows(const Product& product) {
  bool folds = !product.a.quantized();
  const Product folded = product.Map([&](View view, Access access) {
    if (!view) return view;
    if (access == Access::kReadWhole) {
      folds &= view.batch_stride == 0;
    } else {
      if (view.rows == 1) view.row_stride = view.batch_stride;
      folds &= view.batch_stride == view.rows * view.row_stride;
      view.rows *= view.batch;
    }
    view.batch = 1;
    return view;
  });
  return folds ? std::optional(folded) : std::nullopt;
}

Product Folded(const Arithmetic& arithmetic, const Product& product) {
  auto varies = [](const View& scalar) { return scalar && scalar.batch_stride != 0; };
  if (product.batch() == 1 || product.k() == 0 || varies(arithmetic.alpha.matrix) ||
      varies(arithmetic.beta.matrix))
    return product;
  if (const auto folded = FoldedIntoRows(product)) return *folded;
  return FoldedIntoRows(product.Transposed()).value_or(product);
}

// Two products that together are `product`, cut across its batch or its longer side.
std::optional<std::array<Gemm, 2>> Halves(const Arithmetic& arithmetic, Product product) {
  std::array<Gemm, 2> halves;
  if (product.batch() > 1) {
    for (const int half : {0, 1}) {
      auto cut = [&](const View& view, Access) {
        View part = Member(view, half * (product.batch() / 2));
        part.batch = (product.batch() + half) / 2;
        return part;
      };
      halves[half] = {arithmetic.Map(cut), {product.Map(cut)}};
    }
    return halves;
  }
  if (product.n() > product.m()) product = product.Transposed();
  const int64_t top = RoundUp(product.m() / 2, kTileLines);
  if (top >= product.m() || (product.a.swizzled && product.a.columnwise)) return std::nullopt;
  for (const int half : {0, 1}) {
    const Range rows = half == 0 ? Range{0, top} : Range{top, product.m() - top};
    halves[half] = {arithmetic, {RowsOf(product, rows)}};
  }
  return halves;
}

// Whether a step would keep the GPU for more than about a tenth of a second. A program can be
// cancelled, and is seen to be alive, only between steps.
bool RunsLong(const Op& op, const Launch& launch) {
  const std::optional<GemmWork> work = GemmWorkOf(op, kGeneralTile);
  if (!work) return false;
  if (launch.kernel == Launch::Kernel::kOurs) return work->flops > 0.5e12;
  return work->flops > (BitsOf(work->a) <= 16 ? 70e12 : 5e12);
}

void PlanProduct(PlanBuilder& plan, const Arithmetic& arithmetic, const Product& given) {
  if (plan.Stopped()) return;
  const Product product = Folded(arithmetic, given);
  const PlanBuilder::Mark mark = plan.mark();
  if (std::ranges::none_of(kFamilies,
                           [&](auto family) { return family(plan, arithmetic, product); }))
    plan.Emit(Gemm{arithmetic, {product}});
  if (plan.BytesSince(mark) <= kMostScratchBytes && !plan.AnySince(mark, RunsLong)) return;
  if (const auto halves = Halves(arithmetic, product)) {
    plan.Rewind(mark);
    for (const Gemm& half : *halves) PlanProduct(plan, half.arithmetic, half.products[0]);
  }
}

void PlanUnequalList(PlanBuilder& plan, const Gemm& gemm) {
  Gemm mixed = {gemm.arithmetic};
  Gemm small = {gemm.arithmetic};
  for (const Product& product : gemm.products) {
    if (SuitsMixed(gemm.arithmetic, product)) {
      mixed.products.push_back(product);
    } else if (product.work() * product.batch() <= kListedWork && product.k() <= kListedDepth) {
      small.products.push_back(product);
    } else {
      PlanProduct(plan, gemm.arithmetic, product);
    }
  }
  if (!mixed.products.empty()) plan.Emit(std::move(mixed), {Launch::Kernel::kMixed});
  if (!small.products.empty()) plan.Emit(std::move(small));
}

}  // namespace

void PlanGemm(PlanBuilder& plan, const Gemm& gemm) {
  if (gemm.products.size() == 1) return PlanProduct(plan, gemm.arithmetic, gemm.products[0]);
  const PlanBuilder::Mark mark = plan.mark();
  if (!PlanTinyList(plan, gemm) && !PlanWithCublasBatched(plan, gemm)) PlanUnequalList(plan, gemm);
  if (plan.Stopped() || !plan.AnySince(mark, RunsLong)) return;
  plan.Rewind(mark);
  const auto middle = gemm.products.begin() + std::ssize(gemm.products) / 2;
  PlanGemm(plan, {gemm.arithmetic, {gemm.products.begin(), middle}});
  PlanGemm(plan, {gemm.arithmetic, {middle, gemm.products.end()}});
}

}  // namespace gemmd::server
