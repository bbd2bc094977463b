// gemmd-bench-kernels [CASE...]: the kernel/* and scales/* benchmarks, in process.
#include "bench/kernels/cases.h"

int main(int argc, char** argv) {
  std::vector<gemmd::bench::Case> cases = gemmd::bench::ScaleCases();
  for (auto& one : gemmd::bench::GemmCases()) cases.push_back(std::move(one));
  return gemmd::bench::RunCases(argc, argv, cases);
}
