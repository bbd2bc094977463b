// Copies a matrix to another type and other strides, decoding scales on the way.
// Work: where both sides are contiguous along the same axis, a thread owns some runs of the output.
//       Otherwise a block turns a square tile around in shared memory, so that it reads along the
//       input's contiguous axis and writes along the output's.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/run_grid.cuh"
#include "kernels/elementwise/copy_rows.cuh"
#include "kernels/quantize/aligned_quantize.cuh"

namespace gemmd::kernels {
namespace {

using Convert = ops::Convert<Tensor>;

// Floats, and the integers in which bits move unchanged, may be narrow in memory.
template <typename Acc>
constexpr int kRuns = sizeof(Acc) == 4 ? 2 : 1;

template <typename Acc, int N = kRunLength<Acc>, int R = kRuns<Acc>>
__global__ void __launch_bounds__(RunGrid<N>::kThreads)
    ConvertKernel(const __grid_constant__ Convert op, const RunGrid<N, R> grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](const Run& run) {
    Acc values[R][N];
    LoadRuns(op.input, run, values);
    if (op.conjugate) ForEachElement(values, [](Acc& x, int, int) { x = Conjugate(x); });
    StoreRuns(op.output, run, values);
  });
}

template <typename Acc>
cudaError_t LaunchRuns(const Convert& op, cudaStream_t stream) {
  const RunGrid<kRunLength<Acc>, kRuns<Acc>> grid(op.output);
  return LaunchBlocks<Start::kEarly>(ConvertKernel<Acc>, grid.blocks(), grid.kThreads, stream, op,
                                     grid);
}

template <typename Acc>
struct Square {
  static constexpr int kRun = kRunLength<Acc>;
  static constexpr int kSide = sizeof(Acc) == 4 ? 64 : 32;
  static constexpr int kGap = kSide / kRuns<Acc>;
  static constexpr int kThreads = kSide * kGap / kRun;
};

// `op.input` arrives transposed, so its rows are the output's columns.
template <typename Acc, typename S = Square<Acc>>
__global__ void __launch_bounds__(S::kThreads)
    TransposeKernel(const __grid_constant__ Convert op, int64_t blocks, int input_step,
                    int output_step) {
  __shared__ Acc tile[S::kSide][S::kSide + 1];
  const int i = threadIdx.x / (S::kGap / S::kRun), lane = threadIdx.x % (S::kGap / S::kRun);
  const int from = FirstColumnOf<S::kRun>(lane, input_step);
  const int to = FirstColumnOf<S::kRun>(lane, output_step);
  AwaitEarlierKernels();
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t b = block;
    const int64_t first_col = SplitOff(b, CeilDiv(op.output.cols, S::kSide)) * S::kSide;
    const int64_t first_row = SplitOff(b, CeilDiv(op.output.rows, S::kSide)) * S::kSide;
    const Run in = {b, first_col + i, first_row + from, input_step, S::kGap};
    const Run out = {b, first_row + i, first_col + to, output_step, S::kGap};
    Acc values[kRuns<Acc>][S::kRun];
    LoadRuns(op.input, in, values);
    ForEachElement(values, [&](Acc x, int r, int n) { tile[from + in.Offset(r, n)][i] = x; });
    __syncthreads();
    ForEachElement(values, [&](Acc& x, int r, int n) {
      x = tile[i][to + out.Offset(r, n)];
      if (op.conjugate) x = Conjugate(x);
    });
    StoreRuns(op.output, out, values);
    __syncthreads();
  }
}

template <typename Acc>
cudaError_t LaunchTranspose(Convert op, cudaStream_t stream) {
  using S = Square<Acc>;
  op.input = Transposed(op.input);
  const Tensor& output = op.output;
  const int64_t blocks =
      output.batch * CeilDiv(output.rows, S::kSide) * CeilDiv(output.cols, S::kSide);
  constexpr int kLanes = S::kGap / S::kRun;
  return LaunchBlocks<Start::kEarly>(
      TransposeKernel<Acc>, blocks, S::kThreads, stream, op, blocks,
      op.input.quantized() ? 1 : StepFor<S::kRun>(op.input.elements, kLanes),
      StepFor<S::kRun>(output, kLanes));
}

}  // namespace

cudaError_t Launch(const Convert& given, cudaStream_t stream) {
  Convert op = given;
  const DataType accumulator = PrepareConvert(op);
  if (!op.output.RunsAlongRows()) op = {Transposed(op.input), Transposed(op.output), op.conjugate};

  const Tensor& input = op.input.elements;
  if (input.row_stride == 1 && input.col_stride > 1 && input.rows >= 8 && input.cols >= 8) {
    return WithAccumulator(accumulator,
                           [&]<typename Acc>() { return LaunchTranspose<Acc>(op, stream); });
  }
  if (const auto result = TryAlignedDequantize(op, stream)) return *result;
  if (const auto result = TryCopyRows(op, stream)) return *result;
  if (!op.input.quantized()) op = WithRowsJoined(op.output, op);
  return WithAccumulator(accumulator, [&]<typename Acc>() { return LaunchRuns<Acc>(op, stream); });
}

}  // namespace gemmd::kernels
