// The kernel/* cases that are one large product.
#include <algorithm>

#include <absl/strings/str_cat.h>

#include "bench/kernels/cases.h"
#include "bench/kernels/contest.h"
#include "bench/kernels/family.h"

namespace gemmd::bench {
namespace {

using enum DataType;

Problem Cube(DataType operands, DataType result, int64_t side) {
  return ProblemOf(operands, result, side, side, side);
}

void Measure(const Reporter& reporter, const std::string& shape, const Problem& problem,
             double target) {
  const ProductOutcome outcome = Contest(problem);
  reporter.LowerIsBetter({shape, outcome.library + (problem.library ? " in BF16" : ""),
                          outcome.microseconds.ours, outcome.microseconds.baseline, "us", target});
}

void MeasureDense(const Reporter& reporter) {
  for (const int64_t side : {4096, 8192}) {
    Problem block = Cube(kBF16, kBF16, side);
    block.a_recipe = Recipe::kBlock1d;
    block.b_recipe = Recipe::kBlock2d;
    const std::pair<const char*, Problem> problems[] = {{"BF16", Cube(kBF16, kBF16, side)},
                                                        {"FP8", Cube(kF8E4M3, kBF16, side)},
                                                        {"block FP8", block},
                                                        {"INT8", Cube(kI8, kI32, side)},
                                                        {"FP32", Cube(kF32, kF32, side)},
                                                        {"FP64", Cube(kF64, kF64, side)}};
    for (const auto& [name, problem] : problems)
      Measure(reporter, absl::StrCat(name, " ", side, "^3"), problem, 0.98);
  }
}

void MeasureOdd(const Reporter& reporter) {
  Measure(reporter, "BF16 4095^3", Cube(kBF16, kBF16, 4095), 4.5);
}

void MeasureMxDense(const Reporter& reporter) {
  for (const Recipe recipe : {Recipe::kMxfp8, Recipe::kNvfp4}) {
    Problem problem = Cube(kBF16, kBF16, 8192);
    problem.a_recipe = problem.b_recipe = recipe;
    problem.swizzled = true;
    problem.library = kBF16;
    Measure(reporter, recipe == Recipe::kMxfp8 ? "MXFP8 8192^3" : "NVFP4 8192^3", problem, 0.85);
  }
}

void MeasureWeights(const Reporter& reporter, Recipe recipe, double target) {
  for (const bool swizzled : {false, true}) {
    for (const int64_t rows : {1, 16}) {
      Problem problem = ProblemOf(kBF16, kBF16, rows, 8192, 8192);
      problem.b_recipe = recipe;
      problem.swizzled = swizzled;
      problem.library = kBF16;
      Measure(reporter,
              absl::StrCat(NameOf(kBF16, recipe), " ", rows, " x 8192^2, ",
                           swizzled ? "swizzled" : "compact"),
              problem, target);
    }
  }
}

// In turns with the split kernel the library runs a tenth slower than in kernel/dense. So it is
// timed as it is there too, and its better time counts.
void MeasureSplit(const Reporter& reporter) {
  Problem problem = Cube(kF32, kF32, 8192);
  const double dense = Contest(problem).microseconds.baseline;
  problem.precision = Precision::kSplit;
  const ProductOutcome split = Contest(problem);
  reporter.LowerIsBetter({"FP32 8192^3", split.library, split.microseconds.ours,
                          std::min(dense, split.microseconds.baseline), "us", 2.5});
  const Pair& errors = split.errors;
  reporter.LowerIsBetter(
      {"its relative error", "cuBLASLt", errors.ours * 1e6, errors.baseline * 1e6, "ppm", 1});
}

}  // namespace

std::vector<Case> LargeProductCases() {
  return {{"kernel/dense", MeasureDense},
          {"kernel/odd", MeasureOdd},
          {"kernel/mx_dense", MeasureMxDense},
          {"kernel/few_rows",
           [](const Reporter& reporter) {
             MeasureWeights(reporter, Recipe::kMxfp8, 1.2);
             MeasureWeights(reporter, Recipe::kNvfp4, 1.5);
           }},
          {"kernel/fp32_split", MeasureSplit}};
}

}  // namespace gemmd::bench
