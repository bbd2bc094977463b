// Copies a matrix to another type and other strides, decoding scales on the way.
// Work: where both sides are contiguous along the same axis, a thread owns one run of the output.
//       Otherwise a block turns a square tile around in shared memory, so that it reads along the
//       input's contiguous axis and writes along the output's.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/runs.cuh"
#include "kernels/elementwise/copy_rows.cuh"
#include "kernels/quantize/aligned_quantize.cuh"

namespace gemmd::kernels {
namespace {

using Convert = ops::Convert<Tensor>;

template <typename Acc, int N>
__global__ void __launch_bounds__(RunGrid<N>::kThreads)
    ConvertKernel(const __grid_constant__ Convert op, const RunGrid<N> grid) {
  grid.ForEach([&](const Run& run) {
    Acc values[N];
    LoadRun(op.input, run, values);
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = op.conjugate ? Conjugate(values[n]) : values[n];
    StoreRun(op.output, run, values);
  });
}

template <typename Acc, int N>
cudaError_t LaunchRuns(const Convert& op, cudaStream_t stream) {
  const RunGrid<N> grid(op.output);
  return LaunchBlocks(ConvertKernel<Acc, N>, grid.blocks(), grid.kThreads, stream, op, grid);
}

template <typename Acc>
struct Square {
  static constexpr int kRun = kRunLength<Acc>;
  static constexpr int kSide = sizeof(Acc) == 4 ? 64 : 32;
  static constexpr int kThreads = kSide * kSide / kRun;
};

// `op.input` arrives transposed, so its rows are the output's columns.
template <typename Acc, typename S = Square<Acc>>
__global__ void __launch_bounds__(S::kThreads)
    TransposeKernel(const __grid_constant__ Convert op, int64_t blocks) {
  __shared__ Acc tile[S::kSide][S::kSide + 1];
  const int i = threadIdx.x / (S::kSide / S::kRun);
  const int j = threadIdx.x % (S::kSide / S::kRun) * S::kRun;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t b = block;
    const int64_t first_col = SplitOff(b, CeilDiv(op.output.cols, S::kSide)) * S::kSide;
    const int64_t first_row = SplitOff(b, CeilDiv(op.output.rows, S::kSide)) * S::kSide;
    Acc values[S::kRun];
    LoadRun(op.input, Run{b, first_col + i, first_row + j}, values);
#pragma unroll
    for (int n = 0; n < S::kRun; ++n) tile[j + n][i] = values[n];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < S::kRun; ++n) {
      values[n] = op.conjugate ? Conjugate(tile[i][j + n]) : tile[i][j + n];
    }
    StoreRun(op.output, Run{b, first_row + i, first_col + j}, values);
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
  return LaunchBlocks(TransposeKernel<Acc>, blocks, S::kThreads, stream, op, blocks);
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
  return WithAccumulator(
      accumulator, [&]<typename Acc>() { return LaunchRuns<Acc, kRunLength<Acc>>(op, stream); });
}

}  // namespace gemmd::kernels
