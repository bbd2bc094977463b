// gemmd-bench-kernels [CASE...]: the kernel/* and scales/* benchmarks, in process.
#include "bench/kernels/cases.h"

int main(int argc, char** argv) {
  namespace bench = gemmd::bench;
  std::vector<bench::Case> cases;
  for (const auto subject : {bench::ScaleCases, bench::LargeProductCases, bench::SmallProductCases,
                             bench::ExpertCases, bench::SweepCases, bench::FormatCases,
                             bench::NarrowExpertCases, bench::PassCases, bench::SearchCases}) {
    for (bench::Case& one : subject()) cases.push_back(std::move(one));
  }
  return bench::RunCases(argc, argv, cases);
}
