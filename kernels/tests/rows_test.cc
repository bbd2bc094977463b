// Reductions, running sums and norms against the CPU backend, with every size of team.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/tests/products.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

using enum DataType;

struct Rows {
  int64_t batch;
  int64_t rows;
  int64_t cols;
  bool column_major;
  int skew;
  int64_t segments;

  Layout Of(DataType type) const { return Of(type, cols); }
  Layout Of(DataType type, int64_t n) const {
    return PaddedLayout(type, rows, n, column_major, skew, batch);
  }
};

// Teams of 1 to 256 threads, along rows and across them. No segment is empty.
constexpr Rows kRows[] = {
    {1, 1, 1, false, 0, 1},    {2, 300, 7, false, 1, 1},  {1, 70, 64, false, 0, 1},
    {3, 5, 500, false, 3, 1},  {1, 9, 1024, false, 0, 1}, {1, 3, 2000, false, 1, 1},
    {2, 2, 9001, false, 0, 1}, {2, 3, 5003, false, 2, 5}, {2, 70, 333, true, 1, 4},
    {1, 3, 1500, true, 0, 2},  {2, 3, 2002, false, 2, 1}};

template <typename F>
void ForEach(std::initializer_list<DataType> types, F f) {
  for (const DataType type : types) {
    for (const Rows& rows : kRows) {
      SCOPED_TRACE(testing::Message() << NameOf(type) << ", rows " << &rows - kRows);
      f(rows, type);
      if (testing::Test::HasFailure()) return;
    }
  }
}

template <typename Op>
void RunBoth(const Mirror& mirror, const Op& op) {
  mirror.Upload();
  GEMMD_EXPECT_CUDA(Launch(op.Map(mirror), nullptr));
  server::cpu::Run(op);
}

DataType WideAccumulator(DataType type) {
  return IsInteger(type) ? kI64 : IsComplex(type) ? kC128 : kF64;
}

TEST_F(KernelTest, AddsUpSegments) {
  ForEach({kBF16, kF64, kI8, kC64}, [](const Rows& rows, DataType type) {
    for (const Reduction reduction :
         {Reduction::kSum, Reduction::kMean, Reduction::kSumOfSquares}) {
      if (reduction == Reduction::kMean && IsInteger(type)) continue;
      Mirror mirror;
      const DataType accumulator = WideAccumulator(type);
      RunBoth(mirror,
              ops::Reduce<Tensor>{.reduction = reduction,
                                  .accumulator = accumulator,
                                  .count = rows.cols,
                                  .input = {mirror.Input(rows.Of(type), rows.skew, -9, 9)},
                                  .output = mirror.Output(rows.Of(accumulator, rows.segments))});
      mirror.ExpectSame();
    }
  });
}

TEST_F(KernelTest, FindsTheFirstExtremeOfEachSegment) {
  ForEach({kF16, kF32, kI32}, [](const Rows& rows, DataType type) {
    for (const Reduction reduction : {Reduction::kMaximum, Reduction::kMinimum}) {
      Mirror mirror;
      // Of one sign, so that the zeros beyond a row would win.
      const int least = reduction == Reduction::kMaximum ? -200 : 1;
      RunBoth(mirror,
              ops::Reduce<Tensor>{
                  .reduction = reduction,
                  .accumulator = WideAccumulator(type),
                  .input = {mirror.Input(rows.Of(type), rows.skew, least, least + 199)},
                  .labels = rows.skew > 1 ? mirror.Input(rows.Of(kI64), 0, 0, 9999) : Tensor{},
                  .output = mirror.Output(rows.Of(type, rows.segments)),
                  .indices = mirror.Output(rows.Of(kI64, rows.segments))});
      mirror.ExpectSame();
    }
  });
}

TEST_F(KernelTest, MultipliesAndTestsSegments) {
  ForEach({kU8}, [](const Rows& rows, DataType type) {
    for (const Reduction reduction : {Reduction::kProduct, Reduction::kAny, Reduction::kAll}) {
      Mirror mirror;
      const Tensor input = mirror.Input(rows.Of(type), rows.skew, 0, 255);
      RunBoth(mirror, ops::Reduce<Tensor>{.reduction = reduction,
                                          .accumulator = kI64,
                                          .input = {input},
                                          .output = mirror.Output(rows.Of(kI64, rows.segments))});
      mirror.ExpectSame();
    }
  });
}

TEST_F(KernelTest, ReducesQuantizedRowsAndColumns) {
  for (const Recipe recipe : {Recipe::kPerLine, Recipe::kBlock2d, Recipe::kNvfp4}) {
    Mirror mirror;
    const ScaledTensor lines = NarrowLines(mirror, recipe, 40, 1280);
    for (const ScaledTensor& input : {lines, Transposed(lines)}) {
      RunBoth(mirror, ops::Reduce<Tensor>{
                          .reduction = Reduction::kSumOfSquares,
                          .input = input,
                          .output = mirror.Output(Layout::RowMajor(kF64, input.elements.rows, 2))});
      mirror.ExpectSame();
    }
  }
}

