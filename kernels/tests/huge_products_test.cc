// The product kernels on matrices of more than 2^31 elements, whose last part a 32-bit index would
// miss.
#include <deque>
#include <vector>

#include "gemmd/kernels/few_rows_gemm.h"
#include "gemmd/kernels/grouped_gemm.h"
#include "gemmd/kernels/matrix_ops.h"
#include "gemmd/kernels/mixed_gemm.h"
#include "gemmd/kernels/split_gemm.h"
#include "gemmd/kernels/tiny_gemm.h"
#include "gemmd/kernels/weights_gemm.h"
#include "kernels/tests/huge_tensor.h"
#include "kernels/tests/products.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

using enum DataType;

// So many rows of 32 elements are a little over 2^31.
constexpr int64_t kRows = (int64_t{1} << 26) + 64;
constexpr int64_t kSide = 32;

// Large tensors that are zero but for their last kSide x kSide elements, and the same elements
// alone in a mirror, where the CPU works out what the end of the result must be.
class Ends {
 public:
  Ends(DataType type, DataType weights)
      : end_({{mirror_.Input(Layout::RowMajor(type, kSide, kSide))},
              {mirror_.Input(Layout::ColumnMajor(weights, kSide, kSide))},
              {.d = mirror_.Output(Layout::RowMajor(type, kSide, kSide))}}) {
    server::cpu::Multiply({}, end_);
    mirror_.Upload();
  }

  // On the GPU.
  ops::Product<Tensor> small() const { return end_.Map(mirror_); }

  // `layout`, which is packed, ending in the bytes of `end`.
  Tensor Huge(const Layout& layout, const Tensor& end = {}) {
    const HugeTensor& tensor = huge_.emplace_back(layout);
    if (tensor && end) {
      tensor.Fill(0, tensor.SpanBytes(), 0);
      GEMMD_EXPECT_CUDA(
          cudaMemcpy(LastOf(tensor).data, end.data, end.SpanBytes(), cudaMemcpyDeviceToDevice));
    }
    return tensor;
  }
  static Tensor LastOf(const Tensor& tensor) {
    const Layout last = Layout::RowMajor(tensor.type, kSide, kSide);
    return {last, static_cast<std::byte*>(tensor.data) + tensor.SpanBytes() - last.SpanBytes()};
  }
  bool fits() const {
    return std::ranges::all_of(huge_, [](const Tensor& t) { return bool{t}; });
  }

  // The last huge tensor must be zeros that end in the product, or in its transpose.
  void ExpectResult(bool transposed = false) const {
    GEMMD_EXPECT_CUDA(cudaDeviceSynchronize());
    const Tensor& want = end_.results.d;
    const int64_t size = BytesOf(want.type, 1);
    const int64_t start = huge_.back().SpanBytes() - want.SpanBytes();
    huge_.back().ExpectBytes([&](int64_t n) -> uint8_t {
      if (n < start) return 0;
      const int64_t i = (n - start) / size / kSide, j = (n - start) / size % kSide;
      return static_cast<const uint8_t*>(
          want.data)[(transposed ? want.Index(0, j, i) : want.Index(0, i, j)) * size + n % size];
    });
  }

 private:
  Mirror mirror_;
  ops::Product<Tensor> end_;
  std::deque<HugeTensor> huge_;
};

// A tall A against a small B.
ops::Product<Tensor> Tall(Ends& ends, DataType type) {
  const Layout layout = Layout::RowMajor(type, kRows, kSide);
  return {{ends.Huge(layout, ends.small().a.elements)}, ends.small().b, {.d = ends.Huge(layout)}};
}

TEST_F(KernelTest, MultipliesAHugeBatchOfTinyProducts) {
  for (const DataType type : {kBF16, kF32}) {
    for (const int64_t m : {1, 32, 64}) {
      if (m > 32 && type == kF32) continue;
      Ends ends(type, type);
      ops::Product<Tensor> product = Tall(ends, type);
      if (!ends.fits()) GTEST_SKIP() << "no room";
      for (Tensor* tensor : {&product.a.elements, &product.results.d})
        *tensor = {Layout::RowMajor(type, m, kSide, kRows / m), tensor->data};
      product.b.elements.batch = kRows / m;
      product.b.elements.batch_stride = 0;
      GEMMD_EXPECT_CUDA(TinyGemm({}, product, nullptr));
      ends.ExpectResult();
    }
  }
}

