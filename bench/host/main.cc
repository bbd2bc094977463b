// gemmd-bench-host [CASE...]: the host/* benchmarks. Only host/overhead needs a GPU.
#include "bench/host/cases.h"

int main(int argc, char** argv) {
  namespace bench = gemmd::bench;
  return bench::RunCases(
      argc, argv,
      {{"host/overhead", bench::MeasureOverhead}, {"host/stages", bench::MeasureStages}});
}
