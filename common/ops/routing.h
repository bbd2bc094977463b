// What the operations of routing_ops.h do for one size, pick or element. Host and device.
#pragma once

#include <cstdint>

#include "common/tensor/elements.h"
#include "gemmd/routing_ops.h"

namespace gemmd {

GEMMD_INLINE int64_t* Int64s(const Tensor& tensor) { return static_cast<int64_t*>(tensor.data); }

// Whether an optional I64 is there and is not 0.
GEMMD_INLINE bool IsSet(const Tensor& flag) { return flag && *Int64s(flag) != 0; }

// The size of a group, or `op.rows` + 1 for one that cannot be right.
GEMMD_INLINE int64_t CappedSize(const ops::GroupOffsets<Tensor>& op, int64_t group) {
  const auto size = static_cast<int64_t>(Load<uint64_t>(op.sizes, 0, 0, group));
  return size < 0 || size > op.rows ? op.rows + 1 : size;
}

// The group of a pick, or the number of groups if it has none. Reports an id that is wrong.
GEMMD_INLINE int64_t SortingGroup(const ops::Route<Tensor>& op, int64_t pick) {
  const auto id =
      static_cast<int64_t>(Load<uint64_t>(op.ids, 0, pick / op.ids.cols, pick % op.ids.cols));
  if (id >= 0 && id < op.groups()) return id;
  if (id != ops::kNowhere && op.fault) *Int64s(op.fault) = 1;
  return op.groups();
}

GEMMD_INLINE void PlacePick(const ops::Route<Tensor>& op, int64_t pick, int64_t sorting_group,
                            int64_t place) {
  Int64s(op.sources)[place] = pick / op.picks_per_row;
  Int64s(op.places)[pick] = sorting_group < op.groups() ? place : ops::kNowhere;
}

// `Word` is as large as an element.
template <typename Word>
GEMMD_INLINE void GatherElement(const ops::GatherRows<Tensor>& op, int64_t i, int64_t j) {
  const int64_t row = Int64s(op.indices)[i];
  Word word = {};
  if (row != ops::kNowhere)
    word = static_cast<const Word*>(op.input.data)[op.input.Index(0, row >> op.shift, j)];
  static_cast<Word*>(op.output.data)[op.output.Index(0, i, j)] = word;
}

// Calls `f(row of terms, weight)` for each term of row `i` of the output, in order.
template <typename Acc, typename F>
GEMMD_INLINE void ForEachTerm(const ops::Combine<Tensor>& op, int64_t i, F&& f) {
  for (int64_t pick = 0; pick < op.places.cols; ++pick) {
    const int64_t row = Int64s(op.places)[op.places.Index(0, i, pick)];
    if (row != ops::kNowhere) f(row, Load<Acc>(op.weights, 0, i, pick));
  }
}

}  // namespace gemmd
