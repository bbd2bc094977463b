// A change of type, strides or place.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// Copies the values of `input`, decoded if it is quantized, to the type and strides of `output`.
// The output may have more rows and columns, which become zero.
template <typename M>
struct Convert {
  Scaled<M> input;
  M output;
  bool conjugate = false;

  constexpr std::string_view name() const { return input.quantized() ? "dequantize" : "convert"; }
  constexpr Stacking stacking() const { return StackingOfInput(input); }
  constexpr auto settings() const { return std::tuple(SettingsOf(input), conjugate); }

  template <typename F>
  constexpr Convert<Mapped<M, F>> Map(F&& f) const {
    return {MapScaled(input, Access::kRead, f), f(output, Access::kWrite), conjugate};
  }
};

}  // namespace gemmd::ops
