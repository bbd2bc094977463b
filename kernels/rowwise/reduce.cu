// Reductions and running sums along rows.
// Work: a team of threads owns a segment of a row. Nothing is atomic, so the bits depend only on
//       the shape, the alignment and the number of segments.
#include "common/ops/reductions.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/teams.cuh"

namespace gemmd::kernels {
namespace {

template <typename Acc>
constexpr int kRun = kIsComplex<Acc> ? 2 : 8;

// Joins a turn's elements to `result`, with the reduction as a constant so that the loops have no
// branches.
template <Reduction kReduction, typename Acc, typename Value, int R, int N>
__device__ __forceinline__ void JoinTurn(Partial<Acc>& result, Value (&values)[R][N],
                                         const Run& run, int left) {
  using Part = Partial<Acc>;
  constexpr bool kLargest = kReduction == Reduction::kMaximum;
  if constexpr (!kIsComplex<Acc> && (kLargest || kReduction == Reduction::kMinimum)) {
    // Columns rise, so only a better number wins, or the first NaN.
    Value best = values[0][0];
    int place = 0;
    Pad(values, run, left, best);
    ForEachElement(values, [&](Value x, int r, int n) {
      const bool no_better =
          kLargest ? AsNumber(x) <= AsNumber(best) : AsNumber(x) >= AsNumber(best);
      if (!no_better && best == best) best = x, place = r * N + n;
    });
    result = result.Joined(kReduction, {Acc(best), run.j + run.Offset(place / N, place % N)});
  } else {
    Pad(values, run, left, Value(Part::OfNothing(kReduction).value));
    ForEachElement(values, [&](Value x, int, int) {
      result = result.Joined(kReduction, Part::Of(kReduction, Acc(x), 0));
    });
  }
}

// Elements are loaded as `Value`, which holds them exactly.
template <typename Acc, typename Value, int N, int R>
__global__ void __launch_bounds__(TeamGrid<N>::kMostThreads)
    ReduceKernel(const __grid_constant__ ops::Reduce<Tensor> op, const TeamGrid<N, R> grid) {
  AwaitEarlierKernels();
  const Segment segment = grid.segment();
  auto result = Partial<Acc>::OfNothing(op.reduction);
  grid.ForEachTurn(segment, [&](const Run& run, int left) {
    Value values[R][N];
    LoadRuns<kCommonFloats>(op.input, run, values);
    WithEnum<Reduction::kSum, Reduction::kAll>(op.reduction, [&]<Reduction kReduction>() {
      JoinTurn<kReduction>(result, values, run, left);
    });
  });
  result = grid.Join(result, [&](const Partial<Acc>& a, const Partial<Acc>& b) {
    return a.Joined(op.reduction, b);
  });
  if (segment.real && grid.rank() == 0)
    StoreReduced(op, segment.b, segment.i, segment.number, result);
}

template <typename Acc, typename Value, int N, int R>
cudaError_t LaunchReduce(const ops::Reduce<Tensor>& op, cudaStream_t stream) {
  return TeamGrid<N, R>(op.input.elements, op.segments(), /*turns=*/4)
      .Launch(ReduceKernel<Acc, Value, N, R>, stream, op);
}

template <typename Acc, int N = kRun<Acc>>
__global__ void __launch_bounds__(TeamGrid<N>::kMostThreads)
    RunningSumKernel(const __grid_constant__ ops::RunningSum<Tensor> op, const TeamGrid<N> grid) {
  AwaitEarlierKernels();
  const Segment segment = grid.segment();
  Acc carry = {};
  if (segment.real && segment.number > 0)
    carry = Load<Acc>(op.ends, segment.b, segment.i, segment.number - 1);
  // A segment is whole runs, so a run that is cut short ends its row, and reads zeros beyond.
  grid.ForEachTurnInStep(segment, [&](const Run& run, int left) {
    if (left > 0 && grid.rank() == 0)
      Prefetch(op.input.elements, run.b, run.i, run[1].j, std::min(run[2].j, segment.end));
    Acc values[N] = {};
    if (left > 0) LoadRun(op.input, run, values);
#pragma unroll
    for (int n = 1; n < N; ++n) values[n] = values[n - 1] + values[n];
    Acc total;
    const Acc before = carry + grid.Before(values[N - 1], total);
    carry = carry + total;
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = before + values[n];
    if (left > 0) StoreRun<kResultTypes<Acc>>(op.output, run, values);
  });
}

}  // namespace

cudaError_t Launch(const ops::Reduce<Tensor>& op, cudaStream_t stream) {
  if (op.accumulator == DataType::kF64 && AreAllIn<kCommonFloats>({op.input.elements})) {
    return WithRunsFor<32>({op.input.elements}, [&]<int N, int R>() {
      return LaunchReduce<double, float, N, R>(op, stream);
    });
  }
  return WithWideAccumulator(op.accumulator, [&]<typename Acc>() {
    return LaunchReduce<Acc, Acc, kRun<Acc>, 1>(op, stream);
  });
}

cudaError_t Launch(const ops::RunningSum<Tensor>& op, cudaStream_t stream) {
  return WithWideAccumulator(op.accumulator, [&]<typename Acc>() {
    // Up to a warp, a larger team reads longer stretches and needs no barrier.
    const int turns = std::clamp<int64_t>(op.input.elements.cols / (32 * kRun<Acc>), 1, 8);
    return TeamGrid<kRun<Acc>>(op.input.elements, op.segments(), turns)
        .Launch(RunningSumKernel<Acc>, stream, op);
  });
}

}  // namespace gemmd::kernels
