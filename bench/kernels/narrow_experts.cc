// kernel/experts_narrow: routed tokens against quantized experts, and against the same in BF16.
#include <algorithm>
#include <array>

#include <absl/strings/str_format.h>

#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"
#include "bench/kernels/family.h"

namespace gemmd::bench {
namespace {

using enum DataType;

// The steps that the decoder makes of a routed product, up to its sorted results.
struct Routed {
  server::GroupedGemm gemm;
  int plan;
};

Routed PlanRouted(Workbench& bench, const View& tokens, const View& ids, const Operand& experts) {
  const int64_t picks = ids.elements();
  const int64_t groups = experts.elements.batch;
  auto indices = [&](int64_t rows, int64_t cols) {
    return bench.Random(Layout::RowMajor(kI64, rows, cols));
  };
  const ops::Route<View> route = {ids.cols,
                                  ids,
                                  indices(1, groups + 1),
                                  indices(1, picks),
                                  indices(ids.rows, ids.cols),
                                  indices(1, ops::RouteWorkspace(picks, groups))};
  const View a = bench.Random(Layout::RowMajor(kBF16, picks, tokens.cols));
  const View d = bench.Random(Layout::RowMajor(kBF16, picks, experts.elements.cols));
  const server::GroupedGemm gemm = {{.a = {a}, .offsets = route.offsets, .d = d}, {{experts}}};
  return {gemm, bench.Plan({route, ops::GatherRows<View>{tokens, route.sources, {}, a}, gemm})};
}

// The last pick in sorted order belongs to the highest expert.
void CheckLastPick(Workbench& bench, const server::GroupedGemm& gemm, int64_t expert) {
  const View& d = gemm.rows.d;
  const server::Range last = {d.rows - 1, 1};
  bench.CheckProduct(
      {Slice(gemm.rows.a, last, {0, gemm.rows.a.elements.cols}),
       gemm.experts[0].Map([&](const View& view, ops::Access) { return Member(view, expert); }).b,
       {.d = Slice(d, last, {0, d.cols})}});
}

Measured MeasureLayer(Draw& draw, int number) {
  const Recipe recipe = std::array{Recipe::kBlock2d, Recipe::kMxfp4, Recipe::kNvfp4}[number % 3];
  const int64_t count = draw.Count(1, 256);
  const int64_t groups = draw.Count(8, 128);
  const int64_t n = draw.Side(1024, 8192), k = draw.Side(1024, 8192);
  const int64_t each = draw.OneOf({2, 4, 8});
  std::vector<int64_t> picks;
  for (int64_t token = 0; token < count; ++token)
    std::ranges::copy_n(draw.Permutation(groups).begin(), each, std::back_inserter(picks));

  Workbench bench;
  const View tokens = bench.Random(Layout::RowMajor(kBF16, count, k));
  const View ids = {Layout::RowMajor(kI64, count, each), bench.Integers(picks).slot};
  const View weights = bench.Random(Layout::ColumnMajor(kBF16, k, n, groups));
  const Routed ours = PlanRouted(bench, tokens, ids, bench.Quantized(weights, recipe, true, false));
  const Routed wide = PlanRouted(bench, tokens, ids, {weights});
  const Runner baseline = {"BF16", [&] { bench.Enqueue(wide.plan); }};
  const Outcome outcome =
      Race(bench.stream(), [&] { bench.Enqueue(ours.plan); }, {&baseline, 1}, 0.002);
  for (const Routed* routed : {&ours, &wide})
    CheckLastPick(bench, routed->gemm, std::ranges::max(picks));
  return {absl::StrFormat("%d tokens to %d of %d experts, %s %dx%d", count, each, groups,
                          NameOf(kBF16, recipe), n, k),
          outcome.microseconds, bench.Kernels(ours.plan)};
}

}  // namespace

std::vector<Case> NarrowExpertCases() {
  return {FamilyCase("kernel/experts_narrow", "gemmd on BF16 experts", 1.2, MeasureLayer)};
}

}  // namespace gemmd::bench
