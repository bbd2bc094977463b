// Copies a matrix to another type and other strides, decoding scales on the way.
// Work: where both sides are contiguous along the same axis, a thread owns some runs of the output.
//       Otherwise a block turns a square tile around in shared memory, so that it reads along the
//       input's contiguous axis and writes along the output's.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/run_grid.cuh"
#include "kernels/elementwise/copy_rows.cuh"
#include "kernels/quantize/contiguous.cuh"

namespace gemmd::kernels {
namespace {

using Convert = ops::Convert<Tensor>;

// The common floats, and the integers in which they and bytes move unchanged.
template <typename Acc>
constexpr TypeSet kCommon = std::is_integral_v<Acc> ? TypesWhere([](DataType type) {
  return type == OpaqueType(BitsOf(type)) && BitsOf(type) >= 8 && BitsOf(type) <= 32;
})
                                                    : kCommonFloats | TypesWhere(IsFp8);

template <typename Acc, int N, int R>
__global__ void __launch_bounds__(RunGrid<N>::kThreads)
    ConvertKernel(const __grid_constant__ Convert op, const RunGrid<N, R> grid) {
  constexpr TypeSet kTypes = R > 1 ? kCommon<Acc> : ~TypeSet{0};
  AwaitEarlierKernels();
  grid.ForEach([&](const Run& run) {
    Acc values[R][N];
    LoadRuns<kTypes>(op.input, run, values);
    if (op.conjugate) ForEachElement(values, [](Acc& x, int, int) { x = Conjugate(x); });
    StoreRuns<kTypes>(op.output, run, values);
  });
}

// A thread's runs lie along a row of the tile. Single elements lie down a column instead, so that
// neighbouring threads still touch neighbouring addresses.
template <typename Acc, int N, int R>
struct Square {
  static constexpr int kSide = sizeof(Acc) == 4 ? 64 : 32;
  static constexpr int kGap = kSide / R;
  static constexpr int kThreads = kSide * kGap / N;

  __device__ static int line() { return N > 1 ? threadIdx.x / (kGap / N) : threadIdx.x % kSide; }
  __device__ static int first() {
    return N > 1 ? threadIdx.x % (kGap / N) * N : threadIdx.x / kSide;
  }
};

// Both matrices arrive with the threads' runs along their rows, so the one's rows are the other's
// columns.
template <typename Acc, int N, int R, typename S = Square<Acc, N, R>>
__global__ void __launch_bounds__(S::kThreads)
    TransposeKernel(const __grid_constant__ Convert op, int64_t blocks) {
  constexpr TypeSet kTypes = R > 1 ? kCommon<Acc> : ~TypeSet{0};
  __shared__ Acc tile[S::kSide][S::kSide + 1];
  const int i = S::line(), j = S::first();
  AwaitEarlierKernels();
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t b = block;
    const int64_t left = SplitOff(b, CeilDiv(op.output.cols, S::kSide)) * S::kSide;
    const int64_t top = SplitOff(b, CeilDiv(op.output.rows, S::kSide)) * S::kSide;
    Acc values[R][N];
    LoadRuns<kTypes>(op.input, Run{b, left + i, top + j, 1, S::kGap}, values);
    ForEachElement(values, [&](Acc x, int r, int n) { tile[j + r * S::kGap + n][i] = x; });
    __syncthreads();
    ForEachElement(values, [&](Acc& x, int r, int n) {
      x = tile[i][j + r * S::kGap + n];
      if (op.conjugate) x = Conjugate(x);
    });
    StoreRuns<kTypes>(op.output, Run{b, top + i, left + j, 1, S::kGap}, values);
    __syncthreads();
  }
}

template <typename Acc, int N, int R>
cudaError_t LaunchForm(Convert op, bool turns, cudaStream_t stream) {
  if (!turns) return RunGrid<N, R>(op.output).Launch(ConvertKernel<Acc, N, R>, stream, op);
  using S = Square<Acc, N, R>;
  if (N > 1) op.input = Transposed(op.input);
  if (N == 1) op.output = Transposed(op.output);
  const Tensor& output = op.output;
  const int64_t blocks =
      output.batch * CeilDiv(output.rows, S::kSide) * CeilDiv(output.cols, S::kSide);
  return LaunchBlocks<Start::kEarly>(TransposeKernel<Acc, N, R>, blocks, S::kThreads, stream, op,
                                     blocks);
}

template <typename Acc>
cudaError_t LaunchIn(const Convert& op, bool turns, cudaStream_t stream) {
  if constexpr (sizeof(Acc) == 4) {
    const Tensor& input = op.input.elements;
    if (!op.input.quantized() && AreAllIn<kCommon<Acc>>({input, op.output})) {
      return WithRunsFor<16>({turns ? Transposed(input) : input, op.output}, [&]<int N, int R>() {
        return LaunchForm<Acc, N, R>(op, turns, stream);
      });
    }
  }
  return LaunchForm<Acc, kRunLength<Acc>, 1>(op, turns, stream);
}

}  // namespace

cudaError_t Launch(const Convert& given, cudaStream_t stream) {
  Convert op = given;
  const DataType accumulator = PrepareConvert(op);
  if (!op.output.RunsAlongRows()) op = {Transposed(op.input), Transposed(op.output), op.conjugate};

  const Tensor& input = op.input.elements;
  const bool turns =
      input.row_stride == 1 && input.col_stride > 1 && input.rows >= 8 && input.cols >= 8;
  if (!turns) {
    if (const auto result = TryContiguousDequantize(op, stream)) return *result;
    if (const auto result = TryCopyRows(op, stream)) return *result;
    if (!op.input.quantized()) op = WithRowsJoined(op.output, op);
  }
  return WithAccumulator(accumulator,
                         [&]<typename Acc>() { return LaunchIn<Acc>(op, turns, stream); });
}

}  // namespace gemmd::kernels
