// The arguments of the operations around a grouped product, in the manner of ops.h: those that sort
// rows into groups, and those that put the results back. None takes a batch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemmd/ops.h"

namespace gemmd::ops {

// Turns the sizes of groups into the offsets that GroupedRows takes, reading each size once.
template <typename M>
struct GroupOffsets {
  int64_t rows = 0;  // What the sizes may add up to.
  M sizes;           // 1 x groups, of any integer type.
  M offsets;         // 1 x (groups + 1) adjacent I64. All 0 if the sizes are wrong.
  M fault;           // An I64 that becomes 1 if a size is negative or their sum too large.

  constexpr std::string_view name() const { return "route"; }

  template <typename F>
  constexpr GroupOffsets<Mapped<M, F>> Map(F&& f) const {
    return {rows, f(sizes, Access::kReadWhole), f(offsets, Access::kWrite),
            f(fault, Access::kUpdate)};
  }
};

// Sorts picks by group, keeping their order within each, and reading each id once. A pick is an
// element of `ids`, numbered row by row. Those without a group are sorted last.
template <typename M>
struct Route {
  int64_t picks_per_row = 1;  // Pick p takes row p / picks_per_row of the matrix to be gathered.
  M ids;                      // Of any integer type: a group, or kNowhere.
  M offsets;                  // 1 x (groups + 1) adjacent I64: where each group starts.
  M sources;                  // 1 x picks adjacent I64: the row that each sorted pick takes.
  M places;     // Packed row-major I64, shaped like `ids`: where each pick is sorted, or kNowhere.
  M workspace;  // 1 x RouteWorkspace(picks, groups) adjacent I64, whose contents mean nothing.
  M fault;      // Optional I64 that becomes 1 for any other id, which then counts as kNowhere.

  constexpr int64_t picks() const { return ids.rows * ids.cols; }
  constexpr int64_t groups() const { return offsets.cols - 1; }

  constexpr std::string_view name() const { return "route"; }

  template <typename F>
  constexpr Route<Mapped<M, F>> Map(F&& f) const {
    constexpr Access kWrite = Access::kWrite;
    return {
        picks_per_row,     f(ids, Access::kReadWhole), f(offsets, kWrite),       f(sources, kWrite),
        f(places, kWrite), f(workspace, kWrite),       f(fault, Access::kUpdate)};
  }
};

// Into how many stretches the picks are cut, each of which counts its own for every group.
constexpr int64_t RouteStretches(int64_t picks, int64_t groups) {
  constexpr int64_t kLeastPicks = 256;
  constexpr int64_t kMostCounts = int64_t{1} << 22;
  return std::max<int64_t>(1, std::min(CeilDiv(picks, kLeastPicks), kMostCounts / (groups + 1)));
}
constexpr int64_t RouteWorkspace(int64_t picks, int64_t groups) {
  return (groups + 1) * RouteStretches(picks, groups) + picks;
}

// Row i of `output` is row indices[i] >> shift of `input` bit for bit, or zero bits for kNowhere.
// Both have one type; E2M1 must be contiguous along the rows.
template <typename M>
struct GatherRows {
  M input;
  M indices;  // An I64 for each row of `output`, all adjacent.
  M skip;     // Optional 1 x 1 I64. Unless it is 0, nothing is written.
  M output;
  int shift = 0;

  constexpr std::string_view name() const { return "gather"; }

  template <typename F>
  constexpr GatherRows<Mapped<M, F>> Map(F&& f) const {
    constexpr Access kWhole = Access::kReadWhole;
    return {f(input, kWhole), f(indices, kWhole), f(skip, kWhole),
            f(output, skip ? Access::kUpdate : Access::kWrite), shift};
  }
};

// Row i of `output` is the sum, in order of p, of weights(i, p) times row places(i, p) of `terms`,
// leaving out kNowhere. With no columns in `places` it is zero, and the inputs may be absent.
template <typename M>
struct Combine {
  DataType accumulator = DataType::kF32;
  M terms;   // Of the accumulator's type.
  M places;  // I64.
  M weights;
  M skip;  // As in GatherRows.
  M output;

  constexpr std::string_view name() const { return "combine"; }

  template <typename F>
  constexpr Combine<Mapped<M, F>> Map(F&& f) const {
    constexpr Access kWhole = Access::kReadWhole;
    return {accumulator,
            f(terms, kWhole),
            f(places, Access::kRead),
            f(weights, Access::kRead),
            f(skip, kWhole),
            f(output, skip ? Access::kUpdate : Access::kWrite)};
  }
};

}  // namespace gemmd::ops
