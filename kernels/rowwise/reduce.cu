// Reductions and running sums along rows.
// Work: a team of threads owns a segment of a row. Nothing is atomic, so the bits depend only on
//       the shape and the number of segments.
#include "common/ops/reductions.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/teams.cuh"

namespace gemmd::kernels {
namespace {

template <typename Acc>
constexpr int kRun = kIsComplex<Acc> ? 2 : 8;
template <typename Acc>
using Grid = TeamGrid<kRun<Acc>>;

// Joins a run to `result`, with the reduction as a constant so that the loop has no branches.
template <Reduction kReduction, typename Acc, int N>
__device__ __forceinline__ void JoinRun(Partial<Acc>& result, const Acc (&values)[N], int64_t j,
                                        int count) {
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (n < count) result = result.Joined(kReduction, result.Of(kReduction, values[n], j + n));
  }
}

template <typename Acc>
__global__ void __launch_bounds__(Grid<Acc>::kThreads)
    ReduceKernel(const __grid_constant__ ops::Reduce<Tensor> op, const Grid<Acc> grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](const Segment& segment) {
    auto result = Partial<Acc>::OfNothing(op.reduction);
    grid.ForEachRun(segment, [&](const Run& run, int count) {
      Acc values[kRun<Acc>];
      LoadRun(op.input, run, values);
      WithEnum<Reduction::kSum, Reduction::kAll>(op.reduction, [&]<Reduction kReduction>() {
        JoinRun<kReduction>(result, values, run.j, count);
      });
    });
    result = grid.Join(result, [&](const Partial<Acc>& a, const Partial<Acc>& b) {
      return a.Joined(op.reduction, b);
    });
    if (segment.real && grid.rank() == 0)
      StoreReduced(op, segment.b, segment.i, segment.number, result);
  });
}

template <typename Acc>
__global__ void __launch_bounds__(Grid<Acc>::kThreads)
    RunningSumKernel(const __grid_constant__ ops::RunningSum<Tensor> op, const Grid<Acc> grid) {
  constexpr int N = kRun<Acc>;
  AwaitEarlierKernels();
  grid.ForEach([&](const Segment& segment) {
    Acc carry = {};
    if (segment.real && segment.number > 0)
      carry = Load<Acc>(op.ends, segment.b, segment.i, segment.number - 1);
    // A segment is whole runs, so a run that is cut short ends its row, and reads zeros beyond.
    grid.ForEachRunInStep(segment, [&](const Run& run, int count) {
      Acc values[N] = {};
      if (count > 0) LoadRun(op.input, run, values);
#pragma unroll
      for (int n = 1; n < N; ++n) values[n] = values[n - 1] + values[n];
      Acc total;
      const Acc before = carry + grid.Before(values[N - 1], total);
      carry = carry + total;
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] = before + values[n];
      if (count > 0) StoreRun<kResultTypes<Acc>>(op.output, run, values);
    });
  });
}

}  // namespace

cudaError_t Launch(const ops::Reduce<Tensor>& op, cudaStream_t stream) {
  return WithWideAccumulator(op.accumulator, [&]<typename Acc>() {
    const Grid<Acc> grid(op.input.elements, op.segments());
    return LaunchBlocks<Start::kEarly>(ReduceKernel<Acc>, grid.blocks(), grid.kThreads, stream, op,
                                       grid);
  });
}

cudaError_t Launch(const ops::RunningSum<Tensor>& op, cudaStream_t stream) {
  return WithWideAccumulator(op.accumulator, [&]<typename Acc>() {
    const Grid<Acc> grid(op.input.elements, op.segments());
    return LaunchBlocks<Start::kEarly>(RunningSumKernel<Acc>, grid.blocks(), grid.kThreads, stream,
                                       op, grid);
  });
}

}  // namespace gemmd::kernels
