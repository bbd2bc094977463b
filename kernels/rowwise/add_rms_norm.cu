// Residual add and RMS norm.
// Work: a block owns a row and passes over it twice: once for the sum of squares, and once, from
//       cache, to write. A thread reads its own elements before it writes them, so either result
//       may be either input.
#include <cub/block/block_reduce.cuh>

#include "common/ops/element_math.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/runs.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;
constexpr TypeSet kTypes =
    TypesWhere([](DataType type) { return IsWideFloat(type) && type != DataType::kF64; });

using AddRmsNorm = ops::AddRmsNorm<Tensor>;

__device__ __forceinline__ void LoadSum(const AddRmsNorm& op, const Run& run, float (&sum)[kRun]) {
  LoadRun<kTypes>(op.x, run, sum);
  if (!op.residual) return;
  float residual[kRun];
  LoadRun<kTypes>(op.residual, run, residual);
#pragma unroll
  for (int n = 0; n < kRun; ++n) sum[n] = RoundedTo(op.x.type, sum[n] + residual[n]);
}

__global__ void __launch_bounds__(kThreads)
    AddRmsNormKernel(const __grid_constant__ AddRmsNorm op) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float inverse_rms;

  for (int64_t line = blockIdx.x; line < op.x.batch * op.x.rows; line += gridDim.x) {
    int64_t b = line;
    const int64_t i = SplitOff(b, op.x.rows);
    float values[kRun];
    float squares = 0;
    for (int64_t j = threadIdx.x * kRun; j < op.x.cols; j += kThreads * kRun) {
      LoadSum(op, Run{b, i, j}, values);
#pragma unroll
      for (int n = 0; n < kRun; ++n) squares += values[n] * values[n];
    }
    squares = Reduce(storage).Sum(squares);
    if (threadIdx.x == 0) inverse_rms = 1 / sqrtf(squares / op.x.cols + op.epsilon);
    __syncthreads();

    for (int64_t j = threadIdx.x * kRun; j < op.x.cols; j += kThreads * kRun) {
      const Run run{b, i, j};
      float weights[kRun];
      LoadSum(op, run, values);
      if (op.weight) LoadRun<kTypes>(op.weight, run, weights);
      if (op.sum) StoreRun<kTypes>(op.sum, run, values);
#pragma unroll
      for (int n = 0; n < kRun; ++n)
        values[n] = values[n] * inverse_rms * (op.weight ? weights[n] : 1);
      StoreRun<kTypes>(op.output, run, values);
    }
    __syncthreads();
  }
}

}  // namespace

cudaError_t Launch(const AddRmsNorm& op, cudaStream_t stream) {
  return LaunchBlocks(AddRmsNormKernel, op.x.batch * op.x.rows, kThreads, stream, op);
}

}  // namespace gemmd::kernels
