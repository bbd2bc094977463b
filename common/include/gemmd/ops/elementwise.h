// A function of each element.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

template <typename M>
struct Elementwise {
  Function function = Function::kAdd;
  DataType accumulator = DataType::kF32;
  M x;
  M y;  // Only for binary functions, where an absent one is 0.
  M output;
  M condition;  // U8, only for kWhere.

  constexpr std::string_view name() const { return "elementwise"; }
  constexpr Stacking stacking() const { return Stacking::kRows; }
  constexpr auto settings() const { return std::tuple(function, accumulator); }

  template <typename F>
  constexpr Elementwise<Mapped<M, F>> Map(F&& f) const {
    return {function,
            accumulator,
            f(x, Access::kReadInPlace),
            f(y, Access::kReadInPlace),
            f(output, Access::kWrite),
            f(condition, Access::kReadInPlace)};
  }
};

}  // namespace gemmd::ops
