#include "server/program/tiled_search.h"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

namespace gemmd::server {
namespace {

using TopK = ops::TopK<View>;

constexpr int64_t kTileScores = int64_t{1} << 24;
// A backend may have to decode or repack a tile's part of the table.
constexpr int64_t kTileTableElements = int64_t{1} << 27;

// Each tile takes three steps. Past this many in a program, tiles get wider instead.
constexpr int64_t kMostTiles = 1 << 14;

// At least kMaxTopK, and a whole number of every recipe's blocks.
int64_t TileWidth(const Product& product, int64_t most_tiles) {
  const int64_t width =
      std::min(kTileScores / product.m(), kTileTableElements / std::max<int64_t>(product.k(), 1)) /
      product.batch();
  return std::max(width / ops::kMaxTopK, CeilDiv(product.n(), most_tiles * ops::kMaxTopK)) *
         ops::kMaxTopK;
}

// The product of `gemm`, turned to match the input of `search`, if it is worth tiling.
std::optional<Product> SearchedProduct(const Gemm& gemm, const TopK& search, int64_t most_tiles) {
  Product product = gemm.products.front();
  if (!SameElements(product.results.d, search.input)) product = product.Transposed();
  const bool sliceable = !product.b.swizzled || product.b.columnwise;
  if (gemm.products.size() != 1 || !SameElements(product.results.d, search.input) || !sliceable ||
      product.results.pre_activation || product.n() < 2 * TileWidth(product, most_tiles)) {
    return std::nullopt;
  }
  return product;
}

// Appends the tiles to `steps`, and points `search` at the candidates that they leave.
void AppendTiles(const ops::Arithmetic<View>& arithmetic, const Product& whole, int64_t most_tiles,
                 int origin, TopK& search, Dataflow& flow, std::vector<Step>& steps) {
  const int64_t width = TileWidth(whole, most_tiles);
  const int64_t tiles = whole.n() / width;
  const int64_t k = search.k();
  const Range rows = {0, whole.m()};
  auto temporary = [&](DataType type, int64_t cols) {
    return flow.AddTemporary(Layout::RowMajor(type, whole.m(), cols, whole.batch()));
  };

  // A list of candidates is the best k so far, then the best k of one tile. Each half is sorted and
  // the left one is from earlier columns, so among equal scores position agrees with index.
  struct Candidates {
    View scores;
    View indices;
  };
  std::array<Candidates, 2> lists;
  for (Candidates& list : lists) {
    list = {temporary(search.input.type, 2 * k), temporary(DataType::kI64, 2 * k)};
  }
  auto select = [&](TopK op, const Candidates& into, int half) {
    op.scores = Slice(into.scores, rows, {half * k, k});
    op.indices = Slice(into.indices, rows, {half * k, k});
    steps.push_back({op, origin});
  };

  for (int64_t tile = 0; tile < tiles; ++tile) {
    if (tile >= 2) {
      select({.input = lists[0].scores, .labels = lists[0].indices}, lists[1], 0);
      std::swap(lists[0], lists[1]);
    }
    const Range cols = {tile * width, tile == tiles - 1 ? whole.n() - tile * width : width};
    Product part = whole;
    part.b = Slice(whole.b, {0, whole.k()}, cols);
    part.results =
        whole.results.Map([&](const View& view, Access) { return Slice(view, rows, cols); });
    part.results.d = temporary(search.input.type, cols.count);
    steps.push_back({Gemm{arithmetic, {part}}, origin});
    select({.input = part.results.d, .first_index = cols.first}, lists[0], tile == 0 ? 0 : 1);
  }
  search.input = lists[0].scores;
  search.labels = lists[0].indices;
}

}  // namespace

void TileSearches(Dataflow& flow) {
  auto is_search = [](const Step& step) { return std::holds_alternative<TopK>(step.op); };
  const int64_t searches = std::ranges::count_if(flow.steps, is_search);
  if (searches == 0) return;
  const int64_t most_tiles = CeilDiv(kMostTiles, searches);

  std::vector<int> uses(flow.slots.size());
  std::vector<TopK*> search_of(flow.slots.size());
  for (Step& step : flow.steps) {
    ForEachView(step.op, [&](const View& view, Access) { ++uses[view.slot]; });
    if (auto* search = std::get_if<TopK>(&step.op)) search_of[search->input.slot] = search;
  }

  std::vector<Step> steps;
  for (Step& step : flow.steps) {
    if (const auto* gemm = std::get_if<Gemm>(&step.op)) {
      const int slot = gemm->products.front().results.d.slot;
      if (flow.slots[slot].temporary() && uses[slot] == 2 && search_of[slot] != nullptr) {
        if (const auto product = SearchedProduct(*gemm, *search_of[slot], most_tiles)) {
          AppendTiles(gemm->arithmetic, *product, most_tiles, step.origin, *search_of[slot], flow,
                      steps);
          continue;
        }
      }
    }
    steps.push_back(std::move(step));
  }
  flow.steps = std::move(steps);
}

}  // namespace gemmd::server
