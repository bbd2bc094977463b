// Amax and Quantize.
// Work: a block owns 32 lines x 128 elements, and a thread 16 elements of one line, which it reads
//       once and keeps in registers while the threads under one scale agree on their largest
//       magnitude through shared memory. Neighbouring threads follow the input's contiguous axis.
// The grid of Quantize also covers the padding of the scale array, which it zeroes.
#include "common/ops/scale_math.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/runs.cuh"
#include "kernels/quantize/contiguous.cuh"
#include "kernels/quantize/lines.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kRun = 16;
constexpr int kLines = 32;
constexpr int kDepth = 128;
constexpr int kRunsAcross = kDepth / kRun;
constexpr int kThreads = kLines * kRunsAcross;

struct Tiles {
  int64_t batch;
  int64_t down;
  int64_t across;
  bool lines_adjacent;

  Tiles(const Tensor& input, int64_t lines, int64_t depth, int64_t block_depth)
      : batch(input.batch),
        down(CeilDiv(lines, kLines)),
        across(CeilDiv(depth, block_depth)),
        lines_adjacent(!input.RunsAlongRows()) {}

  __host__ __device__ int64_t blocks() const { return batch * down * across; }
  __device__ int line() const {
    return lines_adjacent ? threadIdx.x % kLines : threadIdx.x / kRunsAcross;
  }
  __device__ int run() const {
    return lines_adjacent ? threadIdx.x / kLines : threadIdx.x % kRunsAcross;
  }

  __device__ Run RunIn(int64_t block, int64_t block_depth) const {
    const int64_t j = SplitOff(block, across) * block_depth + run() * kRun;
    const int64_t i = SplitOff(block, down) * kLines + line();
    return {block, i, j};
  }
};

// A block walks `block_depth` elements of its lines, all under the same scales, before it reports.
__global__ void __launch_bounds__(kThreads)
    AmaxKernel(const __grid_constant__ ops::Amax<Tensor> op, const Tiles tiles, int block_depth) {
  __shared__ float largest[kRunsAcross][kLines];
  for (int64_t block = blockIdx.x; block < tiles.blocks(); block += gridDim.x) {
    const Run first = tiles.RunIn(block, block_depth);
    float amax = 0;
    for (int64_t j = first.j; j < first.j + block_depth && j < op.input.cols; j += kDepth) {
      float values[kRun];
      LoadRun(op.input, Run{first.b, first.i, j}, values);
      amax = fmaxf(amax, LargestMagnitude(values));
    }
    largest[tiles.run()][tiles.line()] = amax;
    __syncthreads();
    if (threadIdx.x < kLines) {
      // Magnitudes order as their bits do.
      uint32_t bits = 0;
      for (const auto& row : largest) bits = max(bits, __float_as_uint(row[threadIdx.x]));
      const bool per_line = op.recipe == Recipe::kPerLine;
      if (!per_line) bits = __reduce_max_sync(kAllLanes, bits);
      const int64_t line = first.i - tiles.line() + threadIdx.x;
      if (bits != 0 && (per_line || threadIdx.x == 0)) {
        float& target = FloatAt(op.output, first.b, line >> LineShift(op.recipe),
                                first.j >> DepthShift(op.recipe));
        atomicMax(reinterpret_cast<uint32_t*>(&target), bits);
      }
    }
    __syncthreads();
  }
}

// Both matrices arrive as lines x depth.
__global__ void __launch_bounds__(kThreads)
    QuantizeKernel(const __grid_constant__ ops::Quantize<Tensor> op, const Tiles tiles,
                   const ScaleShape real) {
  __shared__ float largest[kLines][kRunsAcross + 1];
  const ScaledTensor& output = op.output;
  const int depth_shift = DepthShift(output.recipe);

  for (int64_t block = blockIdx.x; block < tiles.blocks(); block += gridDim.x) {
    const Run run = tiles.RunIn(block, kDepth);
    float values[kRun];
    LoadRun(op.input, run, values);

    float amax = LargestMagnitude(values);
    if (!HasWideBlocks(output.recipe)) {
      if (block != blockIdx.x) __syncthreads();
      largest[tiles.line()][tiles.run()] = amax;
      __syncthreads();
      for (int other = 1; other < (1 << depth_shift) / kRun; ++other) {
        amax = fmaxf(amax, largest[tiles.line()][tiles.run() ^ other]);
      }
    }

    const float factor = SettleScale(op, real, {op, run.b}, run.b, run.i, run.j, amax);
    if (output.multiplier && run.i == 0 && run.j == 0) {
      FloatAt(output.multiplier, run.b) = ChooseMultiplier(op, run.b);
    }

#pragma unroll
    for (int n = 0; n < kRun; ++n) values[n] *= factor;
    if (output.elements.type == DataType::kI8) {
#pragma unroll
      for (int n = 0; n < kRun; ++n) values[n] = NearestInt8(values[n]);
    }
    StoreRun<kQuantizedTypes>(output.elements, run, values);
  }
}

// How far along an axis of the data the grid must reach to meet the last of `scales` scales.
int64_t Reach(int64_t extent, int64_t scales, int shift) {
  return std::max({extent, scales > 1 ? ((scales - 1) << shift) + 1 : 0, int64_t{1}});
}

// With both matrices as lines x depth.
ops::Quantize<Tensor> InLines(ops::Quantize<Tensor> op) {
  if (op.output.columnwise) {
    op.input = Transposed(op.input);
    op.output = Transposed(op.output);
  }
  return op;
}

}  // namespace

cudaError_t Launch(const ops::Amax<Tensor>& given, cudaStream_t stream) {
  ops::Amax<Tensor> op = given;
  if (op.recipe == Recipe::kPerTensor && !op.input.RunsAlongRows()) op.input = Transposed(op.input);
  if (const cudaError_t error = cudaMemsetAsync(op.output.data, 0, op.output.SpanBytes(), stream)) {
    return error;
  }
  if (const auto result = TryContiguousAmax(op, stream)) return *result;
  const int block_depth = op.recipe == Recipe::kBlock2d ? kDepth : 8 * kDepth;
  const Tiles tiles(op.input, op.input.rows, op.input.cols, block_depth);
  return LaunchBlocks(AmaxKernel, tiles.blocks(), kThreads, stream, op, tiles, block_depth);
}

bool QuantizeTakes(const ops::Quantize<Tensor>& given) {
  const ops::Quantize<Tensor> op = InLines(given);
  const Recipe recipe = op.output.recipe;
  return !FindsWideAmax(op) || (recipe == Recipe::kPerLine && HoldsLines(op)) ||
         (recipe == Recipe::kBlock2d && IsContiguous(op));
}

cudaError_t Launch(const ops::Quantize<Tensor>& given, cudaStream_t stream) {
  if (!QuantizeTakes(given)) return cudaErrorInvalidValue;
  const ops::Quantize<Tensor> op = InLines(given);
  const Recipe recipe = op.output.recipe;
  if (recipe == Recipe::kPerLine && FindsWideAmax(op)) return QuantizeLines(op, stream);
  const int64_t lines = Reach(op.input.rows, op.output.scales.rows, LineShift(recipe));
  const int64_t depth = Reach(op.input.cols, op.output.scales.cols, DepthShift(recipe));
  if (IsContiguous(op)) return ContiguousQuantize(op, lines, depth, stream);
  const Tiles tiles(op.input, lines, depth, kDepth);
  return LaunchBlocks(QuantizeKernel, tiles.blocks(), kThreads, stream, op, tiles,
                      ScaleShapeOf(recipe, op.input.rows, op.input.cols));
}

}  // namespace gemmd::kernels
