// What every benchmark program does alike: choose cases, and print a JSON line for each figure.
// `run-bench` gathers those lines into a table and bench.json.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace gemmd::bench {

// One comparison of gemmd with a baseline that was measured in the same run.
struct Row {
  std::string shape;     // The shape or workload.
  std::string baseline;  // What gemmd is compared with.
  double ours_value = 0;
  double baseline_value = 0;
  std::string unit;
  double target = 0;  // The least acceptable ratio.
};

// Prints the rows of one case on stdout. Their ratio is above 1 when gemmd is better.
class Reporter {
 public:
  explicit Reporter(std::string name) : name_(std::move(name)) {}

  void HigherIsBetter(const Row& row) const { Print(row, row.ours_value / row.baseline_value); }
  void LowerIsBetter(const Row& row) const { Print(row, row.baseline_value / row.ours_value); }

 private:
  void Print(const Row& row, double ratio) const;

  std::string name_;
};

struct Case {
  std::string name;  // Such as "service/latency".
  // Throws a std::exception if it cannot run or a result is wrong.
  std::function<void(const Reporter&)> run;
};

// Runs the cases whose names start with one of the arguments, or all if there are none, and goes
// on after a failure. Returns the exit status: 1 if a case failed.
int RunCases(int argc, char** argv, const std::vector<Case>& cases);

// What families of problems are drawn from: GEMMD_BENCH_SEED, which `run-bench --seed` sets, or 1.
uint32_t Seed();

// Requires at least one value.
double Median(std::vector<double> values);

struct Pair {
  double ours = 0;
  double baseline = 0;
};

// The median of each side over `rounds` measurements. The sides take turns at going first, so that
// clocks and power treat both alike.
Pair Interleave(int rounds, const std::function<double()>& ours,
                const std::function<double()>& baseline);

}  // namespace gemmd::bench
