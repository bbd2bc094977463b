#include "server/backend/cuda/plan/planner.h"

#include <algorithm>
#include <array>

#include "server/backend/cuda/plan/draft.h"
#include "server/program/tiled_search.h"

namespace gemmd::server {
namespace {

using Arithmetic = ops::Arithmetic<View>;

// The families that a product is offered to, in order. The general kernel takes what they decline.
constexpr std::array kFamilies = {PlanWithLt};

// In a list, products up to this size gain more from sharing a launch than from tensor cores.
constexpr double kListedWork = 1 << 24;
constexpr int64_t kListedDepth = 1024;
// A product whose decoded operands and bare sums would take more is done in parts.
constexpr int64_t kMostScratchBytes = int64_t{2} << 30;
// A long row is searched in segments of at least this length, until the GPU is busy.
constexpr int64_t kLeastSegment = 16384;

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
    Product part = product;
    part.a = Slice(product.a, rows, {0, product.k()});
    part.results = product.results.Map(
        [&](const View& view, Access) { return Slice(view, rows, {0, product.n()}); });
    halves[half] = {arithmetic, {part}};
  }
  return halves;
}

void PlanProduct(Draft& draft, const Arithmetic& arithmetic, const Product& given) {
  const Product product = Folded(arithmetic, given);
  const Draft::Mark mark = draft.mark();
  if (std::ranges::none_of(kFamilies,
                           [&](auto plan) { return plan(draft, arithmetic, product); })) {
    return draft.Emit(Gemm{arithmetic, {product}});
  }
  if (draft.BytesSince(mark) <= kMostScratchBytes) return;
  if (const auto halves = Halves(arithmetic, product)) {
    draft.Rewind(mark);
    for (const Gemm& half : *halves) PlanProduct(draft, half.arithmetic, half.products[0]);
  }
}

void PlanGemm(Draft& draft, const Gemm& gemm) {
  if (gemm.products.size() == 1) return PlanProduct(draft, gemm.arithmetic, gemm.products[0]);
  if (PlanWithCublasBatched(draft, gemm)) return;
  Gemm small = {gemm.arithmetic};
  for (const Product& product : gemm.products) {
    if (product.work() * product.batch() <= kListedWork && product.k() <= kListedDepth) {
      small.products.push_back(product);
    } else {
      PlanProduct(draft, gemm.arithmetic, product);
    }
  }
  if (!small.products.empty()) draft.Emit(std::move(small));
}

// A row is one thread block's work, so a few long rows are first searched in segments.
void PlanTopK(Draft& draft, ops::TopK<View> op) {
  const View input = op.input;
  const int64_t segments = std::min(input.cols / kLeastSegment,
                                    4 * draft.gpu().multiprocessors / (input.batch * input.rows));
  if (segments > 1) {
    ops::TopK<View> first = {.input = input, .labels = op.labels, .segments = segments};
    op.input = first.scores =
        draft.Temporary(Layout::RowMajor(input.type, input.rows, segments * op.k(), input.batch));
    op.labels = first.indices = draft.Temporary(
        Layout::RowMajor(DataType::kI64, input.rows, segments * op.k(), input.batch));
    draft.Emit(first);
  }
  draft.Emit(op);
}

void CopySpan(Draft& draft, const View& from, const View& to) {
  const Layout bytes = Layout::RowMajor(DataType::kU8, 1, from.SpanBytes());
  draft.Emit(ops::Convert<View>{{{bytes, from.slot, from.offset}}, {bytes, to.slot, to.offset}},
             {Launch::Kernel::kCopy});
}

// Kernels work on copies of whatever is in shared memory: it is slow to reach, and its client can
// change it at any moment.
void PlanOp(Draft& draft, Op op, bool any_shared) {
  std::vector<std::pair<View, View>> copies_back;
  if (any_shared) {
    MapViews(op, [&](const View& view, Access access) {
      const Slot& slot = draft.slot(view);
      if (!slot.memory || !slot.memory->on_host()) return view;
      const View copy = draft.Temporary(view);
      if (access != Access::kWrite && !view.empty()) CopySpan(draft, view, copy);
      if (ops::Writes(access) && !view.empty()) copies_back.emplace_back(copy, view);
      return copy;
    });
  }
  if (const auto* gemm = std::get_if<Gemm>(&op)) {
    PlanGemm(draft, *gemm);
  } else if (const auto* search = std::get_if<ops::TopK<View>>(&op)) {
    PlanTopK(draft, *search);
  } else {
    draft.Emit(std::move(op));
  }
  for (const auto& [copy, view] : copies_back) {
    IsDense(view) ? CopySpan(draft, copy, view) : draft.Emit(ops::Convert<View>{{copy}, view});
  }
}

}  // namespace

std::vector<Launch> Plan(Program& program, const GpuTraits& gpu, LtOracle& oracle) {
  TileSearches(program);
  const bool any_shared = std::ranges::any_of(
      program.slots, [](const Slot& slot) { return slot.memory && slot.memory->on_host(); });
  Draft draft(program, gpu, oracle);
  for (Step& step : std::exchange(program.steps, {})) {
    draft.set_origin(step.origin);
    PlanOp(draft, std::move(step.op), any_shared);
  }
  return draft.TakeLaunches();
}

}  // namespace gemmd::server
