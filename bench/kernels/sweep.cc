// kernel/sweep and kernel/sweep_worst: random types, shapes, batches and layouts. Each problem's
// times go to stderr.
#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <random>

#include <absl/strings/str_format.h>

#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"

namespace gemmd::bench {
namespace {

using enum DataType;

constexpr int kProblems = 200;
constexpr int64_t kMostBytes = 512 << 20;
constexpr double kMostWork = 1e11;

// Half are single products with sides from 16 to 8192, and half are batches of up to 65,536 with
// sides within a factor of two of a size from 4 to 256; all log-uniform. Half have their sides
// rounded to multiples of 8. The type and each matrix's order are uniform.
Problem Draw(std::mt19937& random) {
  auto between = [&](double least, double most) {
    return least * std::pow(most / least, std::ldexp(random(), -32));
  };
  auto heads = [&] { return random() % 2 == 0; };
  const DataType type = std::array{kBF16, kF16, kF32, kF64}[random() % 4];
  const bool batched = heads();
  const int64_t unit = heads() ? 8 : 1;
  while (true) {
    const double size = between(4, 256);
    auto side = [&] {
      return RoundUp(std::lround(batched ? between(size / 2, size * 2) : between(16, 8192)), unit);
    };
    const int64_t m = side(), n = side(), k = side();
    const int64_t batch = batched ? std::lround(between(2, 65536)) : 1;
    auto matrix = [&](int64_t rows, int64_t cols) {
      return heads() ? Layout::RowMajor(type, rows, cols, batch)
                     : Layout::ColumnMajor(type, rows, cols, batch);
    };
    const Problem problem = {.a = matrix(m, k),
                             .b = matrix(k, n),
                             .d = matrix(m, n),
                             .seconds = 0.002,
                             .captured = true};
    if (BytesOf(type, batch * (m * k + k * n + m * n)) <= kMostBytes &&
        static_cast<double>(batch * m * n * k) <= kMostWork)
      return problem;
  }
}

std::string NameOf(const Problem& problem) {
  auto order = [](const Layout& layout) { return layout.RunsAlongRows() ? 'r' : 'c'; };
  return absl::StrFormat("%s %d x %dx%dx%d %c%c%c", gemmd::NameOf(problem.d.type), problem.d.batch,
                         problem.d.rows, problem.d.cols, problem.a.cols, order(problem.a),
                         order(problem.b), order(problem.d));
}

struct Result {
  std::string name;
  Pair microseconds;

  double ratio() const { return microseconds.baseline / microseconds.ours; }
};

const std::vector<Result>& Results() {
  static const std::vector<Result> results = [] {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    std::vector<Result> all;
    for (int i = 0; i < kProblems; ++i) {
      const Problem problem = Draw(random);
      const ProductOutcome outcome = Contest(problem);
      const Result& result = all.emplace_back(NameOf(problem), outcome.microseconds);
      std::cerr << absl::StrFormat("%-36s %9.1f us against %9.1f: %5.2f  %s\n", result.name,
                                   result.microseconds.ours, result.microseconds.baseline,
                                   result.ratio(), outcome.kernels);
    }
    return all;
  }();
  return results;
}

void MeasureMean(const Reporter& reporter) {
  Pair logs;
  for (const Result& result : Results()) {
    logs.ours += std::log(result.microseconds.ours) / kProblems;
    logs.baseline += std::log(result.microseconds.baseline) / kProblems;
  }
  reporter.LowerIsBetter({"geometric mean", "the library's best", std::exp(logs.ours),
                          std::exp(logs.baseline), "us", 1.25});
}

void MeasureWorst(const Reporter& reporter) {
  const Result& worst = *std::ranges::min_element(Results(), {}, &Result::ratio);
  reporter.LowerIsBetter({worst.name, "the library's best", worst.microseconds.ours,
                          worst.microseconds.baseline, "us", 0.8});
}

}  // namespace

std::vector<Case> SweepCases() {
  return {{"kernel/sweep", MeasureMean}, {"kernel/sweep_worst", MeasureWorst}};
}

}  // namespace gemmd::bench
