// The kernel/* cases: what the planner chooses against the best that cuBLAS does.
#include "bench/cublas_baseline.h"
#include "bench/kernels/cases.h"
#include "bench/kernels/device.h"
#include "bench/kernels/workbench.h"

namespace gemmd::bench {
namespace {

using enum DataType;

constexpr double kBf16Tolerance = 0x1p-7;

void MeasureMxDense(const Reporter& reporter) {
  constexpr int64_t kSide = 8192;
  for (const Recipe recipe : {Recipe::kMxfp8, Recipe::kNvfp4}) {
    Workbench bench;
    const View a = bench.Random(Layout::RowMajor(kBF16, kSide, kSide));
    const View b = bench.Random(Layout::ColumnMajor(kBF16, kSide, kSide));
    const View d = bench.Random(Layout::RowMajor(kBF16, kSide, kSide));
    const server::Product product = {
        bench.Quantized(a, recipe, false, true), bench.Quantized(b, recipe, true, true), {.d = d}};
    const int plan = bench.Plan(server::Gemm{{}, {product}});
    bench.Enqueue(plan);
    bench.CheckProduct(product, kBf16Tolerance);

    const CublasBaseline library(bench.TensorOf(a), bench.TensorOf(b), bench.TensorOf(d),
                                 bench.stream());
    const Pair time = Interleave(
        7,
        [&] {
          return 1e6 * SecondsPerLaunch(bench.stream(), 10, [&](int) { bench.Enqueue(plan); });
        },
        [&] {
          return 1e6 * SecondsPerLaunch(bench.stream(), 10, [&](int) {
                   library.Run(bench.TensorOf(a).data, bench.TensorOf(b).data,
                               bench.TensorOf(d).data);
                 });
        });
    reporter.LowerIsBetter({recipe == Recipe::kMxfp8 ? "MXFP8 8192^3" : "NVFP4 8192^3",
                            "cuBLASLt in BF16", time.ours, time.baseline, "us", 0.85});
  }
}

}  // namespace

std::vector<Case> GemmCases() { return {{"kernel/mx_dense", MeasureMxDense}}; }

}  // namespace gemmd::bench
