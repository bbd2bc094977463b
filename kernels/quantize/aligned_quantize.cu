// Work: a thread owns the same run of columns in several rows, and asks for all of them before it
//       uses any. The lanes that share a scale are neighbours, and agree on it by shuffles.
#include "common/ops/scale_math.h"
#include "kernels/device/runs.cuh"
#include "kernels/quantize/aligned_quantize.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kThreads = 256;

// A block covers kLanes * kRun columns of kRows * (kThreads / kLanes) rows.
template <int kRunLength, int kLanesAcross, int kRowsEach>
struct Patch {
  static constexpr int kRun = kRunLength;
  static constexpr int kRows = kRowsEach;
  static constexpr int kRowStep = kThreads / kLanesAcross;

  int64_t down;
  int64_t across;
  int64_t blocks;

  Patch(int64_t batch, int64_t rows, int64_t cols)
      : down(CeilDiv(rows, kRows * kRowStep)),
        across(CeilDiv(cols, kLanesAcross * kRun)),
        blocks(batch * down * across) {}

  __device__ Run FirstRun(int64_t block) const {
    const int64_t j = (SplitOff(block, across) * kLanesAcross + threadIdx.x % kLanesAcross) * kRun;
    const int64_t i = SplitOff(block, down) * (kRows * kRowStep) + threadIdx.x / kLanesAcross;
    return {block, i, j};
  }
};
using QuantizePatch = Patch<16, 8, 4>;
using DequantizePatch = Patch<8, 32, 8>;

// A thread's runs in one tensor.
template <DataType kType, typename P>
class Runs {
 public:
  using Bits = Vector<BitsOf(kType), P::kRun>;

  __device__ Runs(const Tensor& tensor, const Run& first)
      : first_(static_cast<char*>(tensor.data) +
               tensor.Index(first.b, first.i, first.j) * BitsOf(kType) / 8),
        step_(tensor.row_stride * (P::kRowStep * BitsOf(kType) / 8)) {}

  __device__ Bits* operator[](int row) const {
    return reinterpret_cast<Bits*>(first_ + row * step_);
  }

 private:
  char* first_;
  int64_t step_;
};

// How many of a thread's runs lie inside `layout`.
template <typename P>
__device__ __forceinline__ int RowsInside(const Layout& layout, const Run& first) {
  const int64_t left = layout.rows - first.i;
  if (first.j >= layout.cols || left <= 0) return 0;
  return left >= P::kRows * P::kRowStep ? P::kRows
                                        : (static_cast<int>(left) + P::kRowStep - 1) / P::kRowStep;
}

template <DataType kType, int N>
__device__ __forceinline__ void DecodeRun(const Vector<BitsOf(kType), N>& bits,
                                          float (&values)[N]) {
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    if constexpr (IsFp8(kType)) {
      const float2 pair = __half22float2(
          __nv_cvt_fp8x2_to_halfraw2(reinterpret_cast<const uint16_t*>(bits.raw)[n / 2],
                                     kType == DataType::kF8E4M3 ? __NV_E4M3 : __NV_E5M2));
      values[n] = pair.x;
      values[n + 1] = pair.y;
    } else {
      values[n] = Decode<float, kType>(LoadRaw<BitsOf(kType)>(bits.raw, n));
      values[n + 1] = Decode<float, kType>(LoadRaw<BitsOf(kType)>(bits.raw, n + 1));
    }
  }
}

template <DataType kFrom, DataType kTo, typename P = QuantizePatch>
__global__ void __launch_bounds__(kThreads, kFrom == DataType::kF32 ? 2 : 3)
    AlignedQuantizeKernel(const __grid_constant__ ops::Quantize<Tensor> op, const P patch,
                          const ScaleShape real) {
  const Recipe recipe = op.output.recipe;
  const int lanes_under_scale = HasWideBlocks(recipe) ? 1 : (1 << DepthShift(recipe)) / P::kRun;
  for (int64_t block = blockIdx.x; block < patch.blocks; block += gridDim.x) {
    const Run first = patch.FirstRun(block);
    const int rows = RowsInside<P>(op.input, first);
    const Runs<kFrom, P> from(op.input, first);
    const Runs<kTo, P> to(op.output.elements, first);
    typename Runs<kFrom, P>::Bits bits[P::kRows] = {};
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      if (r < rows) bits[r].Copy(&bits[r], from[r]);
    }
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      float values[P::kRun];
      DecodeRun<kFrom>(bits[r], values);
      float amax = LargestMagnitude(values);
#pragma unroll
      for (int lanes = 1; lanes < 8; lanes *= 2) {
        if (lanes < lanes_under_scale) amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
      }
      const float factor = SettleScale(op, real, first.b, first.i + r * P::kRowStep, first.j, amax);
#pragma unroll
      for (int n = 0; n < P::kRun; ++n) values[n] *= factor;
      const auto encoded = EncodeRun<kTo>(values);
      if (r < rows) encoded.Copy(to[r], &encoded);
    }
    if (op.output.multiplier && first.i == 0 && first.j == 0)
      FloatAt(op.output.multiplier, first.b) = ChooseMultiplier(op, first.b);
  }
}

