// Kernels work on copies of whatever is in shared memory: it is slow to reach, and its client can
// change it at any moment.
#include <algorithm>

#include "server/backend/cuda/plan/plan_builder.h"

namespace gemmd::server {
namespace {

// Each panel costs a few launches, and the last one's way back is not hidden.
constexpr int64_t kLeastPanelBytes = 4 << 20;
constexpr int64_t kMostPanels = 8;
constexpr int64_t kPanelRows = 256;

bool OnHost(const PlanBuilder& plan, const View& view) { return view && plan.slot(view).on_host; }

void CopySpan(PlanBuilder& plan, const View& from, const View& to,
              Launch::Order order = Launch::Order::kInTurn) {
  const Layout bytes = Layout::RowMajor(DataType::kU8, 1, from.SpanBytes());
  plan.Emit(ops::Convert<View>{{{bytes, from.slot, from.offset}}, {bytes, to.slot, to.offset}},
            {.kernel = Launch::Kernel::kCopy, .order = order});
}

View OnDevice(PlanBuilder& plan, const View& view, Access access) {
  if (!OnHost(plan, view)) return view;
  const View copy = plan.Temporary(view);
  if (access != Access::kWrite && !view.empty()) CopySpan(plan, view, copy);
  return copy;
}

// A product with a large D in shared memory runs in panels of rows. While one is multiplied, the
// link carries the next of A in and the last of D back.
bool PlanInPanels(PlanBuilder& plan, const Gemm& gemm) {
  Product product = gemm.products[0];
  if (!product.results.d.RunsAlongRows()) product = product.Transposed();
  const View a = product.a.elements;
  const View d = product.results.d;
  const int64_t panels = std::min(kMostPanels, d.SpanBytes() / kLeastPanelBytes);
  if (gemm.products.size() > 1 || !OnHost(plan, d) || panels < 2 || d.batch > 1 ||
      d.rows <= kPanelRows || d.col_stride != 1 || !IsDense(d) || !a || product.a.quantized() ||
      product.results.pre_activation)
    return false;

  const bool a_in_panels =
      OnHost(plan, a) && a.col_stride == 1 && IsDense(a) && BitsOf(a.type) >= 8;
  auto on_device = [&](const View& view, Access access) { return OnDevice(plan, view, access); };
  if (a_in_panels) product.a.elements = plan.Temporary(a);
  product = product.Map(on_device);
  const ops::Arithmetic<View> arithmetic = gemm.arithmetic.Map(on_device);
  const int64_t height = RoundUp(CeilDiv(d.rows, panels), kPanelRows);
  for (int64_t top = 0; top < d.rows; top += height) {
    const Range rows = {top, std::min(height, d.rows - top)};
    const Product panel = RowsOf(product, rows);
    if (a_in_panels)
      CopySpan(plan, Slice(a, rows, {0, a.cols}), panel.a.elements, Launch::Order::kAhead);
    PlanGemm(plan, {arithmetic, {panel}});
    CopySpan(plan, panel.results.d, Slice(d, rows, {0, d.cols}),
             top + height < d.rows ? Launch::Order::kAside : Launch::Order::kAfterAll);
  }
  return true;
}

}  // namespace

void PlanOnCopies(PlanBuilder& plan, Op op) {
  if (const auto* gemm = std::get_if<Gemm>(&op); gemm != nullptr && PlanInPanels(plan, *gemm))
    return;
  std::vector<std::pair<View, View>> copies_back;
  MapViews(op, [&](const View& view, Access access) {
    const View copy = OnDevice(plan, view, access);
    if (copy != view && ops::Writes(access) && !view.empty()) copies_back.emplace_back(copy, view);
    return copy;
  });
  PlanOp(plan, std::move(op));
  for (const auto& [copy, view] : copies_back) {
    IsDense(view) ? CopySpan(plan, copy, view) : plan.Emit(ops::Convert<View>{{copy}, view});
  }
}

}  // namespace gemmd::server
