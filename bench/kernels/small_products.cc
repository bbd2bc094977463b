// The kernel/* cases that are many small products.
#include <algorithm>
#include <numeric>
#include <random>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include "bench/kernels/batched_library.h"
#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"
#include "bench/kernels/device.h"
#include "gemmd/kernels/mixed_gemm.h"
#include "gemmd/kernels/tiny_gemm.h"

namespace gemmd::bench {
namespace {

using enum DataType;

ops::Product<Tensor> Placed(const Workbench& bench, const server::Product& product) {
  return product.Map([&](const View& view, ops::Access) { return bench.TensorOf(view); });
}

void MeasureTiny(const Reporter& reporter, DataType type, int64_t n) {
  constexpr int64_t kOperandBytes = 500'000'000;
  Workbench bench;
  const int64_t member_bytes = BytesOf(type, n * n);
  const int64_t count = CeilDiv(kOperandBytes, 2 * member_bytes);
  const std::vector<View> matrices = bench.Random(Layout::RowMajor(type, n, n, count), 3);
  const server::Product product = {{matrices[0]}, {matrices[1]}, {.d = matrices[2]}};
  const ops::Arithmetic<View> arithmetic = {.accumulator = ops::AccumulatorFor({type})};

  auto measure = [&](const std::string& form, int64_t bytes,
                     const std::function<void(int)>& launch) {
    bench.Poison(matrices[2]);
    launch(0);
    bench.CheckProduct(product);
    const Pair time = TimeAgainstCopy(bench.stream(), bytes, 1, launch);
    reporter.LowerIsBetter({absl::StrCat(absl::AsciiStrToUpper(NameOf(type)), " ", n, "^3, ", form),
                            "GPU copy", time.ours, time.baseline, "us", 0.7});
  };
  const int plan = bench.Plan({server::Gemm{arithmetic, {product}}});
  measure("strided", 3 * count * member_bytes, [&](int) { bench.Enqueue(plan); });

  std::vector<std::byte*> addresses(3 * count);
  for (int64_t i = 0; i < 3 * count; ++i)
    addresses[i] = static_cast<std::byte*>(bench.TensorOf(matrices[i / count]).data) +
                   i % count * member_bytes;
  const DeviceMemory table =
      Upload(static_cast<const void*>(addresses.data()), 3 * count * sizeof(void*));
  auto* const* first = static_cast<void* const*>(table.get());
  const kernels::MemberAddresses members = {
      .a = first,
      .b = first + count,
      .d = first + 2 * count,
      .count = count,
      .alignment = static_cast<int>(std::gcd(member_bytes, 16))};
  measure("pointers", 3 * count * (member_bytes + sizeof(void*)), [&](int) {
    Check(kernels::TinyGemm({.accumulator = arithmetic.accumulator}, Placed(bench, product),
                            members, bench.stream()),
          "multiplying");
  });
}

void MeasureTinyBatched(const Reporter& reporter) {
  for (const DataType type : {kF32, kF64}) {
    for (const int64_t n : {3, 4, 8, 16}) MeasureTiny(reporter, type, n);
  }
  for (const int64_t n : {8, 16, 32}) MeasureTiny(reporter, kBF16, n);
}

// Two races, each with both sides timed alike. From CUDA graphs, no work of the host counts, and
// our tables are on the device beforehand. As ordinary calls, ours builds and uploads its table
// each time, and the library may use its grouped call, which takes the shapes from the host.
void MeasureMixedSides(const Reporter& reporter, int step) {
  constexpr int kProblems = 1024;
  constexpr int kSets = 5;
  Workbench bench;
  const std::vector<View> room =
      bench.Random(Layout::RowMajor(kBF16, 256, 256), 3 * kProblems * kSets);
  std::vector<BatchedLibrary> library;
  std::vector<kernels::WorkList> lists;
  std::vector<DeviceMemory> tables;
  std::vector<server::Op> steps;
  std::vector<server::Product> products;
  for (int set = 0; set < kSets; ++set) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    auto side = [&] { return 16 + static_cast<int64_t>(random() % (240 / step + 1)) * step; };
    // Packed one after another, each aligned as a buffer is.
    int64_t offset = room[3 * kProblems * set].offset;
    auto next = [&](int64_t rows, int64_t cols) {
      const View view = {Layout::RowMajor(kBF16, rows, cols), room[0].slot, offset};
      offset += RoundUp(view.SpanBytes(), 256);
      return view;
    };
    products.clear();
    std::vector<ops::Product<Tensor>> placed;
    for (int i = 0; i < kProblems; ++i) {
      const int64_t m = side(), n = side(), k = side();
      products.push_back({{next(m, k)}, {next(k, n)}, {.d = next(m, n)}});
      placed.push_back(Placed(bench, products.back()));
    }
    steps.emplace_back(server::Gemm{{}, {products.begin(), products.end()}});
    library.emplace_back(placed, bench.stream());
    const kernels::WorkList& list = lists.emplace_back(kernels::PackMixedGemm(placed));
    tables.push_back(Upload(list.table.data(), std::ssize(list.table)));
  }
  const int plan = bench.Plan(std::move(steps));
  const auto race = [&](const char* form, const std::function<void()>& ours,
                        const std::vector<Runner>& ways) {
    for (int i = 0; i < kProblems; i += 64) bench.Poison(products[i].results.d);
    ours();
    for (int i = 0; i < kProblems; i += 64) bench.CheckProduct(products[i]);
    const Outcome outcome = Race(bench.stream(), ours, ways);
    reporter.LowerIsBetter(
        {absl::StrCat(step == 1 ? "any sides" : absl::StrCat("sides in steps of ", step), form),
         outcome.library, outcome.microseconds.ours / kSets, outcome.microseconds.baseline / kSets,
         "us", 1.5});
  };

  const auto loop = [&] { std::ranges::for_each(library, &BatchedLibrary::Loop); };
  std::vector<Runner> ways = {{"cuBLAS, loop", loop}};
  if (library[0].Grouped())
    ways.push_back(
        {"cuBLAS, grouped", [&] { std::ranges::for_each(library, &BatchedLibrary::Grouped); }});
  race(", as calls", [&] { bench.Enqueue(plan); }, ways);

  const auto launch = [&] {
    for (int set = 0; set < kSets; ++set)
      Check(kernels::MixedGemm({}, kBF16, kBF16, lists[set], tables[set].get(), bench.stream()),
            "multiplying");
  };
  race(", in graphs", Captured(bench.stream(), launch),
       {{"cuBLAS, loop", Captured(bench.stream(), loop)}});
}

void MeasureMixed(const Reporter& reporter) {
  for (const int step : {16, 1}) MeasureMixedSides(reporter, step);
}

}  // namespace

std::vector<Case> SmallProductCases() {
  return {{"kernel/tiny_batched", MeasureTinyBatched}, {"kernel/mixed", MeasureMixed}};
}

}  // namespace gemmd::bench
