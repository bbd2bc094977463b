#include "bench/kernels/contest.h"

#include <algorithm>
#include <optional>

#include <absl/strings/match.h>

#include "bench/cublas_baseline.h"
#include "bench/kernels/batched_library.h"
#include "bench/kernels/device.h"

namespace gemmd::bench {
namespace {

constexpr int kRounds = 7;

// A function that measures `run` in microseconds.
std::function<double()> TimerOf(cudaStream_t stream, const std::function<void()>& run,
                                double seconds) {
  auto time = [stream, run](int count) {
    return SecondsPerLaunch(stream, count, [&](int) { run(); });
  };
  run();
  const int count = static_cast<int>(std::clamp(seconds / time(1), 1.0, 200.0));
  return [time, count] { return 1e6 * time(count); };
}

// The library's block scales: for 1 x 128 with the lines adjacent, for 128 x 128 row by row.
CublasOptions BlockScales(const ops::Product<Tensor>& product) {
  return {.configure = [product](cublasLtMatmulDesc_t operation, bool swapped) {
    for (const bool first : {true, false}) {
      const ScaledTensor& operand = first != swapped ? product.a : product.b;
      const int32_t mode = operand.recipe == Recipe::kBlock1d
                               ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                               : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
      Expect(cublasLtMatmulDescSetAttribute(
                 operation,
                 first ? CUBLASLT_MATMUL_DESC_A_SCALE_MODE : CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                 &mode, sizeof(mode)),
             "setting a scale mode");
      Expect(
          cublasLtMatmulDescSetAttribute(
              operation,
              first ? CUBLASLT_MATMUL_DESC_A_SCALE_POINTER : CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
              static_cast<const void*>(&operand.scales.data), sizeof(void*)),
          "setting scales");
    }
  }};
}

server::Product AlignedLike(Workbench& bench, const server::Product& product, DataType type) {
  const Problem plain =
      ProblemOf(type, type, product.m(), RoundUp(product.n(), 8), RoundUp(product.k(), 8));
  return {{bench.Random(plain.a)}, {bench.Random(plain.b)}, {.d = bench.Random(plain.d)}};
}

}  // namespace

Outcome Race(cudaStream_t stream, const std::function<void()>& ours,
             std::span<const Runner> library, double seconds) {
  Outcome outcome;
  std::function<double()> fastest;
  std::optional<double> least;
  for (const Runner& runner : library) {
    const auto timer = TimerOf(stream, runner.run, seconds);
    const double time = library.size() > 1 ? std::min(timer(), timer()) : 0;
    if (least && *least <= time) continue;
    least = time;
    fastest = timer;
    outcome.library = runner.name;
  }
  outcome.microseconds = Interleave(kRounds, TimerOf(stream, ours, seconds), fastest);
  return outcome;
}

Problem ProblemOf(DataType operands, DataType result, int64_t m, int64_t n, int64_t k) {
  return {Layout::RowMajor(operands, m, k), Layout::ColumnMajor(operands, k, n),
          Layout::RowMajor(result, m, n)};
}

ProductOutcome Contest(const Problem& problem) {
  Workbench bench;
  // Quantized weights take as little as a quarter of the room of their values.
  const int shrunk = problem.library && problem.b_recipe != Recipe::kNone ? 4 : 1;
  const int sets =
      SetsFor(problem.a.SpanBytes() + problem.b.SpanBytes() / shrunk + problem.d.SpanBytes());
  const std::vector<View> a = bench.Random(problem.a, sets);
  const std::vector<View> b = bench.Random(problem.b, sets);
  const std::vector<View> d = bench.Random(problem.d, sets);
  auto operand = [&](const View& values, Recipe recipe, bool columnwise) {
    return recipe == Recipe::kNone ? Operand{values}
                                   : bench.Quantized(values, recipe, columnwise, problem.swizzled);
  };
  const ops::Arithmetic<View> arithmetic = {.accumulator = ops::AccumulatorFor({problem.d.type}),
                                            .activation = problem.activation,
                                            .precision = problem.precision};
  const View bias =
      problem.bias ? Broadcast(bench.Random(Layout::RowMajor(problem.d.type, 1, problem.d.cols)),
                               problem.d.batch, problem.d.rows, problem.d.cols)
                   : View{};
  std::vector<server::Op> steps;
  server::Product ours;
  server::Product theirs;
  std::vector<ops::Product<Tensor>> calls;
  for (int set = 0; set < sets; ++set) {
    ours = {operand(a[set], problem.a_recipe, problem.a_across_k),
            operand(b[set], problem.b_recipe, !problem.b_across_k),
            {.bias = bias, .d = d[set]}};
    theirs = problem.library ? AlignedLike(bench, ours, *problem.library) : ours;
    steps.emplace_back(server::Gemm{arithmetic, {ours}});
    calls.push_back(
        theirs.Map([&](const View& view, ops::Access) { return bench.TensorOf(view); }));
  }
  const int plan = bench.Plan(std::move(steps));

  // Every set runs with the last one's scales, which changes no time.
  const ops::Product<Tensor>& last = calls.back();
  const CublasBaseline lt(last.a.elements, last.b.elements, last.results.d, bench.stream(),
                          last.a.quantized() ? BlockScales(last) : CublasOptions{});
  std::vector<Runner> library = {{"cuBLASLt", [&] {
                                    for (const auto& call : calls)
                                      lt.Run(call.a.elements.data, call.b.elements.data,
                                             call.results.d.data);
                                  }}};
  std::optional<BatchedLibrary> batched;
  if (problem.d.batch > 1 && IsWideFloat(problem.a.type)) {
    batched.emplace(calls, bench.stream());
    library.push_back({"cuBLAS, strided", [&] { batched->Loop(); }});
  }

  // The baseline has just tried the library's algorithms; this is when the server does.
  const int settled = server::AlgorithmTuner::UsesToSettle(ours.work() * ours.batch());
  const bool tunes = absl::StrContains(bench.Kernels(plan), "cublaslt");
  for (int uses = 0; tunes && uses < settled; uses += sets) bench.Enqueue(plan);

  Pair errors;
  bench.Poison(d.back());
  bench.Enqueue(plan);
  errors.ours = bench.CheckProduct(ours, problem.activation);
  bench.Poison(theirs.results.d);
  library[0].run();
  errors.baseline = bench.CheckProduct(theirs);

  std::function<void()> run = [&] { bench.Enqueue(plan); };
  if (problem.captured) {
    run = Captured(bench.stream(), run);
    for (Runner& runner : library) runner.run = Captured(bench.stream(), runner.run);
  }
  Outcome outcome = Race(bench.stream(), run, library, problem.seconds);
  outcome.microseconds.ours /= sets;
  outcome.microseconds.baseline /= sets;
  return {outcome, errors, bench.Kernels(plan)};
}

}  // namespace gemmd::bench
