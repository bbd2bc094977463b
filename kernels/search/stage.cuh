// A search goes through its table in stages, each of which is two kernels.
//
//   screen.cu  multiplies, and appends to each query's list the scores that reach its bar.
//   cut.cu     cuts a crowded list back to about k, and raises the bar.
//
// A list has room for every score of a stage, so no order of the table can overflow it.
//
// Stages do not go from left to right, or every score of a table in rising order would be listed.
// Their tiles are spread over the table, so that each stage is a fair sample of it.
#pragma once

#include <cstdint>

#include "gemmd/ops.h"
#include "kernels/gemm/tensor_maps.h"

namespace gemmd::kernels::search {

inline constexpr int kMostBand = 128;
inline constexpr int kTileCols = 256;
// These come first, in order, and are listed whole. So no later NaN can be among the best k.
inline constexpr int kLeadingTiles = ops::kMaxTopK / kTileCols;
static_assert(kLeadingTiles * kTileCols == ops::kMaxTopK);

struct alignas(8) Entry {
  float score;
  uint32_t column;
};

// At least k of a query's candidates are no worse than this.
struct Bar {
  uint32_t key;         // The SortKey of a score.
  uint32_t column;      // Only earlier columns can win a tie with it.
  uint32_t hidden_key;  // That of the query's hidden score, for comparison.
};

// Each has a cache line, so that the counts of different queries do not wait for each other.
struct alignas(128) List {
  Bar bar;
  int count;
};

struct Stage {
  CUtensorMap queries_map;
  CUtensorMap table_map;
  ops::Search<Tensor> op;
  List* lists;
  Entry* entries;
  int64_t room;  // Entries in a list.
  int first_query;
  int queries;
  int band;   // The queries of one block. A multiple of 8.
  int begin;  // Positions in the order in which columns are taken.
  int end;
  // Of the whole tiles after the leading ones, that at position p is number p * stride % spread.
  uint32_t spread;
  uint32_t stride;

  constexpr int bands() const { return CeilDiv(queries, band); }
  // It finds the lists unset, and keeps every score at its position.
  constexpr bool first() const { return begin == 0; }
  constexpr bool last() const { return end == op.table.cols; }
};

cudaError_t Screen(const Stage& stage, cudaStream_t stream);
// After the last stage it writes the results.
cudaError_t Cut(const Stage& stage, cudaStream_t stream);

}  // namespace gemmd::kernels::search
