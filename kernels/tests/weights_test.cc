// The kernels for narrow weights against the CPU backend: every format, height of tile, alignment
// and way of sharing k.
#include <vector>

#include "gemmd/kernels/weights_gemm.h"
#include "kernels/tests/products.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

namespace cpu = server::cpu;
using enum DataType;

struct Format {
  DataType rows;
  DataType weights;
  Recipe recipe;
  Recipe row_recipe = Recipe::kNone;
};

constexpr Format kFormats[] = {{kBF16, kF8E4M3, Recipe::kBlock2d},
                               {kF16, kF8E4M3, Recipe::kBlock1d},
                               {kBF16, kF8E5M2, Recipe::kPerTensor},
                               {kF16, kF8E5M2, Recipe::kNone},
                               {kBF16, kI8, Recipe::kPerLine},
                               {kF16, kI8, Recipe::kBlock1d},
                               {kBF16, kF8E4M3, Recipe::kMxfp8},
                               {kF16, kF8E5M2, Recipe::kMxfp8},
                               {kBF16, kF4E2M1, Recipe::kMxfp4},
                               {kF16, kF4E2M1, Recipe::kMxfp4},
                               {kBF16, kF4E2M1, Recipe::kNvfp4},
                               {kF16, kF4E2M1, Recipe::kNvfp4},
                               {kF8E4M3, kF8E4M3, Recipe::kBlock2d, Recipe::kBlock1d},
                               {kF8E4M3, kF8E4M3, Recipe::kPerLine, Recipe::kPerTensor}};

testing::Message Describe(const Format& format, Shape shape) {
  testing::Message message;
  message << shape.m << " x " << shape.n << " x " << shape.k << ", " << NameOf(format.rows)
          << " by " << NameOf(format.weights) << " in recipe " << static_cast<int>(format.recipe);
  return message;
}

ScaledTensor Rows(Mirror& mirror, const Format& format, Shape shape, int64_t batch) {
  if (format.row_recipe != Recipe::kNone)
    return NarrowLines(mirror, format.row_recipe, shape.m, shape.k, false, batch);
  const Layout layout = PaddedLayout(format.rows, shape.m, shape.k, shape.m % 2, 1, batch);
  return {mirror.Input(layout, 1, -2, 3)};
}

ScaledTensor Weights(Mirror& mirror, const Format& format, Shape shape, int64_t batch) {
  const bool swizzled = HasByteScales(format.recipe) && shape.m % 2 == 0;
  ScaledTensor weights = NarrowLines(mirror, format.recipe, shape.n, shape.k, swizzled, batch);
  if (format.weights != kF4E2M1) {
    weights.elements = mirror.Input(Layout::RowMajor(format.weights, shape.n, shape.k, batch),
                                    shape.k % 16 / 2, -3, 4);
  }
  return Transposed(weights);
}

void ExpectProduct(Mirror& mirror, const ops::Arithmetic<Tensor>& arithmetic,
                   const ops::Product<Tensor>& product) {
  const ops::Product<Tensor> twin = product.Map(mirror);
  ASSERT_TRUE(WeightsGemmTakes(arithmetic, twin));
  const Workspace workspace(WeightsGemmWorkspaceBytes(twin));
  mirror.Upload();
  GEMMD_EXPECT_CUDA(WeightsGemm(arithmetic, twin, workspace.get(), nullptr));
  cpu::Multiply(arithmetic, product);
  mirror.ExpectClose(product.results.d, 0);
}

TEST_F(HopperTest, MultipliesAnyRowsByNarrowWeights) {
  // The last two have more tiles than blocks, and many bands.
  constexpr Shape kShapes[] = {{1, 1, 2},       {5, 131, 2210},  {30, 64, 1280}, {47, 40, 1418},
                               {90, 130, 102},  {128, 17, 1312}, {151, 20, 416}, {201, 130, 640},
                               {250, 34, 1300}, {1, 17000, 18},  {1500, 9, 134}};
  for (const Format& format : kFormats) {
    for (const Shape shape : kShapes) {
      SCOPED_TRACE(Describe(format, shape));
      Mirror mirror;
      const int64_t batch = 2;
      const DataType result = shape.m % 2 ? kF32 : kBF16;
      const Layout d = PaddedLayout(result, shape.m, shape.n, shape.m % 3 == 0, shape.m % 5, batch);
      ExpectProduct(mirror, ArithmeticFor(kF32, /*with_c=*/true),
                    {Rows(mirror, format, shape, batch),
                     Weights(mirror, format, shape, batch),
                     {mirror.Input(d), mirror.Input(d), mirror.Output(d), mirror.Output(d)}});
      if (HasFailure()) return;
    }
  }
}

