#include "server/program/tiled_search.h"

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>
#include <span>
#include <vector>

namespace gemmd::server {
namespace {

using Elementwise = ops::Elementwise<View>;
using TopK = ops::TopK<View>;

// Each tile takes two or three steps, and one for each adjustment. Past this many in a program,
// tiles get wider instead.
constexpr int64_t kMostTiles = 1 << 13;
constexpr size_t kMostAdjustments = 4;

// So many tiles' candidates are merged at once.
constexpr int64_t kMostLists = 16;
constexpr int64_t kLeastOddTable = 1 << 19;

struct Tiling {
  SearchTile tile;
  int64_t most_tiles;

  // The columns of each tile: at least kMaxTopK, from a multiple of it and so of every recipe's
  // blocks. An odd end would slow a large product, so it is a small tile of its own.
  std::vector<Range> TilesOf(const Product& product) const {
    const int64_t n = product.n();
    const int64_t most = std::min(tile.scores / product.m(),
                                  tile.table_elements / std::max<int64_t>(product.k(), 1)) /
                         product.batch();
    const bool odd = n % 8 != 0 && n >= kLeastOddTable;
    const int64_t units = n / ops::kMaxTopK - (odd ? 1 : 0);
    const int64_t count =
        std::min(CeilDiv(units, std::max<int64_t>(most / ops::kMaxTopK, 1)), most_tiles);
    std::vector<Range> tiles;
    for (int64_t i = 0, first = 0; i < count + (odd ? 1 : 0); ++i) {
      const int64_t width = (units / count + (i < units % count ? 1 : 0)) * ops::kMaxTopK;
      first += tiles.emplace_back(first, i == count - (odd ? 0 : 1) ? n - first : width).count;
    }
    return tiles;
  }
};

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

// The chain that starts at the first of `steps`, if there is one.
std::optional<Chain> ChainAt(std::span<const Step> steps, const Uses& uses) {
  const auto* gemm = std::get_if<Gemm>(&steps[0].op);
  if (gemm == nullptr || gemm->products.size() != 1) return std::nullopt;
  for (const Product& product : {gemm->products[0], gemm->products[0].Transposed()}) {
    const bool sliceable = !product.b.swizzled || product.b.columnwise;
    if (!sliceable || product.results.pre_activation) continue;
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
void AppendTiles(const Chain& chain, std::span<const Range> tiles, int origin, Dataflow& flow,
                 std::vector<Step>& steps) {
  const Product& whole = chain.product;
  TopK& search = *chain.search;
  const int64_t k = search.k();
  const Range rows = {0, whole.m()};
  auto temporary = [&](DataType type, int64_t cols) {
    return flow.AddTemporary(Layout::RowMajor(type, whole.m(), cols, whole.batch()));
  };

  // Candidates are the best k so far, then the best k of each later tile. Each list is sorted and
  // those on the left are from earlier columns, so among equal scores position agrees with index.
  struct Candidates {
    View scores;
    View indices;
  };
  const int64_t room = std::min(std::ssize(tiles), kMostLists);
  auto candidates = [&] {
    return Candidates{temporary(search.input.type, room * k), temporary(DataType::kI64, room * k)};
  };
  Candidates all = candidates();
  int64_t lists = 0;
  auto append = [&](TopK op) {
    op.scores = Slice(all.scores, rows, {lists * k, k});
    op.indices = Slice(all.indices, rows, {lists++ * k, k});
    steps.push_back({op, origin});
  };

  for (const Range cols : tiles) {
    if (lists == room) {
      const Candidates full = std::exchange(all, candidates());
      lists = 0;
      append({.input = full.scores, .labels = full.indices});
    }
    append({.input = AppendScores(chain, cols, origin, flow, steps), .first_index = cols.first});
  }
  search.input = Slice(all.scores, rows, {0, lists * k});
  search.labels = Slice(all.indices, rows, {0, lists * k});
}

// A search writes its results while it still reads, so it cannot take over these reads.
bool MayOverwrite(const TopK& search, std::initializer_list<View> reads,
                  std::span<const Slot> slots) {
  for (const View& read : reads) {
    for (const View& written : {search.scores, search.indices}) {
      const int buffer = slots[written.slot].buffer;
      if (read &&
          (buffer == Slot::kNone ? read.slot == written.slot : slots[read.slot].buffer == buffer))
        return true;
    }
  }
  return false;
}

// Makes `step`, whose result only `search` reads, part of it if it can be.
bool Absorb(TopK& search, const Elementwise& step, std::span<const Slot> slots) {
  const DataType type = search.input.type;
  if ((type != DataType::kF32 && type != DataType::kF64) || step.accumulator != type ||
      step.x.type != type || !step.y || !SameElements(step.output, search.input) || search.scale)
    return false;
  if (MayOverwrite(search, {step.x, step.y, step.condition}, slots)) return false;
  if (step.function == Function::kMultiply) {
    search.scale = step.y;
  } else if (step.function == Function::kWhere && !search.mask && step.y.col_stride == 0) {
    search.mask = step.condition;
    search.hidden = step.y;
  } else {
    return false;
  }
  search.input = step.x;
  return true;
}

// The whole chain as one step, if it is no more than that. `next` is the step after its
// adjustments.
std::optional<ops::Search<View>> AsSearch(const Chain& chain, const Op& next,
                                          std::span<const Slot> slots) {
  const auto& [a, b, results, conjugate_a, conjugate_b] = chain.product;
  const ops::Arithmetic<View>& arithmetic = chain.arithmetic;
  auto plain = [](const Operand& m) { return m.elements && !m.quantized() && !m.multiplier; };
  if (std::get_if<TopK>(&next) != chain.search || !plain(a) || !plain(b) || results.c ||
      results.d.batch > 1 || results.d.type != DataType::kF32 ||
      arithmetic.accumulator != DataType::kF32 || arithmetic.alpha.matrix ||
      arithmetic.activation != Activation::kNone)
    return std::nullopt;
  TopK search = *chain.search;
  for (const Elementwise& step : chain.adjustments | std::views::reverse) {
    if (!Absorb(search, step, slots)) return std::nullopt;
  }
  if (!SameElements(search.input, results.d) || search.first_index != 0 ||
      MayOverwrite(search, {a.elements, b.elements, results.bias}, slots))
    return std::nullopt;
  return {{arithmetic.alpha.real, a.elements, b.elements, results.bias, search.scale, search.mask,
           search.hidden, search.scores, search.indices}};
}

Uses UsesIn(Dataflow& flow) {
  Uses uses = {flow, std::vector<int>(flow.slots.size()), std::vector<TopK*>(flow.slots.size())};
  for (Step& step : flow.steps) {
    ForEachView(step.op, [&](const View& view, Access) { ++uses.counts[view.slot]; });
    auto* search = std::get_if<TopK>(&step.op);
    // Only one that is still as a request gives it can be tiled.
    if (search != nullptr && search->segments == 1 && !search->labels && !search->scale &&
        !search->mask)
      uses.searches[search->input.slot] = search;
  }
  return uses;
}

void AbsorbAdjustments(Dataflow& flow) {
  const Uses uses = UsesIn(flow);
  std::vector<Step> steps;
  for (Step& step : flow.steps) {
    for (auto* search = std::get_if<TopK>(&step.op); search && !steps.empty(); steps.pop_back()) {
      const auto* before = std::get_if<Elementwise>(&steps.back().op);
      if (before == nullptr || !uses.PassedOn(search->input) ||
          !Absorb(*search, *before, flow.slots))
        break;
    }
    steps.push_back(std::move(step));
  }
  flow.steps = std::move(steps);
}

}  // namespace

void TileSearches(Dataflow& flow, SearchTile tile,
                  absl::FunctionRef<bool(const ops::Search<View>&)> fuses) {
  auto is_search = [](const Step& step) { return std::holds_alternative<TopK>(step.op); };
  const int64_t searches = std::ranges::count_if(flow.steps, is_search);
  if (searches == 0) return;
  const Tiling tiling = {tile, CeilDiv(kMostTiles, searches)};
  const Uses uses = UsesIn(flow);

  std::vector<Step> steps;
  for (size_t i = 0; i < flow.steps.size(); ++i) {
    if (const auto chain = ChainAt(std::span(flow.steps).subspan(i), uses)) {
      const size_t next = i + 1 + chain->adjustments.size();
      const auto search = AsSearch(*chain, flow.steps[next].op, flow.slots);
      if (search && fuses(*search)) {
        steps.push_back({*search, flow.steps[std::exchange(i, next)].origin});
        continue;
      }
      if (const std::vector<Range> tiles = tiling.TilesOf(chain->product); tiles.size() > 1) {
        AppendTiles(*chain, tiles, flow.steps[i].origin, flow, steps);
        i = next - 1;
        continue;
      }
    }
    steps.push_back(std::move(flow.steps[i]));
  }
  flow.steps = std::move(steps);
  AbsorbAdjustments(flow);
}

}  // namespace gemmd::server
