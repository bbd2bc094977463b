// Selection of the largest elements.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

inline constexpr int kMaxTopK = 1024;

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
            segments};
  }
};

}  // namespace gemmd::ops