template <DataType kFrom, DataType kTo, typename P = DequantizePatch>
__global__ void __launch_bounds__(kThreads, 4)
    AlignedDequantizeKernel(const __grid_constant__ ops::Convert<Tensor> op, const P patch) {
  for (int64_t block = blockIdx.x; block < patch.blocks; block += gridDim.x) {
    const Run first = patch.FirstRun(block);
    const int rows = RowsInside<P>(op.output, first);
    const Runs<kFrom, P> from(op.input.elements, first);
    const Runs<kTo, P> to(op.output, first);
    typename Runs<kFrom, P>::Bits bits[P::kRows] = {};
    uint32_t scales[P::kRows] = {};
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      if (r >= rows) continue;
      bits[r].Copy(&bits[r], from[r]);
      scales[r] = ScaleBitsOf(op.input, first.b, first.i + r * P::kRowStep, first.j);
    }
    const float multiplier = MultiplierOf(op.input, first.b);
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      const float scale = DecodeScale(op.input.recipe, scales[r]);
      float values[P::kRun];
      DecodeRun<kFrom>(bits[r], values);
#pragma unroll
      for (int n = 0; n < P::kRun; ++n) values[n] = values[n] * scale * multiplier;
      const auto encoded = EncodeRun<kTo>(values);
      if (r < rows) encoded.Copy(to[r], &encoded);
    }
  }
}

bool HasAlignedRuns(const Tensor& tensor, int run) {
  const int64_t strides = tensor.row_stride | (tensor.batch > 1 ? tensor.batch_stride : 0);
  return tensor.col_stride == 1 && (tensor.cols | strides) % run == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
}

constexpr TypeSet kNarrow = kQuantizedTypes & ~TypesWhere(IsInteger);
constexpr TypeSet kUpToF32 = TypesWhere(IsWideFloat) & ~kTypesOfWidth<64>;

// Calls `launch.template operator()<from, to>()` if both types are in their sets.
template <TypeSet kFromSet, TypeSet kToSet, typename F>
std::optional<cudaError_t> WithTypes(DataType from, DataType to, F launch) {
  std::optional<cudaError_t> result;
  ForEachType<kFromSet>([&]<DataType kFrom>() {
    ForEachType<kToSet>([&]<DataType kTo>() {
      if (from == kFrom && to == kTo) result = launch.template operator()<kFrom, kTo>();
    });
  });
  return result;
}

}  // namespace

std::optional<cudaError_t> TryAlignedQuantize(const ops::Quantize<Tensor>& op, int64_t lines,
                                              int64_t depth, cudaStream_t stream) {
  if (!HasAlignedRuns(op.input, QuantizePatch::kRun) ||
      !HasAlignedRuns(op.output.elements, QuantizePatch::kRun))
    return std::nullopt;
  const QuantizePatch patch(op.input.batch, lines, depth);
  return WithTypes<kUpToF32, kNarrow>(
      op.input.type, op.output.elements.type, [&]<DataType kFrom, DataType kTo>() {
        return LaunchBlocks(AlignedQuantizeKernel<kFrom, kTo>, patch.blocks, kThreads, stream, op,
                            patch, ScaleShapeOf(op.output.recipe, op.input.rows, op.input.cols));
      });
}

std::optional<cudaError_t> TryAlignedDequantize(const ops::Convert<Tensor>& op,
                                                cudaStream_t stream) {
  const Tensor& input = op.input.elements;
  if (!op.input.quantized() || op.input.columnwise || input.rows != op.output.rows ||
      input.cols != op.output.cols || !HasAlignedRuns(input, DequantizePatch::kRun) ||
      !HasAlignedRuns(op.output, DequantizePatch::kRun)) {
    return std::nullopt;
  }
  const DequantizePatch patch(input.batch, input.rows, input.cols);
  return WithTypes<kNarrow, kUpToF32>(
      input.type, op.output.type, [&]<DataType kFrom, DataType kTo>() {
        return LaunchBlocks(AlignedDequantizeKernel<kFrom, kTo>, patch.blocks, kThreads, stream, op,
                            patch);
      });
}

}  // namespace gemmd::kernels
