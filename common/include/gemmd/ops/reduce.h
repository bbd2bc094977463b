// Sums, extremes and the like along rows.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// A long row can be cut into segments that are worked on side by side. All but the last ones have
// this length; those have what is left, which may be nothing.
constexpr int64_t SegmentLength(int64_t cols, int64_t segments) {
  return RoundUp(CeilDiv(cols, segments), 16);
}

// Whether neighbouring threads should take neighbouring rows, rather than share one.
constexpr bool WalksAcrossRows(const Layout& layout) {
  return !layout.RunsAlongRows() && layout.rows >= 32;
}

// Combines the elements of each segment of each row. The results have a column for each segment,
// and either may be absent.
template <typename M>
struct Reduce {
  Reduction reduction = Reduction::kSum;  // For indices, kMaximum or kMinimum. Not kRunningSum.
  DataType accumulator = DataType::kF64;  // F64, I64 or C128.
  int64_t count = 0;                      // What kMean divides by.
  Scaled<M> input;
  M labels;  // Optional I64, shaped like `input`: what to report instead of an element's column.
  M output;
  M indices;  // I64: the column of the first extreme.

  constexpr int64_t segments() const { return (output ? output : indices).cols; }

  constexpr std::string_view name() const { return "reduce"; }
  constexpr Stacking stacking() const { return StackingOfInput(input); }
  constexpr auto settings() const {
    return std::tuple(reduction, accumulator, count, SettingsOf(input));
  }

  template <typename F>
  constexpr Reduce<Mapped<M, F>> Map(F&& f) const {
    return {reduction,
            accumulator,
            count,
            MapScaled(input, Access::kRead, f),
            f(labels, Access::kRead),
            f(output, Access::kWrite),
            f(indices, Access::kWrite)};
  }
};

// Each element of `output` is the sum of its row up to and including it.
template <typename M>
struct RunningSum {
  DataType accumulator = DataType::kF64;  // F64, I64 or C128.
  Scaled<M> input;
  M ends;  // Optional: for each segment, the sum of the row up to its end.
  M output;

  constexpr int64_t segments() const { return ends ? ends.cols : 1; }

  constexpr std::string_view name() const { return "running_sum"; }
  constexpr Stacking stacking() const { return StackingOfInput(input); }
  constexpr auto settings() const { return std::tuple(accumulator, SettingsOf(input)); }

  template <typename F>
  constexpr RunningSum<Mapped<M, F>> Map(F&& f) const {
    return {accumulator, MapScaled(input, Access::kRead, f), f(ends, Access::kRead),
            f(output, Access::kWrite)};
  }
};

}  // namespace gemmd::ops
