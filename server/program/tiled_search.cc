#include "server/program/tiled_search.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <vector>

namespace gemmd::server {
namespace {

using Elementwise = ops::Elementwise<View>;
using TopK = ops::TopK<View>;

constexpr int64_t kTileScores = int64_t{1} << 24;
// A backend may have to decode or repack a tile's part of the table.
constexpr int64_t kTileTableElements = int64_t{1} << 27;

// Each tile takes three steps, and one for each adjustment. Past this many in a program, tiles get
// wider instead.
constexpr int64_t kMostTiles = 1 << 13;
constexpr size_t kMostAdjustments = 4;

// At least kMaxTopK, and a whole number of every recipe's blocks.
int64_t TileWidth(const Product& product, int64_t most_tiles) {
  const int64_t width =
      std::min(kTileScores / product.m(), kTileTableElements / std::max<int64_t>(product.k(), 1)) /
      product.batch();
  return std::max(width / ops::kMaxTopK, CeilDiv(product.n(), most_tiles * ops::kMaxTopK)) *
         ops::kMaxTopK;
}

// A product, the elementwise steps that follow it, and the search that ends them. Nothing else uses
// what any of them passes to the next.
struct Chain {
  ops::Arithmetic<View> arithmetic;
  Product product;  // Turned to match the rest.
  std::vector<Elementwise> adjustments;
  TopK* search = nullptr;
};

// How the steps of a program use its temporaries.
struct Uses {
  const Dataflow& flow;
  std::vector<int> counts;
  std::vector<TopK*> searches;

  bool PassedOn(const View& view) const {
    return flow.slots[view.slot].temporary() && counts[view.slot] == 2;
  }
};

// The chain that starts at the first of `steps`, if there is one that is worth tiling.
std::optional<Chain> ChainAt(std::span<const Step> steps, const Uses& uses, int64_t most_tiles) {
  const auto* gemm = std::get_if<Gemm>(&steps[0].op);
  if (gemm == nullptr || gemm->products.size() != 1) return std::nullopt;
  for (const Product& product : {gemm->products[0], gemm->products[0].Transposed()}) {
    const bool sliceable = !product.b.swizzled || product.b.columnwise;
    if (!sliceable || product.results.pre_activation ||
        product.n() < 2 * TileWidth(product, most_tiles)) {
      continue;
    }
    Chain chain = {gemm->arithmetic, product};
    View last = product.results.d;
    for (size_t i = 1; uses.PassedOn(last); ++i) {
      chain.search = uses.searches[last.slot];
      if (chain.search != nullptr && SameElements(last, chain.search->input)) return chain;
      const auto* next = i < steps.size() ? std::get_if<Elementwise>(&steps[i].op) : nullptr;
      if (next == nullptr || i > kMostAdjustments ||
          !(SameElements(last, next->x) || SameElements(last, next->y) ||
            SameElements(last, next->condition))) {
        break;
      }
      last = chain.adjustments.emplace_back(*next).output;
    }
  }
  return std::nullopt;
}

// Appends the steps that make the scores of some columns, and returns those.
View AppendScores(const Chain& chain, Range cols, int origin, Dataflow& flow,
                  std::vector<Step>& steps) {
  const Product& whole = chain.product;
  View passed = whole.results.d;
  View scores;
  auto in_tile = [&](const View& view, Access access) {
    if (view && ops::Writes(access))
      return flow.AddTemporary(Layout::RowMajor(view.type, view.rows, cols.count, view.batch));
    return scores && view.slot == passed.slot ? scores : Slice(view, {0, whole.m()}, cols);
  };
  Product part = whole;
  part.b = Slice(whole.b, {0, whole.k()}, cols);
  part.results = whole.results.Map(in_tile);
  steps.push_back({Gemm{chain.arithmetic, {part}}, origin});
  scores = part.results.d;
  for (const Elementwise& adjustment : chain.adjustments) {
    const Elementwise step = adjustment.Map(in_tile);
    steps.push_back({step, origin});
    passed = adjustment.output;
    scores = step.output;
  }
  return scores;
}

// Appends the tiles to `steps`, and points the search at the candidates that they leave.
void AppendTiles(const Chain& chain, int64_t most_tiles, int origin, Dataflow& flow,
                 std::vector<Step>& steps) {
  const Product& whole = chain.product;
  TopK& search = *chain.search;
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
    select({.input = AppendScores(chain, cols, origin, flow, steps), .first_index = cols.first},
           lists[0], tile == 0 ? 0 : 1);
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

  Uses uses = {flow, std::vector<int>(flow.slots.size()), std::vector<TopK*>(flow.slots.size())};
  for (Step& step : flow.steps) {
    ForEachView(step.op, [&](const View& view, Access) { ++uses.counts[view.slot]; });
    if (auto* search = std::get_if<TopK>(&step.op)) uses.searches[search->input.slot] = search;
  }

  std::vector<Step> steps;
  for (size_t i = 0; i < flow.steps.size(); ++i) {
    if (const auto chain = ChainAt(std::span(flow.steps).subspan(i), uses, most_tiles)) {
      AppendTiles(*chain, most_tiles, flow.steps[i].origin, flow, steps);
      i += chain->adjustments.size();
    } else {
      steps.push_back(std::move(flow.steps[i]));
    }
  }
  flow.steps = std::move(steps);
}

}  // namespace gemmd::server
