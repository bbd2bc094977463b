#include "bench/kernels/family.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numeric>

#include <absl/strings/str_format.h>

#include "gemmd/layout.h"

namespace gemmd::bench {
namespace {

double RatioOf(const Measured& result) {
  return result.microseconds.baseline / result.microseconds.ours;
}

}  // namespace

double Draw::Between(double least, double most) {
  return least * std::pow(most / least, std::ldexp(random_(), -32));
}

int64_t Draw::Count(int64_t least, int64_t most) { return std::lround(Between(least, most)); }

int64_t Draw::Side(int64_t least, int64_t most) {
  const int64_t count = Count(least, most);
  return RoundUp(count, OneOf({128, 128, 8, 2}));
}

std::vector<int64_t> Draw::Permutation(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::shuffle(numbers, random_);
  return numbers;
}

std::string_view NameOf(DataType type, Recipe recipe) {
  constexpr std::string_view kRecipes[] = {"per_tensor", "per_line", "block_1d", "block_2d",
                                           "mxfp8",      "mxfp4",    "nvfp4"};
  return recipe == Recipe::kNone ? NameOf(type) : kRecipes[static_cast<int>(recipe) - 1];
}

Family::Family(const std::function<Measured(Draw&, int)>& measure, int problems) {
  Draw draw;
  for (int number = 0; number < problems; ++number) {
    const Measured& result = results_.emplace_back(measure(draw, number));
    std::cerr << absl::StrFormat("%-56s %9.1f us against %9.1f: %5.2f  %s\n", result.name,
                                 result.microseconds.ours, result.microseconds.baseline,
                                 RatioOf(result), result.kernels);
  }
}

void Family::ReportMean(const Reporter& reporter, const std::string& baseline,
                        double target) const {
  Pair logs;
  for (const Measured& result : results_) {
    logs.ours += std::log(result.microseconds.ours) / results_.size();
    logs.baseline += std::log(result.microseconds.baseline) / results_.size();
  }
  reporter.LowerIsBetter(
      {"geometric mean", baseline, std::exp(logs.ours), std::exp(logs.baseline), "us", target});
}

void Family::ReportWorst(const Reporter& reporter, const std::string& baseline,
                         double target) const {
  const Measured& worst = *std::ranges::min_element(results_, {}, RatioOf);
  reporter.LowerIsBetter(
      {worst.name, baseline, worst.microseconds.ours, worst.microseconds.baseline, "us", target});
}

Case FamilyCase(std::string name, std::string baseline, double target,
                std::function<Measured(Draw&, int)> measure, int problems) {
  return {std::move(name), [baseline = std::move(baseline), measure = std::move(measure), target,
                            problems](const Reporter& reporter) {
            const Family family(measure, problems);
            family.ReportMean(reporter, baseline, target);
            family.ReportWorst(reporter, baseline, target);
          }};
}

}  // namespace gemmd::bench
