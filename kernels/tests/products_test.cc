// The specialised product kernels against the CPU backend, at ragged sizes.
#include "kernels/tests/products.h"

#include <vector>

#include "gemmd/kernels/few_rows_gemm.h"
#include "gemmd/kernels/general_gemm.h"
#include "gemmd/kernels/grouped_gemm.h"
#include "gemmd/kernels/matrix_ops.h"
#include "gemmd/kernels/mixed_gemm.h"
#include "gemmd/kernels/split_gemm.h"
#include "gemmd/kernels/tiny_gemm.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

namespace cpu = server::cpu;
using enum DataType;

testing::Message Describe(Shape shape, DataType type, int variant) {
  testing::Message message;
  message << shape.m << " x " << shape.n << " x " << shape.k << " in " << NameOf(type)
          << ", variant " << variant;
  return message;
}

TEST_F(KernelTest, CopiesRowsBetweenAnyAlignments) {
  for (const DataType type : {kF8E4M3, kBF16, kF64}) {
    for (int variant = 0; variant < 48 && !HasFailure(); ++variant) {
      const int64_t cols = 64 + variant * 5 % 19;
      const int grow = variant % 3 * 9;
      SCOPED_TRACE(Describe({7, cols, 0}, type, variant));
      Mirror mirror;
      const ops::Convert<Tensor> op = {
          {mirror.Input(PaddedLayout(type, 7, cols, false, variant % 2, 3), variant % 5, 1, 15)},
          mirror.Output(PaddedLayout(type, 7 + grow, cols + grow, false, variant % 4, 3),
                        variant % 16)};
      mirror.Upload();
      GEMMD_EXPECT_CUDA(Launch(op.Map(mirror), nullptr));
      cpu::Run(op);
      mirror.ExpectSame();
    }
  }
}

constexpr Shape kTinyShapes[] = {{1, 1, 1},    {2, 3, 1},   {3, 1, 2},    {3, 3, 3},
                                 {4, 4, 4},    {2, 6, 5},   {8, 8, 8},    {6, 4, 8},
                                 {16, 16, 16}, {12, 4, 16}, {32, 32, 32}, {24, 8, 16},
                                 {31, 17, 29}, {1, 32, 32}, {32, 29, 32}, {1, 1, 32}};

TEST_F(KernelTest, MultipliesTinyBatches) {
  for (const DataType type : {kF64, kF32, kF16, kBF16}) {
    for (const Shape shape : kTinyShapes) {
      for (int variant = 0; variant < 10 && !HasFailure(); ++variant) {
        SCOPED_TRACE(Describe(shape, type, variant));
        Mirror mirror;
        const bool with_c = variant % 3 == 1;
        const auto arithmetic = ArithmeticFor(type, with_c);
        const auto product = PlainProduct(mirror, shape, type, type, variant, variant / 8, with_c,
                                          /*batch=*/3 + 9000 / (shape.m * shape.n + 20));
        ASSERT_TRUE(TinyGemmTakes(arithmetic, product.Map(mirror)));
        mirror.Upload();
        GEMMD_EXPECT_CUDA(TinyGemm(arithmetic, product.Map(mirror), nullptr));
        cpu::Multiply(arithmetic, product);
        mirror.ExpectSame();
      }
    }
  }
}

// Members of odd sizes start at every place in a vector.
TEST_F(KernelTest, MultipliesSmallBatchesWithOddSides) {
  constexpr Shape kShapes[] = {{33, 1, 1},   {1, 35, 17},  {3, 3, 301},  {35, 24, 38},
                               {41, 67, 70}, {91, 41, 79}, {95, 97, 131}};
  for (const DataType type : {kF16, kBF16}) {
    for (const Shape shape : kShapes) {
      for (int orders = 0; orders < 8 && !HasFailure(); ++orders) {
        SCOPED_TRACE(Describe(shape, type, orders));
        Mirror mirror;
        const bool with_c = orders % 3 == 1;
        const auto arithmetic = ArithmeticFor(type, with_c);
        auto product = PlainProduct(mirror, shape, type, type, orders, 0, with_c, /*batch=*/11);
        if (orders % 3 == 2)
          product.a = PlainProduct(mirror, shape, type, type, orders, 3, false, /*batch=*/11).a;
        ASSERT_TRUE(TinyGemmTakes(arithmetic, product.Map(mirror)));
        mirror.Upload();
        GEMMD_EXPECT_CUDA(TinyGemm(arithmetic, product.Map(mirror), nullptr));
        cpu::Multiply(arithmetic, product);
        mirror.ExpectSame();
      }
    }
  }
}

