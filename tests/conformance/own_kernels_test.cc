// Products of the sizes and forms that the GPU gives to its specialised kernels, with values that
// use every bit.
#include <cmath>
#include <limits>

#include "absl/strings/match.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class OwnKernelsTest : public ServerTest {
 protected:
  // On a Hopper GPU, checks that `kernel` is among those that ran.
  void ExpectKernel(const v1::CallStats& stats, std::string_view kernel) {
    if (server().Call(v1::GetServerInfoRequest()).compute_capability() == "9.0") {
      EXPECT_TRUE(absl::StrContains(stats.kernel(), kernel)) << stats.kernel();
    }
  }

  void CheckBy(std::string_view kernel, const GemmCase& gemm,
               v1::Precision precision = v1::PRECISION_UNSPECIFIED) {
    const Product product(server(), gemm, rng_);
    auto request = product.StridedRequest();
    request.set_precision(precision);
    const auto reply = server().Call(request);
    EXPECT_TRUE(Right(product.Mismatch(reply)));
    ExpectKernel(reply.stats(), kernel);
  }
};
GEMMD_SERVER_SUITE(OwnKernelsTest);

TEST_P(OwnKernelsTest, MultipliesTinyBatches) {
  for (const Type type : {kF64, kF32, kF16, kBf16}) {
    for (const int64_t side : {3, 8, 13, type == kF64 ? 20 : 24}) {
      GemmCase gemm = Plain({side, side, side}, {type, type, type}, Values::kFull);
      gemm.batch = side > 16 ? 257 : 9;
      gemm.alpha = 0.5;
      gemm.beta = -1;
      gemm.c = {type};
      CheckBy("tiny_gemm", gemm);
    }
  }
}

TEST_P(OwnKernelsTest, MultipliesFewRowsByNarrowWeights) {
  for (const Recipe recipe : kRecipes) {
    for (const bool weights_on_left : {false, true}) {
      GemmCase gemm =
          Plain({3, 130, 416}, {kBf16, DefaultElementType(recipe), kBf16}, Values::kFull);
      gemm.b.recipe = recipe;
      gemm.a.storage.pad = weights_on_left ? 1 : 0;
      if (weights_on_left) {
        std::swap(gemm.a, gemm.b);
        std::swap(gemm.size.m, gemm.size.n);
      }
      gemm.b.transpose = v1::TRANSPOSE_TRANSPOSE;
      gemm.bias = Bias::kPerColumn;
      gemm.activation = v1::ACTIVATION_SILU;
      CheckBy("few_rows_gemm", gemm);
    }
  }
}

TEST_P(OwnKernelsTest, MultipliesManyRowsByNarrowWeightsAtAnyAlignment) {
  for (const Recipe recipe : kRecipes) {
    for (const Type rows : {kBf16, kF16}) {
      GemmCase gemm =
          Plain({37, 50, 1302}, {rows, DefaultElementType(recipe), kF32}, Values::kFull);
      gemm.b.recipe = recipe;
      gemm.b.transpose = v1::TRANSPOSE_TRANSPOSE;
      gemm.bias = Bias::kPerColumn;
      gemm.activation = v1::ACTIVATION_SILU;
      CheckBy("weights_gemm", gemm);
    }
  }
}

TEST_P(OwnKernelsTest, SplitsWeightsWithAScaleForEachTerm) {
  GemmCase gemm =
      Plain({1024, 1026, 256},
            {DefaultElementType(v1::RECIPE_NVFP4), DefaultElementType(v1::RECIPE_PER_LINE), kF32},
            Values::kFull);
  gemm.a.recipe = v1::RECIPE_NVFP4;
  gemm.b.recipe = v1::RECIPE_PER_LINE;
  gemm.d.storage.place = Place::kBuffer;
  CheckBy("split_gemm", gemm);
}

TEST_P(OwnKernelsTest, SplitsOnlyTheSideThatBf16DoesNotHold) {
  for (const Recipe recipe : {kNoRecipe, v1::RECIPE_PER_LINE}) {
    GemmCase gemm = Plain({1024, 1026, 256},
                          {kF32, recipe == kNoRecipe ? kBf16 : DefaultElementType(recipe), kF32},
                          Values::kFull);
    gemm.b.recipe = recipe;
    gemm.b.transpose = v1::TRANSPOSE_TRANSPOSE;
    gemm.d.storage.place = Place::kBuffer;
    CheckBy("split_gemm", gemm, v1::PRECISION_SPLIT);
  }
}

TEST_P(OwnKernelsTest, SplitsF32WithoutLosingMagnitudesOrSpecialValues) {
  constexpr int64_t kSide = 1024;
  constexpr int64_t kDepth = 256;
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  // Magnitudes vary by 2^80 along k and between rows, and some bands reach the ends of F32's range.
  Dense a = Random(kF32, {kSide, kDepth}, Values::kFull, rng_);
  Dense b = Random(kF32, {kDepth, kSide}, Values::kFull, rng_);
  auto exponent = [](int64_t index) { return static_cast<int>(index * 7 % 41) - 20; };
  a = Rounded(kF32, a.shape, [&](At at) {
    const int extreme = at.i == 255 ? -100 : at.i == 383 ? 70 : exponent(at.i);
    return a[at] * std::ldexp(Real{1}, extreme + exponent(at.j));
  });
  b = Rounded(kF32, b.shape, [&](At at) { return b[at] * std::ldexp(Real{1}, -exponent(at.i)); });
  a[{0, 511, 3}] = kInfinity;
  a[{0, 639, 4}] = std::numeric_limits<Real>::quiet_NaN();
  b[{0, 5, 1000}] = -kInfinity;

  v1::GemmRequest request;
  *request.mutable_a() = Put(server(), a, {});
  *request.mutable_b() = Put(server(), b, {});
  request.set_precision(v1::PRECISION_SPLIT);
  const Destination d(server(), kF32, {kSide, kSide}, {});
  *request.mutable_output() = d.output();
  const v1::GemmResponse reply = server().Call(request);
  ExpectKernel(reply.stats(), "split_gemm");

  // The last row of each band of 128.
  const Dense got = d.Fetch(reply.d());
  auto sample = [](const Dense& all) {
    return Exact(kF32, {kSide / 128, all.shape.cols},
                 [&](At at) { return all[{0, 128 * at.i + 127, at.j}]; });
  };
  EXPECT_TRUE(Right(Mismatch(sample(got), Multiply({.a = sample(a), .b = b, .result = kF32}))));
}

}  // namespace
}  // namespace gemmd::test
