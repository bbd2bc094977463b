// The kernel/experts* cases: a mixture of experts, with the sizes of the groups on the device for
// us and on the host for cuBLAS.
#include <algorithm>
#include <numeric>
#include <random>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "bench/cublas_baseline.h"
#include "bench/kernels/batched_library.h"
#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"
#include "bench/subprocess.h"

namespace gemmd::bench {
namespace {

using enum DataType;

struct Layer {
  std::string name;
  int64_t n;
  int64_t k;
  std::vector<int64_t> sizes;
};

Layer FewExperts(int least, int most) {
  std::mt19937 random(most);
  Layer layer = {absl::StrCat(least, " to ", most, " rows"), 4096, 7168, std::vector<int64_t>(32)};
  for (int64_t& size : layer.sizes)
    size = least + static_cast<int64_t>(random() % (most - least + 1));
  return layer;
}

// Each token picks eight different experts, whose popularity is log-normal.
Layer ManyExperts(int64_t n, int64_t k) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  Layer layer = {absl::StrCat("n = ", n, ", k = ", k), n, k, std::vector<int64_t>(256)};
  std::vector<double> popularity(layer.sizes.size());
  for (double& weight : popularity) weight = std::lognormal_distribution(0.0, 0.8)(random);
  std::discrete_distribution<int> pick(popularity.begin(), popularity.end());
  for (int token = 0; token < 4096; ++token) {
    for (std::vector<int> picked; picked.size() < 8;) {
      const int expert = pick(random);
      if (std::ranges::count(picked, expert) == 0) ++layer.sizes[picked.emplace_back(expert)];
    }
  }
  return layer;
}

const std::vector<Layer>& Layers() {
  static const std::vector layers = {FewExperts(1, 64), FewExperts(64, 1024),
                                     ManyExperts(2048, 768), ManyExperts(768, 2048)};
  return layers;
}

// torch._grouped_mm's time for each layer, from a process of its own.
double TorchMicroseconds(size_t layer) {
  static const std::vector<double> times = [] {
    std::string command = "python3 bench/peers/grouped_mm.py";
    for (const Layer& one : Layers())
      absl::StrAppend(&command, " ", one.n, ",", one.k, ",", absl::StrJoin(one.sizes, ","));
    Subprocess torch(command);
    std::vector<double> read;
    while (const auto line = torch.ReadLine()) read.push_back(std::stod(*line));
    if (read.size() != Layers().size())
      throw std::runtime_error("bench/peers/grouped_mm.py failed");
    return read;
  }();
  return times[layer];
}

void Measure(const Reporter& reporter, size_t index, bool fp8, double target) {
  const Layer& layer = Layers()[index];
  const double torch = TorchMicroseconds(index);
  const int64_t groups = std::ssize(layer.sizes);
  std::vector<int64_t> offsets(groups + 1);
  std::partial_sum(layer.sizes.begin(), layer.sizes.end(), offsets.begin() + 1);

  Workbench bench;
  const View a = bench.Random(Layout::RowMajor(kBF16, offsets.back(), layer.k));
  const View b = bench.Random(Layout::ColumnMajor(kBF16, layer.k, layer.n, groups));
  const View d = bench.Random(Layout::RowMajor(kBF16, offsets.back(), layer.n));
  const View resident_offsets = bench.Random(Layout::RowMajor(kI64, 1, groups + 1));
  Check(cudaMemcpyAsync(bench.TensorOf(resident_offsets).data, offsets.data(),
                        resident_offsets.SpanBytes(), cudaMemcpyHostToDevice, bench.stream()),
        "uploading the offsets");
  const server::GroupedGemm gemm = {
      {.a = fp8 ? bench.Quantized(a, Recipe::kBlock1d, false, false) : Operand{a},
       .offsets = resident_offsets,
       .d = d},
      {{fp8 ? bench.Quantized(b, Recipe::kBlock2d, true, false) : Operand{b}}}};
  const int plan = bench.Plan({gemm});

  auto product_of = [&](const Operand& rows, const ops::Experts<View>& experts, int64_t group) {
    const server::Range range = {offsets[group], layer.sizes[group]};
    return server::Product{
        Slice(rows, range, {0, layer.k}),
        experts.Map([&](const View& view, ops::Access) { return Member(view, group); }).b,
        {.d = Slice(d, range, {0, layer.n})}};
  };
  bench.Poison(d);
  bench.Enqueue(plan);
  std::vector<ops::Product<Tensor>> calls;
  for (int64_t group = 0; group < groups; ++group) {
    if (layer.sizes[group] == 0) continue;
    if (group % (groups / 4) == groups / 4 - 1)
      bench.CheckProduct(product_of(gemm.rows.a, gemm.experts[0], group));
    calls.push_back(product_of({a}, {{b}}, group).Map([&](const View& view, ops::Access) {
      return bench.TensorOf(view);
    }));
  }

  const BatchedLibrary library(calls, bench.stream());
  std::vector<Runner> ways = {{"cuBLAS, loop", [&] { library.Loop(); }}};
  if (library.Grouped()) ways.push_back({"cuBLAS, grouped", [&] { library.Grouped(); }});
  // With hundreds of groups a loop is bound by its launches, whatever the algorithms.
  std::vector<CublasBaseline> tuned;
  if (groups <= 64) {
    for (const auto& call : calls)
      tuned.emplace_back(call.a.elements, call.b.elements, call.results.d, bench.stream());
    ways.push_back({"cuBLASLt, loop", [&] {
                      for (size_t i = 0; i < calls.size(); ++i)
                        tuned[i].Run(calls[i].a.elements.data, calls[i].b.elements.data,
                                     calls[i].results.d.data);
                    }});
  }
  const auto [time, fastest] = Race(bench.stream(), [&] { bench.Enqueue(plan); }, ways);
  reporter.LowerIsBetter(
      {layer.name,
       (torch < time.baseline ? "torch._grouped_mm" : fastest) + (fp8 ? " in BF16" : ""), time.ours,
       std::min(torch, time.baseline), "us", target});
}

Case CaseOf(const char* name, size_t first_layer, bool fp8, double target) {
  return {name, [=](const Reporter& reporter) {
            for (const size_t layer : {first_layer, first_layer + 1})
              Measure(reporter, layer, fp8, target);
          }};
}

}  // namespace

std::vector<Case> ExpertCases() {
  return {CaseOf("kernel/experts", 0, false, 1), CaseOf("kernel/experts_many", 2, false, 1.3),
          CaseOf("kernel/experts_fp8", 0, true, 1.75)};
}

}  // namespace gemmd::bench
