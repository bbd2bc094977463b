// Reading and replacing elements by index.
#pragma once

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// The index that stands for no row, and the id of a pick that goes to no group.
inline constexpr int64_t kNowhere = -1;

// Turns a client's indices into ones that can be trusted, reading each once.
template <typename M>
struct CheckIndices {
  int64_t extent = 0;          // What they must be below.
  bool wrap_negative = false;  // Whether -1 is extent - 1, and so on.
  M indices;                   // Of any integer type.
  M checked;                   // I64: from 0 to extent - 1, or kNowhere for any other.
  M fault;                     // A 1 x 1 I64, without a batch, that becomes 1 for any other.

  constexpr std::string_view name() const { return "check_indices"; }

  template <typename F>
  constexpr CheckIndices<Mapped<M, F>> Map(F&& f) const {
    return {extent, wrap_negative, f(indices, Access::kRead), f(checked, Access::kWrite),
            f(fault, Access::kUpdate)};
  }
};

// output(i, j) = input(indices(i, j), j), or zero bits for kNowhere. A quantized input is decoded.
// Any other has the output's type, which is not E2M1, and is copied bit for bit.
template <typename M>
struct Gather {
  Scaled<M> input;
  M indices;  // Checked.
  M skip;     // Optional 1 x 1 I64. Unless it is 0, nothing is written.
  M output;

  constexpr std::string_view name() const { return "gather"; }
  constexpr int64_t most_visited() const { return output.elements(); }

  template <typename F>
  constexpr Gather<Mapped<M, F>> Map(F&& f) const {
    return {MapScaled(input, Access::kReadWhole, f), f(indices, Access::kRead),
            f(skip, Access::kReadWhole), f(output, skip ? Access::kUpdate : Access::kWrite)};
  }
};

// output(indices(i, j), j) = updates(i, j), bit for bit; of equal indices, the last wins. Both have
// one type, which is not E2M1.
template <typename M>
struct Scatter {
  M indices;  // Checked, and shaped like `updates`.
  M updates;
  M skip;  // A 1 x 1 I64. Unless it is 0, nothing is written. With a kNowhere it is not 0.
  // For a kernel, if there are several rows of updates: I64 whose contents mean nothing, with the
  // output's rows. Where the indices are broadcast, it has an extent of 1 and a stride of 0.
  M winners;
  M output;

  constexpr std::string_view name() const { return "scatter"; }
  constexpr int64_t most_visited() const { return updates.elements(); }

  template <typename F>
  constexpr Scatter<Mapped<M, F>> Map(F&& f) const {
    constexpr Access kWhole = Access::kReadWhole;
    return {f(indices, kWhole), f(updates, kWhole), f(skip, kWhole), f(winners, Access::kWrite),
            f(output, Access::kUpdate)};
  }
};

}  // namespace gemmd::ops
