// kernel/sweep and kernel/sweep_worst: random types, shapes, batches and layouts.
#include <cmath>

#include <absl/strings/str_format.h>

#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"
#include "bench/kernels/family.h"

namespace gemmd::bench {
namespace {

using enum DataType;

constexpr int kProblems = 200;
constexpr int64_t kMostBytes = 512 << 20;
constexpr double kMostWork = 1e11;

// Half are single products with sides from 16 to 8192, and half are batches of up to 65,536 with
// sides within a factor of two of a size from 4 to 256; all log-uniform. Half have their sides
// rounded to multiples of 8. The type and each matrix's order are uniform.
Problem DrawProblem(Draw& draw) {
  const DataType type = draw.OneOf({kBF16, kF16, kF32, kF64});
  const bool batched = draw.Heads();
  const int64_t unit = draw.Heads() ? 8 : 1;
  while (true) {
    const double size = draw.Between(4, 256);
    auto side = [&] {
      return RoundUp(
          std::lround(batched ? draw.Between(size / 2, size * 2) : draw.Between(16, 8192)), unit);
    };
    const int64_t m = side(), n = side(), k = side();
    const int64_t batch = batched ? std::lround(draw.Between(2, 65536)) : 1;
    auto matrix = [&](int64_t rows, int64_t cols) {
      return draw.Heads() ? Layout::RowMajor(type, rows, cols, batch)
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

std::string Describe(const Problem& problem) {
  auto order = [](const Layout& layout) { return layout.RunsAlongRows() ? 'r' : 'c'; };
  return absl::StrFormat("%s %d x %dx%dx%d %c%c%c", NameOf(problem.d.type), problem.d.batch,
                         problem.d.rows, problem.d.cols, problem.a.cols, order(problem.a),
                         order(problem.b), order(problem.d));
}

const Family& Results() {
  static const Family family(
      [](Draw& draw, int) {
        const Problem problem = DrawProblem(draw);
        const ProductOutcome outcome = Contest(problem);
        return Measured{Describe(problem), outcome.microseconds, outcome.kernels};
      },
      kProblems);
  return family;
}

}  // namespace

std::vector<Case> SweepCases() {
  static constexpr char kBaseline[] = "the library's best";
  return {
      {"kernel/sweep", [](const Reporter& r) { Results().ReportMean(r, kBaseline, 1.25); }},
      {"kernel/sweep_worst", [](const Reporter& r) { Results().ReportWorst(r, kBaseline, 0.8); }}};
}

}  // namespace gemmd::bench