TEST_F(KernelTest, MultipliesTinyMembersAnywhere) {
  constexpr int kCount = 11;
  for (const DataType type : {kF64, kF32, kBF16}) {
    for (const Shape shape : kTinyShapes) {
      for (const int variant : {0, 5, 10}) {
        SCOPED_TRACE(Describe(shape, type, variant));
        Mirror mirror;
        const int skew = variant / 8;
        const auto arithmetic = ArithmeticFor(type, /*with_c=*/true);
        std::vector<ops::Product<Tensor>> products;
        void* addresses[4][kCount];
        for (int i = 0; i < kCount; ++i) {
          const auto member =
              products.emplace_back(PlainProduct(mirror, shape, type, type, variant, skew, true))
                  .Map(mirror);
          addresses[0][i] = member.a.elements.data;
          addresses[1][i] = member.b.elements.data;
          addresses[2][i] = member.results.c.data;
          addresses[3][i] = member.results.d.data;
        }
        const auto* table =
            static_cast<void* const(*)[kCount]>(mirror.Table(std::as_bytes(std::span(addresses))));
        mirror.Upload();
        GEMMD_EXPECT_CUDA(
            TinyGemm(arithmetic, products[0],
                     {table[0], table[1], table[2], table[3], kCount, skew ? BitsOf(type) / 8 : 16},
                     nullptr));
        for (const auto& product : products) cpu::Multiply(arithmetic, product);
        mirror.ExpectSame();
        if (HasFailure()) return;
      }
    }
  }
}

TEST_F(KernelTest, MultipliesMixedShapesInOneLaunch) {
  constexpr Shape kShapes[] = {{1, 1, 1},   {16, 16, 16},  {128, 128, 64}, {136, 72, 200},
                               {8, 264, 8}, {33, 129, 65}, {257, 7, 131},  {1, 40, 300},
                               {40, 1, 24}, {48, 56, 1}};
  for (const auto& [type, result] :
       {std::pair(kBF16, kBF16), std::pair(kF16, kF16), std::pair(kBF16, kF32)}) {
    SCOPED_TRACE(Describe({}, result, 0));
    Mirror mirror;
    const bool with_c = result != kBF16;
    const auto arithmetic = ArithmeticFor(type, with_c);
    std::vector<ops::Product<Tensor>> products;
    std::vector<ops::Product<Tensor>> twins;
    // More tiles than blocks, so that a block's ring runs on from one to the next.
    for (int variant = 0; variant < 48; ++variant) {
      for (const Shape shape : kShapes) {
        // Leading dimensions that are aligned while the rows are not whole vectors, too.
        const int skew = std::array{0, 1, 0, 7, 8, 2}[variant / 8];
        products.push_back(PlainProduct(mirror, shape, type, result, variant, skew, with_c));
        ASSERT_TRUE(MixedGemmTakes(arithmetic, twins.emplace_back(products.back().Map(mirror))));
      }
    }
    const WorkList list = PackMixedGemm(twins);
    const void* table = mirror.Table(list.table);
    mirror.Upload();
    GEMMD_EXPECT_CUDA(MixedGemm(arithmetic, type, result, list, table, nullptr));
    for (const auto& product : products) cpu::Multiply(arithmetic, product);
    mirror.ExpectSame();
  }
}

