// Selection of the largest elements.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

inline constexpr int kMaxTopK = 2048;

// The k largest elements of each row: largest first, the leftmost on ties, NaN last.
//
// A row is cut into `segments` equal parts of at least k elements, the last taking the remainder,
// and each part has k columns of the results to itself.
template <typename M>
struct TopK {
  M input;
  M labels;  // Optional I64, shaped like `input`: what to report instead of an element's column.
  M scores;  // Of the input's type.
  M indices;
  int64_t first_index = 0;  // Added to every reported index.
  int64_t segments = 1;
  // Optional, shaped like `input`, and only beside F32 or F64. An element is multiplied by `scale`,
  // and then replaced by `hidden`, which is the same all along a row, where the U8 `mask` is 0.
  M scale;
  M mask;
  M hidden;

  constexpr int64_t k() const { return scores.cols / segments; }

  constexpr std::string_view name() const { return "top_k"; }
  constexpr Stacking stacking() const { return Stacking::kRows; }
  constexpr auto settings() const { return std::tuple(first_index, segments); }

  template <typename F>
  constexpr TopK<Mapped<M, F>> Map(F&& f) const {
    return {f(input, Access::kRead),
            f(labels, Access::kRead),
            f(scores, Access::kWrite),
            f(indices, Access::kWrite),
            first_index,
            segments,
            f(scale, Access::kRead),
            f(mask, Access::kRead),
            f(hidden, Access::kRead)};
  }
};

}  // namespace gemmd::ops
