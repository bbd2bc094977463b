// Work: a block owns a patch. The lanes that share a scale are neighbours, and agree on it by
//       shuffles.
#include "common/ops/scale_math.h"
#include "kernels/device/finish.cuh"
#include "kernels/quantize/contiguous.cuh"
#include "kernels/quantize/patches.cuh"

namespace gemmd::kernels {
namespace {

// The first is one block of Recipe::kBlock2d. The second's runs have one scale for each row or,
// where the lines are columns, for each column.
using QuantizePatch = Patch<16, 8, 4, false>;
using DequantizePatch = Patch<8, 32, 8, true>;

// For the input and the output.
struct Units {
  int from;
  int to;
};

__device__ __forceinline__ float LargestAmong(int lanes, float amax) {
#pragma unroll
  for (int gap = 1; gap < 8; gap *= 2) {
    if (gap < lanes) amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, gap));
  }
  return amax;
}

// The whole block calls this, once.
template <typename P, typename From>
__device__ __forceinline__ float LargestIn(const From& from) {
  constexpr int kWarps = kPatchThreads / 32;
  __shared__ uint32_t of_warps[kWarps];
  float amax = 0;
#pragma unroll
  for (int r = 0; r < P::kRows; ++r) {
    float values[P::kRun];
    from.Get(r, values);
    amax = fmaxf(amax, LargestMagnitude(values));
  }
  const uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(amax));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = bits;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kAllLanes, of_warps[threadIdx.x % kWarps]));
}

// It goes backwards, so that quantizing starts on what is still in the L2 cache.
template <DataType kFrom, typename P = QuantizePatch>
__global__ void __launch_bounds__(kPatchThreads)
    ContiguousAmaxKernel(const __grid_constant__ ops::Amax<Tensor> op, int unit, const P patch) {
  AwaitEarlierKernels();
  const Run first = patch.FirstRun(patch.blocks - 1 - patch.piece());
  PatchRuns<kFrom, P> from(op.input, unit, first);
  from.Load();
  // Magnitudes order as their bits do.
  auto report = [&](int row, float amax) {
    if (amax == 0) return;
    float& target =
        FloatAt(op.output, first.b, (first.i + row * P::kRowStep) >> LineShift(op.recipe),
                first.j >> DepthShift(op.recipe));
    atomicMax(reinterpret_cast<uint32_t*>(&target), __float_as_uint(amax));
  };
  if (op.recipe != Recipe::kPerLine) {
    const float amax = LargestIn<P>(from);
    if (threadIdx.x == 0) report(0, amax);
    return;
  }
#pragma unroll
  for (int r = 0; r < P::kRows; ++r) {
    float values[P::kRun];
    from.Get(r, values);
    const float amax = LargestAmong(8, LargestMagnitude(values));
    if (threadIdx.x % 8 == 0) report(r, amax);
  }
}

// `recipe` is the op's. In a copy of the op, the compiler can see that it and the type are
// constants.
template <typename P, typename From, typename To>
__device__ __forceinline__ void QuantizeRuns(ops::Quantize<Tensor> op, Recipe recipe,
                                             ScaleShape real, const Run& first, const From& from,
                                             To& to) {
  op.output.elements.type = To::type();
  op.output.recipe = recipe;
  const int lanes_under_scale = HasWideBlocks(recipe) ? 1 : (1 << DepthShift(recipe)) / P::kRun;
  const float of_patch = recipe == Recipe::kBlock2d && FindsWideAmax(op) ? LargestIn<P>(from) : 0;
  const OuterScale outer(op, first.b);
  float factor = 0;
#pragma unroll
  for (int r = 0; r < P::kRows; ++r) {
    float values[P::kRun];
    from.Get(r, values);
    const float amax = recipe == Recipe::kBlock2d
                           ? of_patch
                           : LargestAmong(lanes_under_scale, LargestMagnitude(values));
    if (r == 0 || LineShift(recipe) == 0)
      factor = SettleScale(op, real, outer, first.b, first.i + r * P::kRowStep, first.j, amax);
#pragma unroll
    for (float& value : values)
      value = To::type() == DataType::kI8 ? NearestInt8(value * factor) : value * factor;
    to.Store(r, values);
  }
}

