// Quantize, bit for bit, and Dequantize.
#include <cfloat>
#include <cmath>

#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

struct QuantizeCase {
  Recipe recipe;
  bool columnwise = false;
  bool swizzled = false;
  Type type = kNoType;
  std::string settings;  // More of the Quantization, as text.
  std::optional<Dense> given;
  Storage from;
  Place to = Place::kInline;
};

class QuantizeTest : public ServerTest {
 protected:
  // Checks the encoding, and that the reply decodes as it stands.
  void CheckQuantize(const Dense& input, const QuantizeCase& c) {
    Case("quantize", [&] {
      v1::Op op;
      v1::QuantizeOp& quantize = *op.mutable_quantize();
      v1::Quantization& how = *quantize.mutable_quantization();
      MergeText(c.settings, how);
      how.set_recipe(c.recipe);
      how.set_orientation(OrientationOf(c.columnwise));
      if (c.swizzled) how.set_layout(v1::SCALE_LAYOUT_SWIZZLED);
      if (c.given)
        *how.mutable_scale() = Put(server(), c.columnwise ? Transposed(*c.given) : *c.given);
      *quantize.mutable_input() = Put(server(), input, c.from);
      quantize.mutable_amax();
      quantize.mutable_output()->set_type(c.type);
      if (c.to == Place::kNewBuffer) quantize.mutable_output()->mutable_new_buffer();
      if (c.to == Place::kBuffer) {
        const std::string poison(input.shape.size() + (64 << 10), kPoison);
        quantize.mutable_output()->mutable_buffer()->set_id(server().Upload(poison));
      }
      SCOPED_TRACE(Brief(op));

      const v1::QuantizeResult result = server().Run(op).quantize();
      const Quantized want =
          Quantize(input, how, c.type == kNoType ? DefaultElementType(c.recipe) : c.type, c.given);
      ASSERT_TRUE(Right(ScalesMismatch(server(), result.output().scales(), want, c.swizzled)));
      ASSERT_TRUE(Right(BitMismatch(Read(server(), result.output()), want.elements)));
      EXPECT_TRUE(Right(Mismatch(Read(server(), result.amax()), Amax(input))));
      if (input.shape.rows > 1 && input.shape.cols > 1) {
        EXPECT_EQ(result.output().order() == v1::ORDER_COLUMN_MAJOR,
                  c.columnwise && c.recipe != kMxfp8);
      }
      CheckDequantize(result.output(), Dequantize(want, kF32));
    });
  }

  void CheckDequantize(const v1::Matrix& input, const Dense& want, Storage to = {}) {
    const Destination destination(server(), want.type, want.shape, to);
    v1::Op op;
    *op.mutable_dequantize()->mutable_input() = input;
    *op.mutable_dequantize()->mutable_output() = destination.output();
    std::vector<Real> two_roundings;
    two_roundings.reserve(want.elements.size());
    for (const Number x : want.elements) {
      two_roundings.push_back(std::abs(x.real()) * FLT_EPSILON + FLT_TRUE_MIN);
    }
    const Dense got = destination.Fetch(server().Run(op).dequantize().output());
    EXPECT_TRUE(Right(Mismatch(got, want, two_roundings))) << " | " << Brief(op);
  }

  // Magnitudes change from block to block, so that a scale in the wrong place shows.
  Dense Varied(Type type, Shape shape) {
    const Dense exponents =
        Random(kI8, {CeilDiv(shape.rows, 16), CeilDiv(shape.cols, 16), shape.batch},
               Values::kSmallIntegers, rng_);
    const Dense unit = Random(kF64, shape, Values::kFull, rng_);
    return Rounded(type, shape, [&](At at) {
      const auto exponent = static_cast<int>(exponents[{at.b, at.i / 16, at.j / 16}].real());
      return std::ldexp(unit[at].real(), 2 * exponent);
    });
  }
};
GEMMD_SERVER_SUITE(QuantizeTest);

TEST_P(QuantizeTest, EncodesEveryRecipeOrientationAndLayout) {
  const Dense inputs[] = {Varied(kF32, {2, 2}), Varied(kF32, {134, 150}), Varied(kBf16, {128, 256}),
                          Varied(kF16, {18, 34, 3})};
  for (const Recipe recipe : kRecipes) {
    for (const bool columnwise : {false, true}) {
      for (const Dense& input : inputs) {
        CheckQuantize(input, {recipe, columnwise});
        if (CanSwizzle(recipe)) CheckQuantize(input, {recipe, columnwise, /*swizzled=*/true});
      }
    }
  }
}

TEST_P(QuantizeTest, EncodesOtherElementTypesAndOddShapes) {
  const Dense input = Varied(kF64, {35, 131});
  for (const Recipe recipe : {kPerTensor, kPerLine, kBlock1d, kBlock2d, kMxfp8}) {
    for (const bool columnwise : {false, true}) {
      CheckQuantize(input, {.recipe = recipe, .columnwise = columnwise, .type = kE5m2});
      if (recipe == kMxfp8) continue;
      CheckQuantize(input, {.recipe = recipe, .columnwise = columnwise, .type = kI8});
    }
  }
}

