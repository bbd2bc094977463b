// A product and the selection from it, as one step.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// The TopK of the F32 matrix alpha * queries * table + bias, which need never exist. There is no
// batch. The results overlap nothing that it reads.
template <typename M>
struct Search {
  double alpha = 1;
  M queries;  // m x depth.
  M table;    // depth x n.
  M bias;     // Optional, m x n. So are the next three, which are as in TopK.
  M scale;
  M mask;
  M hidden;
  M scores;
  M indices;

  constexpr int64_t k() const { return scores.cols; }

  constexpr std::string_view name() const { return "search"; }

  template <typename F>
  constexpr Search<Mapped<M, F>> Map(F&& f) const {
    constexpr Access kRead = Access::kRead;
    return {alpha,
            f(queries, kRead),
            f(table, Access::kReadWhole),
            f(bias, kRead),
            f(scale, kRead),
            f(mask, kRead),
            f(hidden, kRead),
            f(scores, Access::kWrite),
            f(indices, Access::kWrite)};
  }
};

}  // namespace gemmd::ops