// On a multiprocessor: as many as the registers allow.
constexpr int BlocksOfQuantize(DataType from, DataType to, bool whole) {
  return from == DataType::kF32 ? 2 : whole && IsFp8(to) ? 4 : 3;
}

template <DataType kFrom, DataType kTo, bool kWhole, typename P = QuantizePatch>
__global__ void __launch_bounds__(kPatchThreads, BlocksOfQuantize(kFrom, kTo, kWhole))
    ContiguousQuantizeKernel(const __grid_constant__ ops::Quantize<Tensor> op, const Units units,
                             const ScaleShape real, const P patch) {
  constexpr bool kFp4 = kTo == DataType::kF4E2M1;
  constexpr Recipe kFirst = kFp4 ? Recipe::kMxfp4 : Recipe::kPerTensor;
  constexpr Recipe kLast = kFp4 ? Recipe::kNvfp4 : IsFp8(kTo) ? Recipe::kMxfp8 : Recipe::kBlock2d;
  AwaitEarlierKernels();
  const Run first = patch.FirstRun(patch.piece());
  PatchRuns<kFrom, P, kWhole> from(op.input, units.from, first);
  PatchRuns<kTo, P, kWhole> to(op.output.elements, units.to, first);
  from.Load();
  if constexpr (kWhole) {
    // Choosing and placing a scale then takes far fewer instructions.
    WithEnum<kFirst, kLast>(op.output.recipe, [&]<Recipe kRecipe>() {
      QuantizeRuns<P>(op, kRecipe, real, first, from, to);
    });
  } else {
    QuantizeRuns<P>(op, op.output.recipe, real, first, from, to);
  }
  if (op.output.multiplier && first.i == 0 && first.j == 0)
    FloatAt(op.output.multiplier, first.b) = ChooseMultiplier(op, first.b);
}

template <DataType kFrom, DataType kTo, bool kColumnwise, typename P = DequantizePatch>
__global__ void __launch_bounds__(kPatchThreads, 4)
    ContiguousDequantizeKernel(const __grid_constant__ ops::Convert<Tensor> op, const Units units,
                               const P patch) {
  static_assert(P::kRun == P::kRows && P::kRowStep == 1);
  const ScaledTensor& input = op.input;
  AwaitEarlierKernels();
  const Run first = patch.FirstRun(patch.piece());
  PatchRuns<kFrom, P> from(input.elements, units.from, first);
  PatchRuns<kTo, P> to(op.output, units.to, first);
  from.Load();
  // The thread's lines start at a multiple of eight, so their scales are evenly spaced, in a
  // swizzled array too.
  uint32_t stored[P::kRun] = {};
  if (input.quantized() && from.rows() > 0) {
    const int64_t line = kColumnwise ? first.j : first.i;
    const int64_t block = (kColumnwise ? first.i : first.j) >> DepthShift(input.recipe);
    auto index_of = [&](int64_t line) {
      return ScaleIndex(input, first.b, line >> LineShift(input.recipe), block);
    };
    const int64_t index = index_of(line), step = index_of(line + 1) - index;
    const bool bytes = HasByteScales(input.recipe);
#pragma unroll
    for (int t = 0; t < P::kRun; ++t) {
      if (t >= (kColumnwise ? from.cols() : from.rows())) continue;
      stored[t] = bytes ? LoadRaw<8>(input.scales.data, index + t * step)
                        : LoadRaw<32>(input.scales.data, index + t * step);
    }
  }
  const float multiplier = MultiplierOf(input, first.b);
  float scales[P::kRun];
#pragma unroll
  for (int t = 0; t < P::kRun; ++t)
    scales[t] = input.quantized() ? DecodeScale(input.recipe, stored[t]) : 1;
  auto finish = [&]<bool kWhole>() {
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      float values[P::kRun];
      from.Get(r, values);
#pragma unroll
      for (int n = 0; n < P::kRun; ++n) {
        // The output may be larger, and a scale need not be finite.
        const bool inside = kWhole || (r < from.rows() && n < from.cols());
        values[n] = inside ? values[n] * scales[kColumnwise ? n : r] * multiplier : 0;
      }
      to.Store(r, values);
    }
  };
  from.rows() == P::kRows&& from.cols() == P::kRun ? finish.template operator()<true>()
                                                   : finish.template operator()<false>();
}

