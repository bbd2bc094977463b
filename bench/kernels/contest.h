// What the planner chooses for a product, against the best that the library does.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "bench/kernels/workbench.h"
#include "bench/report.h"

namespace gemmd::bench {

// One way to do the work: it enqueues all of it.
struct Runner {
  std::string name;
  std::function<void()> run;
};

struct Outcome {
  Pair microseconds;
  std::string library;  // The fastest of its ways.
};

// Times `ours` and the fastest of `library` in turns, each for about `seconds` a round.
Outcome Race(cudaStream_t stream, const std::function<void()>& ours,
             std::span<const Runner> library, double seconds = 0.02);

struct Problem {
  Layout a;
  Layout b;
  Layout d;
  Recipe a_recipe = Recipe::kNone;
  Recipe b_recipe = Recipe::kNone;
  bool swizzled = false;
  // Whether the lines of a recipe run across k, rather than along it.
  bool a_across_k = false;
  bool b_across_k = false;
  bool bias = false;
  Activation activation = Activation::kNone;
  // When set, the library gets the plain product of aligned matrices of this type instead.
  std::optional<DataType> library;
  Precision precision = Precision::kFull;
  double seconds = 0.02;
  // Whether both sides are replayed from CUDA graphs. Otherwise the host sets the pace of any
  // kernel under 10 us.
  bool captured = false;
};

// m x k by k x n, with both operands contiguous along k.
Problem ProblemOf(DataType operands, DataType result, int64_t m, int64_t n, int64_t k);

struct ProductOutcome : Outcome {
  Pair errors;          // Relative, in the Frobenius norm.
  std::string kernels;  // Ours.
};

// Runs both on enough copies of the operands to outgrow the L2 cache, and checks both results.
ProductOutcome Contest(const Problem& problem);

}  // namespace gemmd::bench
