#include "server/program/nested_storage.h"

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

namespace gemmd::server {
namespace {

using Mode = NestedAxis::Mode;

// The distance between the first two elements along an axis, if they have places of their own.
int64_t FirstStep(const NestedAxis& axis) {
  const auto modes = std::span(axis.modes).first(axis.count);
  const auto first = std::ranges::find_if(modes, [](const Mode& m) { return m.extent > 1; });
  return first == modes.end() || first->stride == 0 ? std::numeric_limits<int64_t>::max()
                                                    : first->stride;
}

bool RunsAlongRows(const NestedLayout& layout) {
  return FirstStep(layout.cols) <= FirstStep(layout.rows);
}

// The layout of pairs of neighbours along the contiguous axis, if they stay together.
std::optional<NestedLayout> InPairs(NestedLayout layout) {
  const bool along_rows = RunsAlongRows(layout);
  NestedAxis& inner = along_rows ? layout.cols : layout.rows;
  NestedAxis& outer = along_rows ? layout.rows : layout.cols;
  if (FirstStep(inner) != 1) return std::nullopt;
  bool first = true;
  for (NestedAxis* axis : {&inner, &outer}) {
    for (Mode& mode : std::span(axis->modes).first(axis->count)) {
      if (mode.extent == 1) continue;
      int64_t& halved = first ? mode.extent : mode.stride;
      if (halved % 2 != 0) return std::nullopt;
      halved /= 2;
      first = false;
    }
  }
  if (layout.swizzle.bits > 0 && --layout.swizzle.base < 0) return std::nullopt;
  return layout;
}

}  // namespace

Layout StridedLayout(const NestedStorage& packing, const Layout& array) {
  const auto make = RunsAlongRows(packing.layout) ? Layout::RowMajor : Layout::ColumnMajor;
  Layout copy = make(array.type, packing.rows, packing.cols, array.batch);
  if (array.batch_stride == 0) copy.batch_stride = 0;
  return copy;
}

bool KeepsPairs(const NestedStorage& packing) {
  return InPairs(packing.layout) &&
         (RunsAlongRows(packing.layout) ? packing.cols : packing.rows) % 2 == 0;
}

ops::Rearrange<View> Rearrangement(const NestedStorage& packing, View copy, View array,
                                   bool packs) {
  if (array.batch_stride == 0) copy.batch = array.batch = 1;
  if (array.type != DataType::kF4E2M1) return {packing.layout, packs, copy, array};
  copy = RunsAlongRows(packing.layout) ? AsBytes(copy) : Transposed(AsBytes(Transposed(copy)));
  return {*InPairs(packing.layout), packs, copy, AsBytes(array)};
}

// A swizzle permutes offsets, so it has no say.
std::optional<bool> IsInjective(const NestedLayout& layout, int64_t& steps_left) {
  std::vector<Mode> modes;
  int64_t reach = 0;  // The largest offset that `modes` make.
  for (const NestedAxis* axis : {&layout.rows, &layout.cols}) {
    for (const Mode& mode : std::span(axis->modes).first(axis->count)) {
      if (mode.extent <= 1) continue;
      modes.push_back(mode);
      reach += (mode.extent - 1) * mode.stride;
    }
  }
  // A mode that steps over all the others together cannot cause a collision.
  std::ranges::sort(modes, {}, &Mode::stride);
  for (; !modes.empty(); modes.pop_back()) {
    const int64_t below = reach - (modes.back().extent - 1) * modes.back().stride;
    if (modes.back().stride <= below) break;
    reach = below;
  }
  if (modes.empty()) return true;

  int64_t count = 1;
  for (const Mode& mode : modes) count *= mode.extent;
  if (count > reach + 1) return false;
  if (count > steps_left) return std::nullopt;
  steps_left -= count;
  std::vector<int64_t> offsets = {0};
  for (const Mode& mode : modes) {
    const int64_t known = std::ssize(offsets);
    for (int64_t i = 0; i < known * (mode.extent - 1); ++i)
      offsets.push_back(offsets[i] + mode.stride);
  }
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets) == offsets.end();
}

}  // namespace gemmd::server