constexpr TypeSet kUpToF32 = TypesWhere(IsWideFloat) & ~kTypesOfWidth<64>;

// Calls `launch.template operator()<type>()` if the tensor suits these kernels.
template <TypeSet kSet, typename F>
std::optional<cudaError_t> WithTypeOf(const Tensor& tensor, F launch) {
  std::optional<cudaError_t> result;
  ForEachType<kSet>([&]<DataType kType>() {
    if (tensor.type == kType && HasContiguousRows(tensor))
      result = launch.template operator()<kType>();
  });
  return result;
}

}  // namespace

std::optional<cudaError_t> TryContiguousAmax(const ops::Amax<Tensor>& op, cudaStream_t stream) {
  const QuantizePatch patch(op.input.batch, op.input.rows, op.input.cols);
  return WithTypeOf<kUpToF32>(op.input, [&]<DataType kFrom>() {
    return patch.Launch(ContiguousAmaxKernel<kFrom>, stream, op, UnitOf(op.input));
  });
}

bool IsContiguous(const ops::Quantize<Tensor>& op) {
  const Tensor& output = op.output.elements;
  const Recipe recipe = op.output.recipe;
  return HasFp4Elements(recipe) == (output.type == DataType::kF4E2M1) &&
         (recipe != Recipe::kMxfp8 || IsFp8(output.type)) && AreAllIn<kUpToF32>({op.input}) &&
         AreAllIn<kQuantizedTypes>({output}) && HasContiguousRows(op.input) &&
         HasContiguousRows(output);
}

cudaError_t ContiguousQuantize(const ops::Quantize<Tensor>& op, int64_t lines, int64_t depth,
                               cudaStream_t stream) {
  const Tensor& output = op.output.elements;
  const Recipe recipe = op.output.recipe;
  const QuantizePatch patch(op.input.batch, lines, depth);
  const bool whole = IsWhole<QuantizePatch>(op.input) && IsWhole<QuantizePatch>(output);
  return *WithTypeOf<kUpToF32>(op.input, [&]<DataType kFrom>() {
    return WithTypeOf<kQuantizedTypes>(output, [&]<DataType kTo>() {
      const auto kernel = whole ? ContiguousQuantizeKernel<kFrom, kTo, true>
                                : ContiguousQuantizeKernel<kFrom, kTo, false>;
      return patch.Launch(kernel, stream, op, Units{UnitOf(op.input), UnitOf(output)},
                          ScaleShapeOf(recipe, op.input.rows, op.input.cols));
    });
  });
}

std::optional<cudaError_t> TryContiguousDequantize(const ops::Convert<Tensor>& op,
                                                   cudaStream_t stream) {
  const Tensor& input = op.input.elements;
  // Most of a patch would be idle on a small or thin matrix, where Convert can join the rows.
  if (!op.input.quantized() && (input.rows < DequantizePatch::kRows || input.cols < 128))
    return std::nullopt;
  const bool columnwise = op.input.quantized() && op.input.columnwise;
  if (columnwise && input.type == DataType::kF4E2M1) return std::nullopt;
  const DequantizePatch patch(op.output.batch, op.output.rows, op.output.cols);
  return WithTypeOf<kQuantizedTypes>(input, [&]<DataType kFrom>() {
    return WithTypeOf<kUpToF32>(op.output, [&]<DataType kTo>() {
      const auto kernel = columnwise
                              ? ContiguousDequantizeKernel<kFrom, kTo, kFrom != DataType::kF4E2M1>
                              : ContiguousDequantizeKernel<kFrom, kTo, false>;
      return patch.Launch(kernel, stream, op, Units{UnitOf(input), UnitOf(op.output)});
    });
  });
}

}  // namespace gemmd::kernels
