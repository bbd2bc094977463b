// The reference against values worked out on paper, and its comparisons against wrong answers.
#include <gtest/gtest.h>

#include "tests/reference/product.h"
#include "tests/reference/scales.h"

namespace gemmd::test {
namespace {

TEST(ReferenceTest, EncodesKnownValues) {
  const struct {
    Type type;
    Real value;
    char code;
  } cases[] = {{kE4m3, 17, '\x58'},      {kE4m3, 19, '\x5A'},    {kE4m3, kInf, '\x7E'},
               {kE4m3, 0x1p-9L, '\x01'}, {kE5m2, 57344, '\x7B'}, {kE5m2, -kInf, '\xFB'},
               {kE2m1, 2.5, '\x04'},     {kE2m1, 5, '\x06'},     {kE2m1, -0.1, '\x08'},
               {kE8m0, 0.25, 125}};
  for (const auto& [type, value, code] : cases) {
    std::string byte(1, 0);
    Store(type, byte, 0, value);
    EXPECT_EQ(byte[0], code) << Name(type) << " " << value;
  }
  EXPECT_EQ(Load(kE2m1, "\xF3", 0), Number(1.5));
  EXPECT_EQ(Load(kE2m1, "\xF3", 1), Number(-6));
}

TEST(ReferenceTest, QuantizesKnownValues) {
  // The last element of a row that starts with `first`, after a round trip.
  const auto round_trip = [](Recipe recipe, Real first, Real last) {
    v1::Quantization how;
    how.set_recipe(recipe);
    const Dense row = Rounded(kF32, {1, 32}, [&](At at) {
      return at.j == 0 ? first : at.j == 30 ? 3 : at.j == 31 ? last : 0;
    });
    return Dequantize(Quantize(row, how, DefaultElementType(recipe)), kF32).elements.back();
  };
  EXPECT_EQ(round_trip(kBlock1d, 0, 2.9), Number(3));
  EXPECT_EQ(round_trip(kMxfp8, 0, 500), Number(512));
  EXPECT_EQ(round_trip(kMxfp4, 0, 7), Number(8));
  EXPECT_EQ(round_trip(kNvfp4, 21, 1.3), Number(1.5));
  EXPECT_EQ(ScaleGrid(kMxfp8, false, {200, 160}).SwizzledIndex(165, 4), 1620);
  EXPECT_EQ(ScaleGrid(kMxfp8, true, {160, 200}).CompactIndex(165, 4), 1189);
}

TEST(ReferenceTest, TellsLostPrecisionFromRounding) {
  Rng rng(GTEST_FLAG_GET(random_seed));
  const auto rounded = [](const Dense& matrix, Type through) {
    return Rounded(matrix.type, matrix.shape, [&](At at) { return Round(through, matrix[at]); });
  };
  ProductTerms terms{.a = Random(kF32, {40, 256}, Values::kFull, rng),
                     .b = Random(kF32, {256, 40}, Values::kFull, rng),
                     .result = kF32};
  Expected want = Multiply(terms);
  EXPECT_EQ(Mismatch(rounded(want.values, kF32), want), "");
  EXPECT_NE(Mismatch(Filled(kF32, want.values.shape, kNan), want), "");

  // F16 has the mantissa of TF32.
  terms.a = rounded(terms.a, kF16);
  EXPECT_NE(Mismatch(rounded(Multiply(terms).values, kF32), want), "");

  want.values.type = kBf16;
  EXPECT_EQ(Mismatch(rounded(want.values, kBf16), want), "");
  EXPECT_NE(Mismatch(rounded(want.values, kF16), want), "") << "rounded twice";
}

}  // namespace
}  // namespace gemmd::test
