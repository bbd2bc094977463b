// output = function(x, y). A thread owns some runs of the output and reads its inputs before it
// writes, so the output may be one of them.
#include <algorithm>
#include <array>

#include "common/ops/functions.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/run_grid.cuh"

namespace gemmd::kernels {
namespace {

constexpr TypeSet kCommonTypes = kCommonFloats | kBooleans;

template <typename Acc, int N, int R>
__global__ void __launch_bounds__(RunGrid<N>::kThreads, 4)
    ElementwiseKernel(const __grid_constant__ ops::Elementwise<Tensor> op,
                      const RunGrid<N, R> grid) {
  constexpr TypeSet kTypes = R > 1 ? kCommonTypes : ~TypeSet{0};
  AwaitEarlierKernels();
  grid.ForEach([&](const Run& run) {
    uint32_t conditions = 0;
    if (op.condition) {
      uint32_t loaded[R][N];
      LoadRuns<kBooleans>(op.condition, run, loaded);
      ForEachElement(loaded,
                     [&](uint32_t c, int r, int n) { conditions |= (c != 0) << r * N + n; });
    }
    Acc x[R][N];
    Acc y[R][N] = {};
    LoadRuns<kTypes>(op.x, run, x);
    if (op.y) LoadRuns<kTypes>(op.y, run, y);
    WithEnum<Function::kAdd, kLastFunction>(op.function, [&]<Function kFunction>() {
      ForEachElement(x, [&](Acc& value, int r, int n) {
        value = Apply(kFunction, value, y[r][n], (conditions >> r * N + n & 1) != 0);
      });
    });
    StoreRuns<kTypes&(kResultTypes<Acc> | kBooleans)>(op.output, run, x);
  });
}

template <DataType kType>
using Word = Vector<BitsOf(kType), 128 / BitsOf(kType)>;
constexpr int kPlainThreads = 256;

// The small steps of a long program take as long as fetching their code and parameters does. This
// kernel has a small part of the other's, for the steps that are most common.
template <DataType kType, Function kFunction>
__global__ void __launch_bounds__(kPlainThreads)
    PlainKernel(const Word<kType>* x, const Word<kType>* y, Word<kType>* output, int64_t words) {
  const int64_t i = int64_t{blockIdx.x} * kPlainThreads + threadIdx.x;
  AwaitEarlierKernels();
  if (i >= words) return;
  Word<kType> a;
  Word<kType> b;
  a.Copy(&a, x + i);
  b.Copy(&b, y + i);
#pragma unroll
  for (int n = 0; n < 128 / BitsOf(kType); ++n) {
    a.raw[n] = Encode<kType>(
        Apply(kFunction, Decode<float, kType>(a.raw[n]), Decode<float, kType>(b.raw[n])));
  }
  a.Copy(output + i, &a);
}

// Whether all three are whole aligned words of one type, end to end.
bool IsPlain(const ops::Elementwise<Tensor>& op) {
  const Tensor& output = op.output;
  const int64_t bytes = BytesOf(output.type, output.elements());
  return op.accumulator == DataType::kF32 && bytes % 16 == 0 && bytes < int64_t{1} << 40 &&
         std::ranges::all_of(
             std::array{op.x, op.y, output},
             [&](const Tensor& t) {
               return t && t.type == output.type && reinterpret_cast<uintptr_t>(t.data) % 16 == 0 &&
                      t.col_stride == 1 && (t.rows == 1 || t.row_stride == t.cols) &&
                      (t.batch == 1 || t.batch_stride == t.rows * t.cols);
             });
}

template <DataType kType>
cudaError_t LaunchPlain(const ops::Elementwise<Tensor>& op, cudaStream_t stream) {
  const int64_t words = BytesOf(kType, op.output.elements()) / 16;
  return LaunchBlocks<Start::kEarly>(
      op.function == Function::kAdd ? PlainKernel<kType, Function::kAdd>
                                    : PlainKernel<kType, Function::kMultiply>,
      CeilDiv(words, kPlainThreads), kPlainThreads, stream,
      static_cast<const Word<kType>*>(op.x.data), static_cast<const Word<kType>*>(op.y.data),
      static_cast<Word<kType>*>(op.output.data), words);
}

}  // namespace

cudaError_t Launch(const ops::Elementwise<Tensor>& given, cudaStream_t stream) {
  auto op = AlongRowsOf(given.output, given);
  op = WithRowsJoined(op.output, op);
  if ((op.function == Function::kAdd || op.function == Function::kMultiply) && IsPlain(op)) {
    using enum DataType;
    if (op.output.type == kF32) return LaunchPlain<kF32>(op, stream);
    if (op.output.type == kF16) return LaunchPlain<kF16>(op, stream);
    if (op.output.type == kBF16) return LaunchPlain<kBF16>(op, stream);
  }
  auto launch = [&]<typename Acc, int N, int R>() {
    return RunGrid<N, R>(op.output).Launch(ElementwiseKernel<Acc, N, R>, stream, op);
  };
  if (op.accumulator == DataType::kF32 && AreAllIn<kCommonTypes>({op.x, op.y, op.output})) {
    return WithRunsFor<16>({op.x, op.y, op.condition, op.output}, [&]<int N, int R>() {
      return launch.template operator()<float, N, R>();
    });
  }
  return WithAccumulator(op.accumulator, [&]<typename Acc>() {
    return launch.template operator()<Acc, kRunLength<Acc>, 1>();
  });
}

}  // namespace gemmd::kernels