TEST_F(HopperTest, SharesTheTilesThatWouldLeaveTheLastWaveShort) {
  constexpr Shape kShape = {1, 280 * 128, 1156};
  Mirror mirror;
  const Format format = {kBF16, kF4E2M1, Recipe::kMxfp4};
  ExpectProduct(mirror, {},
                {Rows(mirror, format, kShape, 1),
                 Weights(mirror, format, kShape, 1),
                 {.d = mirror.Output(Layout::RowMajor(kF32, kShape.m, kShape.n))}});
}

TEST_F(HopperTest, DecodesEveryCodeOfAWeightAndEveryBitOfARow) {
  constexpr Shape kShape = {3, 256, 2};
  for (const Format& format : kFormats) {
    SCOPED_TRACE(Describe(format, kShape));
    Mirror mirror;
    const ops::Product<Tensor> product = {
        Rows(mirror, format, kShape, 1),
        Weights(mirror, format, kShape, 1),
        {.d = mirror.Output(Layout::RowMajor(kF32, kShape.m, kShape.n))}};
    // Each result is a single term. An infinite E5M2 would meet a zero in a row that is split.
    const bool may_be_infinite = format.rows != kF16 || format.recipe != Recipe::kMxfp8;
    for (int j = 0; j < kShape.n; ++j) {
      Store(product.b.elements, 0, 1, j, 0.0F);
      auto& code =
          static_cast<uint8_t*>(product.b.elements.data)[BytesOf(format.weights, j * kShape.k)];
      code = format.weights == kF4E2M1 ? j % 16 : j % 128 != 0x7C || may_be_infinite ? j : 0;
    }
    for (int i = 0; i < kShape.m; ++i)
      Store(product.a.elements, 0, i, 0, std::array{2047.0F, -0x1.7FCp-14F, 1.0F}[i]);
    ExpectProduct(mirror, {}, product);
  }
}

TEST_F(HopperTest, MultipliesGroupsByNarrowExperts) {
  std::vector<int64_t> many(300);
  for (int g = 0; g < 300; ++g) many[g] = g % 3 == 0 ? 0 : g % 97 == 1 ? 45 : g % 7;
  const struct {
    std::vector<int64_t> sizes;
    int64_t n;
    int64_t k;
  } layers[] = {{{0}, 8, 16}, {{1, 0, 257}, 9, 1426}, {many, 10, 48}, {{5, 2, 0, 3}, 130, 1280}};
  for (const Format& format : kFormats) {
    for (const auto& [sizes, n, k] : layers) {
      for (const int variant : {0, 1, 2}) {
        const int64_t groups = std::ssize(sizes);
        Mirror mirror;
        ops::GroupedRows<Tensor> rows;
        rows.offsets = mirror.Input(Layout::RowMajor(kI64, 1, groups + 1), 0, 0, 0);
        auto* offsets = static_cast<int64_t*>(rows.offsets.data);
        for (int64_t g = 0; g < groups; ++g) offsets[g + 1] = offsets[g] + sizes[g];
        const Shape shape = {offsets[groups] + 3 + variant, n, k};
        SCOPED_TRACE(Describe(format, shape) << ", variant " << variant);
        rows.a = Rows(mirror, format, shape, 1);
        rows.d = mirror.Output(PaddedLayout(variant ? kF32 : kBF16, shape.m, n, false, variant));
        if (variant == 2) rows.skip = mirror.Input(Layout::RowMajor(kI64, 1, 1));
        std::vector<ops::Experts<Tensor>> experts;
        std::vector<ops::Experts<Tensor>> twins;
        const int64_t batch = variant == 1 && groups < 10 ? 1 : groups;
        for (int64_t g = 0; g < groups; g += batch)
          twins.push_back(experts.emplace_back(Weights(mirror, format, shape, batch)).Map(mirror));

        const ops::GroupedRows<Tensor> twin = rows.Map(mirror);
        ASSERT_TRUE(WeightsGemmTakes(twin, twins));
        const WorkList list = PackWeightsGemm(twins);
        const void* table = list.table.empty() ? nullptr : mirror.Table(list.table);
        const Workspace workspace(WeightsGemmWorkspaceBytes(twin, twins));
        mirror.Upload();
        GEMMD_EXPECT_CUDA(WeightsGemm(twin, twins, table, workspace.get(), nullptr));
        if (variant != 2) cpu::Multiply(rows, experts);
        mirror.ExpectClose(rows.d, 0);
        if (HasFailure()) return;
      }
    }
  }
}

}  // namespace
}  // namespace gemmd::kernels
