// The families of products in narrow and mixed formats, against the library on plain operands.
#include <absl/strings/str_format.h>

#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"
#include "bench/kernels/family.h"

namespace gemmd::bench {
namespace {

using enum DataType;
using enum Recipe;

constexpr char kBaseline[] = "cuBLASLt in BF16";

Measured Measure(Problem problem) {
  problem.library = problem.library.value_or(kBF16);
  problem.seconds = 0.002;
  problem.captured = true;
  auto name = [&](const Layout& layout, Recipe recipe, bool across) {
    return absl::StrFormat("%s%s%c%s", NameOf(layout.type, recipe), across ? " across " : " ",
                           layout.RunsAlongRows() ? 'r' : 'c',
                           layout.SpanBytes() > BytesOf(layout.type, layout.elements()) ? "+" : "");
  };
  const ProductOutcome outcome = Contest(problem);
  return {
      absl::StrFormat("%dx%dx%d %s by %s%s%s", problem.d.rows, problem.d.cols, problem.a.cols,
                      name(problem.a, problem.a_recipe, problem.a_across_k),
                      name(problem.b, problem.b_recipe, problem.b_across_k),
                      problem.swizzled ? ", swizzled" : "",
                      problem.bias || problem.activation != Activation::kNone ? ", epilogue" : ""),
      outcome.microseconds, outcome.kernels};
}

Problem Weights(Draw& draw, int64_t least_rows, int64_t most_rows, Recipe recipe) {
  const DataType type = draw.OneOf({kBF16, kF16});
  const int64_t rows = draw.Count(least_rows, most_rows);
  const int64_t n = draw.Side(4096, 32768);
  Problem problem = ProblemOf(type, type, rows, n, draw.Side(4096, 32768));
  problem.b_recipe = recipe;
  problem.swizzled = HasByteScales(recipe) && draw.Heads();
  return problem;
}

Recipe Fp8Recipe(Draw& draw) {
  return draw.OneOf({kPerTensor, kPerLine, kBlock1d, kBlock2d, kMxfp8});
}
Recipe Fp4Recipe(Draw& draw) { return draw.OneOf({kMxfp4, kNvfp4}); }

Problem BlockFp8(Draw& draw) {
  Problem problem = Weights(draw, 1, 256, kBlock2d);
  problem.a_recipe = kBlock1d;
  return problem;
}

// Lines x k, in any format, order and alignment.
Layout AnyOperand(Draw& draw, int64_t lines, int64_t k, Recipe& recipe, bool& across_k) {
  recipe = draw.Heads() ? kNone : draw.OneOf({Fp8Recipe(draw), Fp8Recipe(draw), Fp4Recipe(draw)});
  across_k = recipe != kNone && draw.Heads();
  const DataType type =
      recipe != kNone ? kBF16 : draw.OneOf({kBF16, kF16, kF32, kF64, kF8E4M3, kF8E5M2});
  // FP4 lies along its lines.
  const bool by_columns = HasFp4Elements(recipe) ? across_k : draw.Heads();
  const int64_t padding = draw.OneOf({0, 0, HasFp4Elements(recipe) ? 2 : 1});
  Layout layout = by_columns ? Layout::ColumnMajor(type, lines + padding, k)
                             : Layout::RowMajor(type, lines, k + padding);
  layout.rows = lines;
  layout.cols = k;
  return layout;
}

Problem Cliff(Draw& draw) {
  const int64_t m = draw.Side(1024, 8192), n = draw.Side(1024, 8192), k = draw.Side(1024, 8192);
  Problem problem;
  problem.a = AnyOperand(draw, m, k, problem.a_recipe, problem.a_across_k);
  problem.b = Transposed(AnyOperand(draw, n, k, problem.b_recipe, problem.b_across_k));
  const DataType wider =
      BitsOf(problem.a.type) > BitsOf(problem.b.type) ? problem.a.type : problem.b.type;
  const DataType result = BitsOf(wider) > 16 ? wider : kBF16;
  problem.library = result;
  problem.d = draw.Heads() ? Layout::RowMajor(result, m, n) : Layout::ColumnMajor(result, m, n);
  problem.bias = draw.Heads();
  using enum Activation;
  problem.activation =
      draw.OneOf({Activation::kNone, Activation::kNone, kRelu, kGeluTanh, kGeluErf, kSilu});
  return problem;
}

// One layer of a model, as the rows grow. It has no targets; the families hold those.
void MeasureByRows(const Reporter& reporter) {
  for (const Recipe recipe : {kBlock2d, kMxfp8, kMxfp4, kNvfp4}) {
    for (const int64_t rows : {1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192}) {
      Problem problem = ProblemOf(kBF16, kBF16, rows, 14336, 4096);
      problem.b_recipe = recipe;
      const Pair time = Measure(problem).microseconds;
      reporter.LowerIsBetter({absl::StrFormat("%s, %d rows", NameOf(kBF16, recipe), rows),
                              kBaseline, time.ours, time.baseline, "us", 0});
    }
  }
}

Case CaseOf(const char* name, const char* baseline, double target, Problem (*problem)(Draw&)) {
  return FamilyCase(name, baseline, target,
                    [=](Draw& draw, int) { return Measure(problem(draw)); });
}

}  // namespace

std::vector<Case> FormatCases() {
  return {CaseOf("kernel/weights_fp8", kBaseline, 1.2,
                 [](Draw& draw) { return Weights(draw, 1, 64, Fp8Recipe(draw)); }),
          CaseOf("kernel/weights_fp4", kBaseline, 1.5,
                 [](Draw& draw) { return Weights(draw, 1, 64, Fp4Recipe(draw)); }),
          CaseOf("kernel/weights_tall", kBaseline, 0.75,
                 [](Draw& draw) {
                   return Weights(draw, 65, 8192, draw.Heads() ? Fp8Recipe(draw) : Fp4Recipe(draw));
                 }),
          {"kernel/weights_by_rows", MeasureByRows},
          CaseOf("kernel/block_fp8", kBaseline, 1.5, BlockFp8),
          CaseOf("kernel/cliffs", "cuBLASLt, aligned, in the wider type", 0.5, Cliff)};
}

}  // namespace gemmd::bench
