// Softmax and layer norm.
#pragma once

#include <algorithm>

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// Which of its scores the softmax of attention sees. The others count as -inf.
template <typename M>
struct Visibility {
  bool attends = false;  // A row with nothing but -inf becomes zeros, rather than NaN.
  bool causal = false;   // Row i sees no column after i + causal_offset.
  int64_t causal_offset = 0;
  // Optional, with the scores' rows and columns but a batch of its own. U8 hides a score where it
  // is 0, and a float is added to it.
  M mask;
  int64_t first_head = 0;  // The number of the scores' first member among all heads.
  int64_t heads_per_mask = 1;

  constexpr int64_t MaskMember(int64_t b) const { return (first_head + b) / heads_per_mask; }
  // How many of the first `cols` columns row i can see at most.
  constexpr int64_t Reach(int64_t i, int64_t cols) const {
    return causal ? std::clamp<int64_t>(i + causal_offset + 1, 0, cols) : cols;
  }
};

// Normalizes each row. All matrices but a mask are F64, F32, F16 or BF16.
template <typename M>
struct Normalize {
  Normalization normalization = Normalization::kSoftmax;
  DataType accumulator = DataType::kF32;  // F32 or F64.
  double epsilon = 0;                     // For kLayer, as the optional `weight` and `bias` are.
  M input;
  M weight;
  M bias;
  M output;
  Visibility<M> visibility;  // For kSoftmax.

  constexpr std::string_view name() const { return "normalize"; }
  constexpr Stacking stacking() const {
    return visibility.attends ? Stacking::kNone : Stacking::kRows;
  }
  constexpr auto settings() const { return std::tuple(normalization, accumulator, epsilon); }

  template <typename F>
  constexpr Normalize<Mapped<M, F>> Map(F&& f) const {
    const Visibility<M>& v = visibility;
    return {normalization,
            accumulator,
            epsilon,
            f(input, Access::kReadInPlace),
            f(weight, Access::kRead),
            f(bias, Access::kRead),
            f(output, Access::kWrite),
            {v.attends, v.causal, v.causal_offset, f(v.mask, Access::kReadWhole), v.first_head,
             v.heads_per_mask}};
  }
};

}  // namespace gemmd::ops
