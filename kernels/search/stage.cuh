// A search goes through its table in stages, each of which is two kernels.
//
//   screen.cu  multiplies, and appends to each query's list the scores that reach its bar.
//   cut.cu     cuts a crowded list back to about k, and raises the bar.
//
// A list has room for every score of a stage, so no order of the table can overflow it.
#pragma once

#include <cstdint>

#include "gemmd/ops.h"
#include "kernels/gemm/tensor_maps.h"

namespace gemmd::kernels::search {

inline constexpr int kMostBand = 128;
inline constexpr int kTileCols = 256;

struct alignas(8) Entry {
  float score;
  uint32_t column;
};

// Each has a cache line, so that the counts of different queries do not wait for each other.
struct alignas(128) List {
  // What a later column's score must reach to matter. NaN does not, as it loses every tie.
  float bar;
  uint32_t hidden_matters;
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
  int begin;  // Columns.
  int end;

  constexpr int bands() const { return CeilDiv(queries, band); }
  // It finds the lists unset, and keeps every score at the place of its column.
  constexpr bool first() const { return begin == 0; }
  constexpr bool last() const { return end == op.table.cols; }
};

cudaError_t Screen(const Stage& stage, cudaStream_t stream);
// After the last stage it writes the results.
cudaError_t Cut(const Stage& stage, cudaStream_t stream);

}  // namespace gemmd::kernels::search