TEST_F(HopperTest, MultipliesFewRowsByNarrowWeights) {
  using enum Recipe;
  for (const Recipe recipe :
       {kNone, kPerTensor, kPerLine, kBlock1d, kBlock2d, kMxfp8, kMxfp4, kNvfp4}) {
    for (const Shape shape : {Shape{1, 1, 32}, Shape{5, 131, 2208}, Shape{16, 64, 128},
                              Shape{19, 2100, 96}, Shape{7, 4300, 160}, Shape{9, 3, 4256}}) {
      for (int variant = 0; variant < 2 && !HasFailure(); ++variant) {
        const DataType type = variant == 1 && recipe != kMxfp8 && recipe != kMxfp4 ? kF16 : kBF16;
        SCOPED_TRACE(Describe(shape, type, variant) << ", recipe " << static_cast<int>(recipe));
        Mirror mirror;
        const int64_t batch = 1 + variant;
        const Layout d = PaddedLayout(variant ? kF32 : type, shape.m, shape.n, variant, 1, batch);
        const auto arithmetic = ArithmeticFor(type, /*with_c=*/true);
        const ops::Product<Tensor> product = {
            {mirror.Input(PaddedLayout(type, shape.m, shape.k, false, 8, batch), 0, -2, 3)},
            Transposed(NarrowLines(mirror, recipe, shape.n, shape.k,
                                   variant && HasByteScales(recipe), batch)),
            {mirror.Input(d), mirror.Input(d), mirror.Output(d), mirror.Output(d)}};
        ASSERT_TRUE(FewRowsGemmTakes(arithmetic, product.Map(mirror)));
        mirror.Upload();
        GEMMD_EXPECT_CUDA(FewRowsGemm(arithmetic, product.Map(mirror), nullptr));
        cpu::Multiply(arithmetic, product);
        mirror.ExpectSame();
      }
    }
  }
}

TEST_F(HopperTest, MultipliesSplitOperands) {
  for (const Shape shape :
       {Shape{1, 1, 1}, Shape{128, 128, 64}, Shape{130, 259, 201}, Shape{1700, 129, 7}}) {
    for (int variant = 0; variant < 8 && !HasFailure(); ++variant) {
      SCOPED_TRACE(Describe(shape, kF32, variant));
      Mirror mirror;
      const auto arithmetic = ArithmeticFor(kF32, /*with_c=*/true);
      const auto product = PlainProduct(mirror, shape, kF32, kF32, variant, variant % 3, true);
      // One element needs all three pieces, and one leaves its band to the general kernel.
      FloatAt(product.a.elements, 0, 0, 0) = 0x5A5A5;
      if (variant % 2 == 1) FloatAt(product.b.elements, 0, 0, shape.n - 1) = INFINITY;
      const Workspace workspace(SplitGemmWorkspaceBytes(shape.m, shape.n, shape.k));
      ASSERT_TRUE(SplitGemmTakes(arithmetic, product.Map(mirror)));
      mirror.Upload();
      GEMMD_EXPECT_CUDA(SplitGemm(arithmetic, product.Map(mirror), workspace.get(), nullptr));
      cpu::Multiply(arithmetic, product);
      mirror.ExpectSame();
    }
  }
}

TEST_F(HopperTest, MultipliesSplitOperandsByOnesThatBf16Holds) {
  constexpr Shape kShape = {130, 260, 448};
  for (const Recipe recipe : {Recipe::kNone, Recipe::kPerTensor, Recipe::kPerLine, Recipe::kBlock1d,
                              Recipe::kMxfp8, Recipe::kNvfp4}) {
    for (int variant = 0; variant < 8 && !HasFailure(); ++variant) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(recipe) << ", variant " << variant);
      Mirror mirror;
      auto product = PlainProduct(mirror, kShape, kF32, kF32, variant, 0, /*with_c=*/false);
      FloatAt(product.a.elements, 0, 0, 0) = 0x5A5A5;
      // As rows of k, the same matrix has its scales across k.
      product.b = variant & 2 ? Transposed(NarrowLines(mirror, recipe, kShape.n, kShape.k))
                              : NarrowLines(mirror, recipe, kShape.k, kShape.n);
      const Workspace workspace(SplitGemmWorkspaceBytes(kShape.m, kShape.n, kShape.k));
      ASSERT_TRUE(SplitGemmTakes({}, product.Map(mirror)));
      mirror.Upload();
      GEMMD_EXPECT_CUDA(SplitGemm({}, product.Map(mirror), workspace.get(), nullptr));
      cpu::Multiply({}, product);
      mirror.ExpectClose(product.results.d, 1e-6, /*least=*/1);
    }
  }
}

