// Choosing scales, and encoding values under them.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// The largest magnitude, NaN skipped, under each scale of a per-tensor, per-line or 128 x 128
// recipe. The input is lines x depth. The output is F32, with no gaps that anything else uses.
template <typename M>
struct Amax {
  Recipe recipe = Recipe::kPerTensor;
  M input;
  M output;

  constexpr std::string_view name() const { return "amax"; }
  constexpr Stacking stacking() const {
    return recipe == Recipe::kPerLine ? Stacking::kRows : Stacking::kBatch;
  }
  constexpr auto settings() const { return std::tuple(recipe); }

  template <typename F>
  constexpr Amax<Mapped<M, F>> Map(F&& f) const {
    return {recipe, f(input, Access::kRead), f(output, Access::kWrite)};
  }
};

// Encodes `input` in the recipe of `output`. Padding in the scale array becomes zero. E2M1 elements
// must be contiguous along their lines.
//
// Per-tensor, per-line and 128 x 128 scales, and NVFP4's multiplier, come from `amax` (the result
// of Amax; per tensor for NVFP4) or are the `given` ones. With neither, the op itself finds the
// amax of each line or 128 x 128 block.
template <typename M>
struct Quantize {
  M input;
  M amax;
  M given;
  Scaled<M> output;
  bool power_of_two = false;
  float amax_floor = 0;

  constexpr std::string_view name() const { return "quantize"; }
  constexpr Stacking stacking() const {
    return ScalesStayInRows(output) && !output.multiplier ? Stacking::kRows : Stacking::kBatch;
  }
  constexpr auto settings() const {
    return std::tuple(SettingsOf(output), power_of_two, amax_floor);
  }

  template <typename F>
  constexpr Quantize<Mapped<M, F>> Map(F&& f) const {
    const Access access = output.recipe == Recipe::kPerLine ? Access::kRead : Access::kReadWhole;
    return {f(input, Access::kRead),
            f(amax, access),
            f(given, access),
            MapScaled(output, Access::kWrite, f),
            power_of_two,
            amax_floor};
  }
};

}  // namespace gemmd::ops
