#include "server/program/view.h"

#include <algorithm>
#include <array>
#include <utility>

namespace gemmd::server {
namespace {

View WithoutIdleStrides(View view) {
  if (view.batch == 1) view.batch_stride = 0;
  if (view.rows == 1) view.row_stride = 0;
  if (view.cols == 1) view.col_stride = 0;
  return view;
}

}  // namespace

bool SameElements(const View& a, const View& b) {
  return WithoutIdleStrides(a) == WithoutIdleStrides(b);
}

bool IsDense(const Layout& layout) {
  if (layout.empty()) return true;
  std::array<std::pair<int64_t, int64_t>, 3> axes = {{{layout.batch_stride, layout.batch},
                                                      {layout.row_stride, layout.rows},
                                                      {layout.col_stride, layout.cols}}};
  std::ranges::sort(axes);
  int64_t filled = 1;
  for (const auto [stride, length] : axes) {
    if (length > 1 && stride != filled) return false;
    filled *= length;
  }
  return true;
}

bool IsPackedRowMajor(const Layout& layout) {
  return layout.empty() ||
         SameElements({layout},
                      {Layout::RowMajor(layout.type, layout.rows, layout.cols, layout.batch)});
}

View Slice(const View& view, Range rows, Range cols) {
  View slice = view;
  slice.rows = rows.count;
  slice.cols = cols.count;
  if (!slice.empty()) slice.offset += BytesOf(view.type, view.Index(0, rows.first, cols.first));
  return slice;
}

Operand Slice(const Operand& operand, Range rows, Range cols) {
  Operand slice = operand;
  slice.elements = Slice(operand.elements, rows, cols);
  if (!operand.quantized()) return slice;
  const Recipe recipe = operand.recipe;
  const auto [lines, depth] = operand.columnwise ? std::pair(cols, rows) : std::pair(rows, cols);
  ScaleShape shape = ScaleShapeOf(recipe, lines.count, depth.count);
  if (operand.swizzled) shape = Padded(recipe, shape);
  slice.scales = Slice(operand.scales, {lines.first >> LineShift(recipe), shape.lines},
                       {depth.first >> DepthShift(recipe), shape.blocks});
  return slice;
}

View Member(const View& view, int64_t index) { return Members(view, {index, 1}); }

View Members(const View& view, Range members) {
  View part = view;
  part.batch = members.count;
  part.offset += BytesOf(view.type, members.first * view.batch_stride);
  return part;
}

View Broadcast(const View& view, int64_t batch, int64_t rows, int64_t cols) {
  View result = view;
  if (std::exchange(result.batch, batch) != batch) result.batch_stride = 0;
  if (std::exchange(result.rows, rows) != rows) result.row_stride = 0;
  if (std::exchange(result.cols, cols) != cols) result.col_stride = 0;
  return result;
}

Operand BroadcastBatch(const Operand& operand, int64_t batch) {
  Operand result = operand;
  for (View* view : {&result.elements, &result.scales, &result.multiplier}) {
    *view = Broadcast(*view, batch, view->rows, view->cols);
  }
  return result;
}

}  // namespace gemmd::server
