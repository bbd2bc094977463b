// Residual add and RMS norm.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// sum = x + residual, rounded to x's type; output = sum / sqrt(mean(sum^2) + epsilon) * weight,
// row by row. `residual`, `weight` and `sum` are optional.
template <typename M>
struct AddRmsNorm {
  float epsilon = 0;
  M x;
  M residual;
  M weight;
  M output;
  M sum;

  constexpr std::string_view name() const { return "add_rms_norm"; }
  constexpr Stacking stacking() const { return Stacking::kRows; }
  constexpr auto settings() const { return std::tuple(epsilon); }

  template <typename F>
  constexpr AddRmsNorm<Mapped<M, F>> Map(F&& f) const {
    return {epsilon,
            f(x, Access::kReadInPlace),
            f(residual, Access::kReadInPlace),
            f(weight, Access::kRead),
            f(output, Access::kWrite),
            f(sum, Access::kWrite)};
  }
};

}  // namespace gemmd::ops