TEST_F(KernelTest, RunningSum) {
  ForEach({kF32, kI16, kC128}, [](const Rows& rows, DataType type) {
    Mirror mirror;
    const DataType accumulator = WideAccumulator(type);
    RunBoth(mirror,
            ops::RunningSum<Tensor>{
                accumulator,
                {mirror.Input(rows.Of(type), rows.skew, -9, 9)},
                rows.segments > 1 ? mirror.Input(rows.Of(accumulator, rows.segments)) : Tensor{},
                mirror.Output(rows.Of(type), rows.skew)});
    mirror.ExpectSame();
  });
}

double ToleranceOf(DataType type) { return type == kF64 ? 1e-12 : type == kF32 ? 2e-5 : 1e-2; }

TEST_F(KernelTest, Normalize) {
  ForEach({kF32, kBF16, kF64}, [](const Rows& rows, DataType type) {
    using enum Normalization;
    for (const Normalization normalization : {kSoftmax, kLogSoftmax, kLayer}) {
      Mirror mirror;
      ops::Normalize<Tensor> op = {normalization, ops::AccumulatorFor({type}), 1e-5};
      op.input = mirror.Input(rows.Of(type), rows.skew, -9, -1);
      op.output = rows.skew == 1 ? op.input : mirror.Output(rows.Of(type), rows.skew);
      if (normalization == kLayer) {
        op.weight = mirror.Input(rows.Of(kF16));
        op.bias = mirror.Input(rows.Of(type));
      }
      RunBoth(mirror, op);
      mirror.ExpectClose(op.output, ToleranceOf(type), normalization == kSoftmax ? 0 : 1);
    }
  });
}

TEST_F(KernelTest, SoftmaxOfAttention) {
  ForEach({kU8, kF16}, [](const Rows& rows, DataType mask) {
    Mirror mirror;
    const ops::Normalize<Tensor> op = {
        .input = mirror.Input(rows.Of(kF32), rows.skew, -9, 9),
        .output = mirror.Output(rows.Of(kBF16)),
        .visibility = {
            .attends = true,
            .causal = rows.skew > 0,
            .causal_offset = rows.cols / 2 - 5,
            .mask = mirror.Input(Layout::RowMajor(mask, rows.rows, rows.cols, 2), 0, 0, 2),
            .first_head = 1,
            .heads_per_mask = 2}};
    RunBoth(mirror, op);
    mirror.ExpectClose(op.output, ToleranceOf(kBF16));
  });
}

TEST_F(KernelTest, GeluKeepsItsDigitsFarIntoTheTail) {
  constexpr int64_t kCount = 24 * 256;
  Mirror mirror;
  const Layout layout = Layout::RowMajor(kF32, 1, kCount);
  const ops::Elementwise<Tensor> op = {
      Function::kGeluErf, kF64, mirror.Input(layout), {}, mirror.Output(layout)};
  for (int64_t j = 0; j < kCount; ++j) FloatAt(op.x, 0, 0, j) = (j - kCount / 2.0F) / 256.01F;
  Store(op.x, 0, 0, 0, double{INFINITY});
  Store(op.x, 0, 0, 1, double{NAN});
  Store(op.x, 0, 0, 2, -3e38);
  mirror.Upload();
  auto in_f32 = op.Map(mirror);
  in_f32.accumulator = kF32;
  GEMMD_EXPECT_CUDA(Launch(in_f32, nullptr));
  server::cpu::Run(op);
  // At -12, rounding x^2 alone costs most of this.
  mirror.ExpectClose(op.output, 1.2e-5);
}

TEST_F(KernelTest, EveryFunctionOfElements) {
  for (int number = 1; number <= static_cast<int>(kLastFunction); ++number) {
    const auto function = static_cast<Function>(number);
    const FunctionInfo info = InfoOf(function);
    for (const DataType type : {kF32, kF64, kI16, kI64, kC64}) {
      const bool takes = IsInteger(type)   ? info.domain.integers
                         : IsComplex(type) ? info.domain.complex
                                           : !info.bitwise;
      if (!takes) continue;
      SCOPED_TRACE(testing::Message() << "function " << number << " of " << NameOf(type));
      const Rows rows = {2, 5, 43, false, 1};
      Mirror mirror;
      const ops::Elementwise<Tensor> op = {
          function,
          ops::AccumulatorFor({type}),
          mirror.Input(rows.Of(type), 0, -4, 4),
          IsBinary(function) ? mirror.Input(rows.Of(type), 1, -4, 4) : Tensor{},
          mirror.Output(rows.Of(info.predicate ? kU8 : type)),
          function == Function::kWhere ? mirror.Input(rows.Of(kU8), 0, 0, 1) : Tensor{}};
      RunBoth(mirror, op);
      mirror.ExpectClose(op.output, IsInteger(op.output.type) ? 0 : type == kF64 ? 1e-13 : 1e-5);
    }
  }
}

}  // namespace
}  // namespace gemmd::kernels