TEST_P(QuantizeTest, ReadsAndWritesBuffers) {
  const Dense input = Varied(kBf16, {40, 160});
  for (const Recipe recipe : kRecipes) {
    for (const Place to : {Place::kBuffer, Place::kNewBuffer}) {
      const bool other = to == Place::kBuffer;
      CheckQuantize(
          input, {.recipe = recipe,
                  .swizzled = other && CanSwizzle(recipe),
                  .from = {.place = Place::kBuffer, .column_major = other, .pad = 1, .offset = 1},
                  .to = to});
    }
  }
}

TEST_P(QuantizeTest, FollowsTheRulesAtTheExtremes) {
  // What a row holds besides zeros: ties, the limits of the formats, and numbers that are none.
  const std::vector<std::vector<Real>> rows = {{0, -0.0L},       {448, 17, 19, -0x1p-10L, 0x3p-10L},
                                               {500, 1},         {6, 2.5, 5, -0.1, 0.25, 0.75},
                                               {7, 1},           {kNan, 3, 1.3},
                                               {kNan},           {kInf, -kInf, 1, 1000},
                                               {FLT_MAX, 1e30L}, {FLT_MIN, -FLT_MIN / 4},
                                               {FLT_TRUE_MIN},   {1e-36L, -3e-37L}};
  for (const Recipe recipe : kRecipes) {
    for (const std::vector<Real>& row : rows) {
      SCOPED_TRACE(absl::StrCat("the row that starts with ", static_cast<double>(row[0])));
      CheckQuantize(
          Rounded(kF32, {2, 32},
                  [&](At at) { return at.i == 1 && at.j < std::ssize(row) ? row[at.j] : 0; }),
          {recipe});
    }
  }
}

TEST_P(QuantizeTest, HonorsPowerOfTwoAndTheAmaxFloor) {
  const Dense input = Varied(kF32, {20, 140});
  for (const Recipe recipe : {kPerTensor, kPerLine, kBlock1d, kBlock2d}) {
    for (const char* settings : {"power_of_two: true", "power_of_two: false", "amax_floor: 100",
                                 "power_of_two: false amax_floor: 0.3"}) {
      CheckQuantize(input, {.recipe = recipe, .settings = settings});
    }
  }
}

TEST_P(QuantizeTest, SaturatesUnderAGivenScale) {
  const Dense input = Varied(kF32, {48, 48});
  const Dense per_line = Exact(kF32, {48, 1}, [](At at) { return std::ldexp(1.0, -at.i % 9); });
  for (const bool columnwise : {false, true}) {
    CheckQuantize(
        input, {.recipe = kPerTensor, .columnwise = columnwise, .given = Filled(kF32, {}, 0x1p-6)});
    CheckQuantize(input,
                  {.recipe = kNvfp4, .columnwise = columnwise, .given = Filled(kF32, {}, 0x1p-9)});
    CheckQuantize(input, {.recipe = kPerLine, .columnwise = columnwise, .given = per_line});
  }
}

TEST_P(QuantizeTest, DequantizesEveryFormOfScales) {
  constexpr Type kResults[] = {kF32, kBf16, kF16, kF64};
  for (const Recipe recipe : kRecipes) {
    for (const bool columnwise : {false, true}) {
      for (int form = 0; form < (CanSwizzle(recipe) ? 5 : 4); ++form) {
        Case("dequantize", [&] {
          const Shape shape = form % 2 == 0 ? Shape{134, 150} : Shape{32, 160, 2};
          const Quantized input = RandomQuantized(recipe, columnwise, DefaultElementType(recipe),
                                                  shape, Values::kFull, rng_);
          const Storage from{.place = Place::kBuffer, .column_major = columnwise, .pad = 2 * form};
          CheckDequantize(Put(server(), input, from, static_cast<ScaleForm>(form)),
                          Dequantize(input, kResults[rng_() % 4]),
                          {.place = Place::kBuffer, .column_major = rng_() % 2 == 0, .pad = form});
        });
      }
    }
  }
}

TEST_P(QuantizeTest, DequantizesEveryMxScaleByte) {
  const Quantized input{kMxfp8, false, Random(kE4m3, {256, 32}, Values::kFull, rng_),
                        Exact(kE8m0, {256, 1}, [](At at) {
                          return at.i == 255 ? kNan : std::ldexp(1.0L, at.i - 127);
                        })};
  for (const Type type : {kF32, kBf16}) {
    CheckDequantize(Put(server(), input, {}, ScaleForm::kSwizzled), Dequantize(input, type));
  }
}

TEST_P(QuantizeTest, WindowsTakeTheirOwnScales) {
  for (const Recipe recipe : kRecipes) {
    for (const bool swizzled : {false, true}) {
      if (swizzled && !CanSwizzle(recipe)) continue;
      Case("window", [&] {
        const Quantized input = RandomQuantized(recipe, false, DefaultElementType(recipe),
                                                {140, 150}, Values::kFull, rng_);
        v1::Matrix matrix =
            Put(server(), input, kResident, swizzled ? ScaleForm::kSwizzled : ScaleForm::kPadded);
        const int64_t col = swizzled ? 0 : 128;
        matrix.mutable_window()->set_row(128);
        matrix.mutable_window()->set_col(col);
        const Dense whole = Dequantize(input, kF32);
        CheckDequantize(matrix, Exact(kF32, {12, 150 - col},
                                      [&](At at) { return whole[{0, 128 + at.i, col + at.j}]; }));
      });
    }
  }
}

}  // namespace
}  // namespace gemmd::test
