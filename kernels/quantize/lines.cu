// Work: a team of threads owns a line, and keeps it while they agree on its largest magnitude.
#include "common/ops/scale_math.h"
#include "kernels/device/teams.cuh"
#include "kernels/quantize/lines.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kEach = 32;
constexpr TypeSet kBytes = kQuantizedTypes & kTypesOfWidth<8>;

template <int N, int R>
__global__ void __launch_bounds__(TeamGrid<N>::kMostThreads)
    QuantizeLinesKernel(const __grid_constant__ ops::Quantize<Tensor> given,
                        const TeamGrid<N, R> grid) {
  ops::Quantize<Tensor> op = given;
  op.output.recipe = Recipe::kPerLine;  // So it is, and now the compiler knows.
  AwaitEarlierKernels();
  const Segment line = grid.segment();
  float values[R][N];
  auto load = [&](const Run& run) { LoadRuns<kCommonFloats>(op.input, run, values); };
  float amax = 0;
  grid.Pass(line, /*first=*/true, load, [&](const Run&, int) {
    ForEachElement(values, [&](float x, int, int) { amax = fmaxf(amax, fabsf(x)); });
  });
  amax = grid.Join(amax, [](float a, float b) { return fmaxf(a, b); });

  grid.Pass(line, /*first=*/false, load, [&](const Run& run, int) {
    const float factor =
        SettleScale(op, {op.input.rows, 1}, {op, run.b}, run.b, run.i, run.j, amax);
    ForEachElement(values, [&](float& x, int, int) { x *= factor; });
    if (op.output.elements.type == DataType::kI8)
      ForEachElement(values, [](float& x, int, int) { x = NearestInt8(x); });
    StoreRuns<kBytes>(op.output.elements, run, values);
  });
}

}  // namespace

bool HoldsLines(const ops::Quantize<Tensor>& op) {
  const Tensor& input = op.input;
  const Tensor& output = op.output.elements;
  return AreAllIn<kCommonFloats>({input}) && AreAllIn<kBytes>({output}) && !input.empty() &&
         input.col_stride == 1 && output.col_stride == 1 && !ops::WalksAcrossRows(input) &&
         input.cols <= TeamGrid<kEach>::kMostHeld && op.output.scales.rows == input.rows &&
         op.output.scales.cols == 1;
}

cudaError_t QuantizeLines(const ops::Quantize<Tensor>& op, cudaStream_t stream) {
  return WithRunsOrPairsFor<kEach>({op.input, op.output.elements}, [&]<int N, int R>() {
    return TeamGrid<N, R>(op.input, 1, /*turns=*/1).Launch(QuantizeLinesKernel<N, R>, stream, op);
  });
}

}  // namespace gemmd::kernels
