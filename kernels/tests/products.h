// Operands for the tests of the product kernels. Their sums are small enough to be exact.
#pragma once

#include "gemmd/scale_ops.h"
#include "kernels/tests/kernel_test.h"
#include "kernels/tests/mirror.h"

namespace gemmd::kernels {

// For kernels that need compute capability 9.0.
class HopperTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    int major = 0;
    GEMMD_EXPECT_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    if (major != 9) GTEST_SKIP() << "not a Hopper GPU";
  }
};

// Device memory that the kernel may change as it likes. It starts as NaNs.
class Workspace {
 public:
  explicit Workspace(int64_t bytes) {
    GEMMD_EXPECT_CUDA(cudaMalloc(&data_, bytes));
    GEMMD_EXPECT_CUDA(cudaMemset(data_, 0xFF, bytes));
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { cudaFree(data_); }

  void* get() const { return data_; }

 private:
  void* data_ = nullptr;
};

// With `padding` elements after each row or column.
inline Layout PaddedLayout(DataType type, int64_t rows, int64_t cols, bool column_major,
                           int padding, int64_t batch = 1) {
  Layout layout = column_major ? Layout::ColumnMajor(type, rows + padding, cols, batch)
                               : Layout::RowMajor(type, rows, cols + padding, batch);
  layout.rows = rows;
  layout.cols = cols;
  return layout;
}

struct Shape {
  int64_t m;
  int64_t n;
  int64_t k;
};

// Bits 0 to 2 of `orders` make A, B and the results column-major. `skew` pads and misaligns all.
inline ops::Product<Tensor> PlainProduct(Mirror& mirror, Shape shape, DataType type,
                                         DataType result, int orders, int skew, bool with_c,
                                         int64_t batch = 1) {
  const Layout d = PaddedLayout(result, shape.m, shape.n, orders & 4, skew, batch);
  return {{mirror.Input(PaddedLayout(type, shape.m, shape.k, orders & 1, skew, batch), skew, 1, 7)},
          {mirror.Input(PaddedLayout(type, shape.k, shape.n, orders & 2, skew, batch), skew, 1, 5)},
          {.c = with_c ? mirror.Input(d, skew) : Tensor{}, .d = mirror.Output(d, skew)}};
}

// Coefficients of 1 and 0, or others if there is a C.
inline ops::Arithmetic<Tensor> ArithmeticFor(DataType type, bool with_c) {
  return {.accumulator = ops::AccumulatorFor({type}),
          .alpha = ops::Coefficient<Tensor>::Of(with_c ? -2 : 1),
          .beta = ops::Coefficient<Tensor>::Of(with_c ? 3 : 0)};
}

// Lines x k of FP8 or FP4 values of both signs, contiguous along k.
inline ScaledTensor NarrowLines(Mirror& mirror, Recipe recipe, int64_t lines, int64_t k,
                                bool swizzled = false, int64_t batch = 1) {
  ScaledTensor matrix = {.recipe = recipe, .swizzled = swizzled};
  if (HasFp4Elements(recipe)) {
    matrix.elements = {
        Layout::RowMajor(DataType::kF4E2M1, lines, k, batch),
        mirror.Input(Layout::RowMajor(DataType::kU8, lines, k / 2, batch), 0, 0, 255).data};
  } else {
    matrix.elements = mirror.Input(Layout::RowMajor(DataType::kF8E4M3, lines, k, batch), 0, -3, 4);
  }
  if (!matrix.quantized()) return matrix;
  Layout scales = swizzled
                      ? ops::TiledLayout(recipe, lines, k)
                      : ops::PaddedCompactLayout(recipe, false, ScaleShapeOf(recipe, lines, k));
  scales.batch = batch;
  matrix.scales = mirror.Input(scales, 0, 1, 4);
  if (recipe == Recipe::kNvfp4)
    matrix.multiplier = mirror.Input(Layout::RowMajor(DataType::kF32, 1, 1, batch), 0, 1, 2);
  return matrix;
}

}  // namespace gemmd::kernels