struct Mixture {
  ops::GroupedRows<Tensor> rows;
  std::vector<ops::Experts<Tensor>> experts;

  // Bit 0 of `variant` makes a list instead of a stack, and bit 1 picks the other order or scales.
  Mixture(Mirror& mirror, const std::vector<int64_t>& sizes, int64_t n, int64_t k, DataType type,
          DataType result, int variant) {
    const int64_t groups = std::ssize(sizes);
    rows.offsets = mirror.Input(Layout::RowMajor(kI64, 1, groups + 1), 0, 0, 0);
    auto* offsets = static_cast<int64_t*>(rows.offsets.data);
    for (int64_t g = 0; g < groups; ++g) offsets[g + 1] = offsets[g] + sizes[g];
    const int64_t m = offsets[groups] + 3;
    const bool other = variant & 2;
    rows.accumulator = ops::AccumulatorFor({type, result});
    rows.a = IsFp8(type) ? NarrowLines(mirror, other ? Recipe::kPerLine : Recipe::kBlock1d, m, k)
                         : ScaledTensor{mirror.Input(Layout::RowMajor(type, m, k), 0, -2, 3)};
    rows.d = mirror.Output(PaddedLayout(result, m, n, false, 8));
    const int64_t batch = variant & 1 ? 1 : groups;
    for (int64_t g = 0; g < groups; g += batch) {
      ScaledTensor b =
          IsFp8(type)
              ? Transposed(NarrowLines(mirror, other ? Recipe::kPerTensor : Recipe::kBlock2d, n, k,
                                       false, batch))
              : ScaledTensor{mirror.Input(PaddedLayout(type, k, n, !other, 0, batch), 0, -2, 3)};
      experts.push_back({b});
    }
  }

  Mixture Map(const Mirror& mirror) const {
    Mixture twin = *this;
    twin.rows = rows.Map(mirror);
    for (auto& some : twin.experts) some = some.Map(mirror);
    return twin;
  }
};

void LaunchOnHopper(const Mixture& twin) {
  ASSERT_TRUE(GroupedGemmTakes(twin.rows, twin.experts));
  WorkList list;
  GEMMD_EXPECT_CUDA(PackGroupedGemm(twin.experts, list));
  const Workspace table(list.entries * WorkList::kMostBytesPerEntry);
  GEMMD_EXPECT_CUDA(
      cudaMemcpy(table.get(), list.table.data(), list.table.size(), cudaMemcpyHostToDevice));
  GEMMD_EXPECT_CUDA(GroupedGemm(twin.rows, twin.experts, table.get(), nullptr));
}

TEST_F(HopperTest, MultipliesGroups) {
  // Every height of tile, with empty groups, more groups than a warp looks at and more tiles than
  // blocks.
  std::vector<int64_t> many(100);
  for (int g = 0; g < 100; ++g) many[g] = g % 3 == 0 ? 0 : g < 50 ? g * 16 / 3 - g % 2 : g % 7;
  const struct {
    std::vector<int64_t> sizes;
    int64_t n;
    int64_t k;
  } layers[] = {{{0}, 8, 16}, {{1, 0, 257}, 136, 1424}, {many, 264, 144}, {{2100, 17}, 520, 32}};
  for (const auto& [type, result] :
       {std::pair(kBF16, kBF16), std::pair(kF16, kF32), std::pair(kF8E4M3, kF16)}) {
    for (const auto& [sizes, n, k] : layers) {
      for (int variant = 0; variant < 4 && !HasFailure(); ++variant) {
        SCOPED_TRACE(Describe({std::ssize(sizes), n, k}, type, variant));
        Mirror mirror;
        const Mixture mixture(mirror, sizes, n, k, type, result, variant);
        mirror.Upload();
        LaunchOnHopper(mixture.Map(mirror));
        cpu::Multiply(mixture.rows, mixture.experts);
        mirror.ExpectSame();
      }
    }
  }
}

