// A case that is a family of problems, drawn from the run's seed, so that no kernel can be fitted
// to its shapes.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <random>
#include <string>
#include <vector>

#include "bench/report.h"
#include "gemmd/recipe.h"

namespace gemmd::bench {

using gemmd::NameOf;

class Draw {
 public:
  Draw() : random_(Seed()) {}

  // Log-uniform.
  double Between(double least, double most);
  int64_t Count(int64_t least, int64_t most);
  // Half are multiples of 128, a quarter multiples of 8, and the rest only even, as FP4 needs.
  int64_t Side(int64_t least, int64_t most);
  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }
  std::vector<int64_t> Permutation(int64_t count);
  bool Heads() { return random_() % 2 == 0; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }

 private:
  std::mt19937 random_;
};

// "f32", or "mxfp8" for a matrix with a recipe.
std::string_view NameOf(DataType type, Recipe recipe);

struct Measured {
  std::string name;
  Pair microseconds;
  std::string kernels;
};

class Family {
 public:
  static constexpr int kProblems = 24;

  // Measures each problem in turn, and prints its times on stderr.
  explicit Family(const std::function<Measured(Draw&, int number)>& measure,
                  int problems = kProblems);

  void ReportMean(const Reporter& reporter, const std::string& baseline, double target) const;
  void ReportWorst(const Reporter& reporter, const std::string& baseline, double target) const;

 private:
  std::vector<Measured> results_;
};

// Reports the geometric mean and the worst, both against `target`.
Case FamilyCase(std::string name, std::string baseline, double target,
                std::function<Measured(Draw&, int number)> measure,
                int problems = Family::kProblems);

}  // namespace gemmd::bench
