// kernel/search: the best rows of a table for each query, against the library's product alone.
#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include <absl/strings/str_format.h>

#include "bench/cublas_baseline.h"
#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"
#include "bench/kernels/family.h"

namespace gemmd::bench {
namespace {

using enum DataType;
using server::Op;

// What a client adds to the product. Its norms are kept with the table.
struct Terms {
  View bias;   // For L2.
  View scale;  // For cosine.
  View mask;
  View hidden;  // What a masked score becomes.
};

// Appends the steps that score `queries`, and returns the scores.
View AppendScores(Workbench& bench, const View& queries, const View& table, const Terms& terms,
                  std::vector<Op>& ops) {
  const Layout shape = Layout::RowMajor(kF32, queries.rows, table.cols);
  auto each_query = [&](const View& row) { return Broadcast(row, 1, shape.rows, shape.cols); };
  View scores = bench.Temporary(shape);
  ops.emplace_back(
      server::Gemm{{}, {{{queries}, {table}, {.bias = each_query(terms.bias), .d = scores}}}});
  auto adjust = [&](Function function, const View& y, const View& condition) {
    const View before = std::exchange(scores, bench.Temporary(shape));
    ops.emplace_back(ops::Elementwise<View>{function, kF32, before, each_query(y), scores,
                                            each_query(condition)});
  };
  if (terms.scale) adjust(Function::kMultiply, terms.scale, {});
  if (terms.mask) adjust(Function::kWhere, terms.hidden, terms.mask);
  return scores;
}

// The last query's results, against all its scores from a product that is not tiled.
void CheckLastQuery(Workbench& bench, const View& queries, const View& table, const Terms& terms,
                    const ops::TopK<View>& search) {
  const server::Range last = {queries.rows - 1, 1};
  std::vector<Op> ops;
  const View scores =
      AppendScores(bench, Slice(queries, last, {0, queries.cols}), table, terms, ops);
  const View kept = bench.Random(scores);
  ops.emplace_back(ops::Convert<View>{{scores}, kept});
  bench.Enqueue(bench.Plan(std::move(ops)));
  const std::vector<double> all = bench.Values({kept});
  const std::vector<double> indices = bench.Values({Slice(search.indices, last, {0, search.k()})});
  std::vector<double> best(indices.size());
  std::ranges::partial_sort_copy(all, best, std::greater());
  for (size_t rank = 0; rank < best.size(); ++rank) {
    const double found = all.at(static_cast<size_t>(indices[rank]));
    if (!(std::fabs(found - best[rank]) <= 1e-3 * (1 + std::fabs(best[rank]))))
      throw std::runtime_error(absl::StrCat("a search is wrong: ", found, " for ", best[rank]));
  }
}

Measured MeasureSearch(Draw& draw, int number) {
  const DataType type = draw.OneOf({kBF16, kF16, kF32});
  const int64_t count = draw.Count(1, 1024);
  const int64_t k = draw.Count(1, 1024);
  const int64_t rows = draw.Side(1 << 20, 2 << 20);
  const int64_t width = RoundUp(draw.Count(128, 1536), 8);
  const int metric = number % 3;

  Workbench bench;
  auto row = [&](DataType of) { return bench.Random(Layout::RowMajor(of, 1, rows)); };
  const View queries = bench.Random(Layout::RowMajor(type, count, width));
  const View table = bench.Random(Layout::ColumnMajor(type, width, RoundUp(rows, 8)));
  Terms terms = {metric == 2 ? row(kF32) : View{}, metric == 1 ? row(kF32) : View{}};
  if (draw.Heads()) {
    terms.mask = row(kU8);
    terms.hidden = Transposed(bench.Integers({-1'000'000}));
  }
  std::vector<Op> ops;
  const View searched = Slice(table, {0, width}, {0, rows});
  const ops::TopK<View> search = {.input = AppendScores(bench, queries, searched, terms, ops),
                                  .scores = bench.Random(Layout::RowMajor(kF32, count, k)),
                                  .indices = bench.Random(Layout::RowMajor(kI64, count, k))};
  ops.emplace_back(search);
  const int plan = bench.Plan(std::move(ops));

  const Tensor a = bench.TensorOf(queries);
  const Tensor b = bench.TensorOf(table);
  const Tensor d = bench.TensorOf(bench.Random(Layout::RowMajor(type, count, table.cols)));
  const CublasBaseline product(a, b, d, bench.stream());
  const Runner library = {"cuBLASLt", [&] { product.Run(a.data, b.data, d.data); }};
  const Outcome outcome = Race(bench.stream(), [&] { bench.Enqueue(plan); }, {&library, 1}, 0.002);
  CheckLastQuery(bench, queries, searched, terms, search);
  return {absl::StrFormat("%s %d of %dx%d, k %d, %s%s", NameOf(type), count, rows, width, k,
                          std::array{"dot", "cosine", "l2"}[metric], terms.mask ? ", masked" : ""),
          outcome.microseconds, bench.Kernels(plan)};
}

}  // namespace

std::vector<Case> SearchCases() {
  return {FamilyCase("kernel/search", "cuBLASLt, the product alone", 0.65, MeasureSearch)};
}

}  // namespace gemmd::bench
