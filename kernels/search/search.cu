// What the search kernels take, and how a table is divided into stages.
#include <algorithm>
#include <numbers>
#include <numeric>

#include "gemmd/kernels/search.h"
#include "kernels/gemm/forms.h"
#include "kernels/search/candidates.cuh"
#include "kernels/search/stage.cuh"

namespace gemmd::kernels {
namespace {

using namespace search;

// Queries go through the table in turns of this many, and the lists of a turn share kMostEntries.
constexpr int64_t kMostQueries = 1024;
constexpr int64_t kMostEntries = 1 << 26;

constexpr int64_t kFirstStage = 2 * ops::kMaxTopK;
// A stage that is g times as long as all before it finds about g * k scores for each query. So a
// small k can afford fewer and longer stages.
int64_t GrowthFor(int64_t k) { return std::clamp<int64_t>(512 / k, 8, 64); }

// Its multiples reach each of `count` places once, and the golden ratio spaces the first few
// evenly.
uint32_t StrideFor(uint32_t count) {
  auto stride = static_cast<uint32_t>(count / std::numbers::phi);
  while (std::gcd(stride, count) != 1) ++stride;
  return stride;
}

int64_t ListsOf(const ops::Search<Tensor>& op) { return std::min(op.queries.rows, kMostQueries); }

int64_t LongestStageOf(const ops::Search<Tensor>& op) {
  return RoundUp(std::min(op.table.cols, kMostEntries / ListsOf(op)), kTileCols);
}

int64_t RoomOf(const ops::Search<Tensor>& op) {
  return LongestStageOf(op) + selection::CrowdOf(op.k());
}

bool IsOneRow(const Tensor& terms, DataType type) {
  return !terms || (terms.type == type && (terms.rows == 1 || terms.row_stride == 0));
}

}  // namespace

bool SearchTakes(const ops::Search<Tensor>& op) {
  using enum DataType;
  return IsHalf(op.table.type) && op.queries.type == op.table.type && IsMappable(op.queries) &&
         IsMappable(Transposed(op.table)) && static_cast<float>(op.alpha) != 0 &&
         IsOneRow(op.bias, kF32) && IsOneRow(op.scale, kF32) && IsOneRow(op.mask, kU8);
}

int64_t SearchWorkspaceBytes(const ops::Search<Tensor>& op) {
  return ListsOf(op) * (sizeof(List) + RoomOf(op) * sizeof(Entry));
}

cudaError_t Search(const ops::Search<Tensor>& op, void* workspace, cudaStream_t stream) {
  Stage stage = {.op = op, .lists = static_cast<List*>(workspace), .room = RoomOf(op)};
  stage.entries = reinterpret_cast<Entry*>(stage.lists + ListsOf(op));
  stage.spread = std::max<int64_t>(op.table.cols / kTileCols - kLeadingTiles, 1);
  stage.stride = StrideFor(stage.spread);
  if (const cudaError_t error = MapRows(Transposed(op.table), kTileCols, stage.table_map))
    return error;
  const int64_t growth = GrowthFor(op.k());
  for (int64_t first = 0; first < op.queries.rows; first += kMostQueries) {
    stage.first_query = first;
    stage.queries = std::min(kMostQueries, op.queries.rows - first);
    stage.band = RoundUp(CeilDiv(stage.queries, CeilDiv(stage.queries, kMostBand)), 8);
    if (const cudaError_t error = MapRows(op.queries, stage.band, stage.queries_map)) return error;
    for (stage.end = 0; !stage.last();) {
      stage.begin = stage.end;
      const int64_t length =
          stage.first() ? kFirstStage : std::min(growth * stage.begin, LongestStageOf(op));
      stage.end = std::min(stage.begin + length, op.table.cols);
      if (const cudaError_t error = Screen(stage, stream)) return error;
      if (const cudaError_t error = Cut(stage, stream)) return error;
    }
  }
  return cudaSuccess;
}

}  // namespace gemmd::kernels