TEST_F(HopperTest, LeavesSkippedGroupsAlone) {
  Mirror mirror;
  Mixture mixture(mirror, {5, 9}, 16, 16, kBF16, kBF16, 0);
  mixture.rows.skip = mirror.Input(Layout::RowMajor(kI64, 1, 1));
  const Mixture twin = mixture.Map(mirror);
  const WorkList list = PackGeneralGemm(twin.rows, twin.experts);
  const void* table = mirror.Table(list.table);
  mirror.Upload();
  LaunchOnHopper(twin);
  GEMMD_EXPECT_CUDA(GeneralGemm(twin.rows, list, table, nullptr));
  mirror.ExpectSame();
}

// Uploads the mirror first.
void LaunchMixed(Mirror& mirror, const Mixture& twin) {
  ASSERT_TRUE(MixedGemmTakes(twin.rows, twin.experts));
  const WorkList list = PackMixedGemm(twin.rows, twin.experts);
  const void* table = mirror.Table(list.table);
  const Workspace tiles(MixedGemmWorkspaceBytes(twin.rows));
  mirror.Upload();
  GEMMD_EXPECT_CUDA(MixedGemm(twin.rows, list, table, tiles.get(), nullptr));
}

TEST_F(KernelTest, MultipliesGroupsOnAnyTensorCores) {
  const struct {
    std::vector<int64_t> sizes;
    int64_t n;
    int64_t k;
  } layers[] = {{{0}, 8, 16},
                {{0, 3, 125, 0, 0, 257, 1, 128, 0}, 136, 208},
                {{127, 2, 130}, 131, 67},
                {std::vector<int64_t>(70, 2), 520, 1}};
  for (const auto& [type, result] : {std::pair(kBF16, kBF16), std::pair(kF16, kF32)}) {
    for (const auto& [sizes, n, k] : layers) {
      for (int variant = 0; variant < 8 && !HasFailure(); ++variant) {
        SCOPED_TRACE(Describe({std::ssize(sizes), n, k}, type, variant));
        Mirror mirror;
        Mixture mixture(mirror, sizes, n, k, type, result, variant);
        for (auto& [b] : mixture.experts) {
          if (variant & 4)
            b.multiplier = mirror.Input(Layout::RowMajor(kF32, 1, 1, b.elements.batch));
        }
        LaunchMixed(mirror, mixture.Map(mirror));
        cpu::Multiply(mixture.rows, mixture.experts);
        mirror.ExpectSame();
      }
    }
  }
}

TEST_F(KernelTest, LeavesSkippedGroupsAloneOnAnyTensorCores) {
  Mirror mirror;
  Mixture mixture(mirror, {5, 9}, 16, 16, kBF16, kBF16, 0);
  mixture.rows.skip = mirror.Input(Layout::RowMajor(kI64, 1, 1));
  LaunchMixed(mirror, mixture.Map(mirror));
  mirror.ExpectSame();
}

TEST_F(KernelTest, MultipliesGroupsOfAnyType) {
  for (const auto& [type, result] :
       {std::pair(kF64, kF64), std::pair(kI8, kI32), std::pair(kF8E4M3, kF32)}) {
    for (int variant = 0; variant < 4 && !HasFailure(); ++variant) {
      SCOPED_TRACE(Describe({}, type, variant));
      Mirror mirror;
      const Mixture mixture(mirror, {0, 3, 61, 0, 0, 130, 1, 64, 0}, 67, 131, type, result,
                            variant);
      const Mixture twin = mixture.Map(mirror);
      const WorkList list = PackGeneralGemm(twin.rows, twin.experts);
      const void* table = mirror.Table(list.table);
      mirror.Upload();
      GEMMD_EXPECT_CUDA(GeneralGemm(twin.rows, list, table, nullptr));
      cpu::Multiply(mixture.rows, mixture.experts);
      mirror.ExpectSame();
    }
  }
}

}  // namespace
}  // namespace gemmd::kernels