TEST_F(KernelTest, MultipliesAHugeListOfMixedProducts) {
  constexpr int64_t kHeight = 512;
  Ends ends(kBF16, kBF16);
  const ops::Product<Tensor> whole = Tall(ends, kBF16);
  if (!ends.fits()) GTEST_SKIP() << "no room";
  std::vector<ops::Product<Tensor>> products;
  for (int64_t top = 0; top < kRows; top += kHeight) {
    ops::Product<Tensor>& part = products.emplace_back(whole);
    for (Tensor* tensor : {&part.a.elements, &part.results.d}) {
      tensor->rows = std::min(kHeight, kRows - top);
      tensor->data = static_cast<uint16_t*>(tensor->data) + top * kSide;
    }
  }
  const WorkList list = PackMixedGemm(products);
  Mirror mirror;
  const void* table = mirror.Table(list.table);
  mirror.Upload();
  GEMMD_EXPECT_CUDA(MixedGemm({}, kBF16, kBF16, list, table, nullptr));
  ends.ExpectResult();
}

TEST_F(KernelTest, CopiesHugeMisalignedRows) {
  const HugeTensor input(Layout::RowMajor(kU8, 3, kHugeRow));
  const HugeTensor output(Layout::RowMajor(kU8, 3, kHugeRow + 2));
  if (!input || !output) GTEST_SKIP() << "no room";
  for (int row = 0; row < 3; ++row) input.Fill(row * kHugeRow, kHugeRow, row + 1);
  GEMMD_EXPECT_CUDA(Launch(ops::Convert<Tensor>{{input}, output}, nullptr));
  output.ExpectBytes(
      [&](int64_t n) { return n % output.cols < kHugeRow ? n / output.cols + 1 : 0; });
}

TEST_F(HopperTest, MultipliesHugeNarrowWeights) {
  Ends ends(kBF16, kF8E4M3);
  const ops::Product<Tensor> product = {
      ends.small().a,
      {ends.Huge(Layout::ColumnMajor(kF8E4M3, kSide, kRows), ends.small().b.elements)},
      {.d = ends.Huge(Layout::ColumnMajor(kBF16, kSide, kRows))}};
  if (!ends.fits()) GTEST_SKIP() << "no room";
  ASSERT_TRUE(FewRowsGemmTakes({}, product));
  GEMMD_EXPECT_CUDA(FewRowsGemm({}, product, nullptr));
  ends.ExpectResult(/*transposed=*/true);
}

TEST_F(HopperTest, MultipliesHugeRowsOrWeightsInTiles) {
  for (const bool tall : {false, true}) {
    Ends ends(kBF16, kF8E4M3);
    ops::Product<Tensor> product = ends.small();
    (tall ? product.a : product.b).elements =
        tall ? ends.Huge(Layout::RowMajor(kBF16, kRows, kSide), product.a.elements)
             : ends.Huge(Layout::ColumnMajor(kF8E4M3, kSide, kRows), product.b.elements);
    const Layout d =
        tall ? Layout::RowMajor(kBF16, kRows, kSide) : Layout::ColumnMajor(kBF16, kSide, kRows);
    product.results.d = {d, product.results.d.data};
    const Tensor workspace =
        ends.Huge(Layout::RowMajor(kU8, 1, WeightsGemmWorkspaceBytes(product)));
    product.results.d = ends.Huge(d);
    if (!ends.fits()) GTEST_SKIP() << "no room";
    ASSERT_TRUE(WeightsGemmTakes({}, product));
    GEMMD_EXPECT_CUDA(WeightsGemm({}, product, workspace.data, nullptr));
    ends.ExpectResult(/*transposed=*/!tall);
  }
}

TEST_F(HopperTest, SplitsAHugeOperand) {
  Ends ends(kF32, kF32);
  const Tensor workspace =
      ends.Huge(Layout::RowMajor(kU8, 1, SplitGemmWorkspaceBytes(kRows, kSide, kSide)));
  const ops::Product<Tensor> product = Tall(ends, kF32);
  if (!ends.fits()) GTEST_SKIP() << "no room";
  GEMMD_EXPECT_CUDA(SplitGemm({}, product, workspace.data, nullptr));
  ends.ExpectResult();
}

TEST_F(HopperTest, MultipliesHugeGroups) {
  Ends ends(kBF16, kBF16);
  const Tensor table = ends.Huge(Layout::RowMajor(kU8, 1, WorkList::kMostBytesPerEntry));
  const ops::Product<Tensor> product = Tall(ends, kBF16);
  if (!ends.fits()) GTEST_SKIP() << "no room";
  Mirror mirror;
  const Tensor offsets = mirror.Input(Layout::RowMajor(kI64, 1, 2), 0, 0, 0);
  static_cast<int64_t*>(offsets.data)[1] = kRows;
  mirror.Upload();
  const ops::GroupedRows<Tensor> rows = {
      .a = product.a, .offsets = mirror(offsets), .d = product.results.d};
  const ops::Experts<Tensor> experts[] = {{product.b}};
  ASSERT_TRUE(GroupedGemmTakes(rows, experts));
  GEMMD_EXPECT_CUDA(GroupedGemm(rows, experts, table.data, nullptr));
  ends.ExpectResult();
}

}  // namespace
}  // namespace gemmd::kernels
