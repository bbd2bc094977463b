// Products of quantized operands, and products with quantized results.
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class QuantizedGemmTest : public ServerTest {};
GEMMD_SERVER_SUITE(QuantizedGemmTest);

// Two ragged groups of lines and of blocks, with the even extents that E2M1 needs.
constexpr Size kSmall = {6, 134, 150};
constexpr Size kLargeRagged = {130, 134, 150};

// A and the transpose of B, both with their blocks along k: the form that tensor cores take.
GemmCase Scaled(Size size, Recipe a, Recipe b, Type d, Values values = Values::kSmallIntegers) {
  GemmCase gemm = Plain(size, {DefaultElementType(a), DefaultElementType(b), d}, values);
  gemm.a.recipe = a;
  gemm.b.recipe = b;
  gemm.b.transpose = v1::TRANSPOSE_TRANSPOSE;
  return gemm;
}

TEST_P(QuantizedGemmTest, MultipliesEveryRecipe) {
  for (const Recipe recipe : kRecipes) {
    for (const Size size : {Size{1, 2, 2}, kSmall, kSmallAligned, kLargeAligned, kLargeRagged}) {
      Check(Scaled(size, recipe, recipe, kF32, Values::kFull));
      Check(Scaled(size, recipe, recipe, kBf16));
    }
    if (DefaultElementType(recipe) == kE2m1) continue;
    Check(Scaled(kLargeOdd, recipe, recipe, kF16));
    GemmCase gemm = Scaled(kLargeAligned, recipe, recipe, kF32, Values::kFull);
    gemm.a.type = kE5m2;
    Check(gemm);
  }
}

TEST_P(QuantizedGemmTest, MixesRecipes) {
  for (const Recipe a : kRecipes) {
    for (const Recipe b : kRecipes) {
      if (a == b) continue;
      Check(Scaled(kSmall, a, b, kF32, Values::kFull));
      Check(Scaled({64, 144, 256}, a, b, kF32, Values::kFull));
    }
  }
}

TEST_P(QuantizedGemmTest, TakesScalesAsCheckpointsStoreThem) {
  for (const Recipe recipe : kRecipes) {
    for (const ScaleForm form :
         {ScaleForm::kUnpadded, ScaleForm::kPadded, ScaleForm::kTransposed, ScaleForm::kSwizzled}) {
      if (form == ScaleForm::kSwizzled && !CanSwizzle(recipe)) continue;
      for (const Size size : {kSmall, kLargeAligned}) {
        GemmCase gemm = Scaled(size, recipe == kBlock2d ? kBlock1d : recipe, recipe, kF32);
        gemm.a.scales = gemm.b.scales = form;
        gemm.b.storage = kResident;
        Check(gemm);
      }
    }
  }
}

TEST_P(QuantizedGemmTest, TakesAnyOrderAndOrientation) {
  for (const Recipe recipe : kRecipes) {
    for (int layout = 0; layout < 8; ++layout) {
      for (const Size size : {kSmall, Size{64, 144, 256}}) {
        GemmCase gemm = Scaled(size, recipe, recipe, kF32);
        for (OperandCase* operand : {&gemm.a, &gemm.b}) {
          const int choice = operand == &gemm.a ? layout : (5 * layout + 3) % 8;
          operand->columnwise = (choice & 1) != 0;
          operand->transpose = (choice & 2) != 0 ? v1::TRANSPOSE_TRANSPOSE : v1::TRANSPOSE_NONE;
          operand->storage.column_major =
              operand->type == kE2m1 ? operand->columnwise : (choice & 4) != 0;
          operand->scales = static_cast<ScaleForm>(Between(0, CanSwizzle(recipe) ? 4 : 3, rng_));
        }
        gemm.d.storage.column_major = layout % 3 == 0;
        Check(gemm);
      }
    }
  }
}

TEST_P(QuantizedGemmTest, TakesMisalignedOperands) {
  for (const Recipe recipe : kRecipes) {
    GemmCase gemm = Scaled(kLargeAligned, recipe, recipe, kBf16);
    gemm.a.storage = {.place = Place::kBuffer, .pad = 2, .offset = 6};
    gemm.d.storage = {.place = Place::kBuffer, .pad = 1, .offset = 1};
    Check(gemm);
  }
}

TEST_P(QuantizedGemmTest, KeepsEveryBitOfWideActivations) {
  for (const Recipe recipe : kRecipes) {
    for (const Type type : {kF32, kF16, kBf16}) {
      for (const Size size : {Size{1, 144, 256}, Size{64, 144, 256}}) {
        GemmCase gemm = Scaled(size, kNoRecipe, recipe, kF32, Values::kFull);
        gemm.a.type = type;
        gemm.b.storage = kResident;
        Check(gemm);
      }
    }
  }
}

TEST_P(QuantizedGemmTest, KeepsScalesInDoubleAndComplexArithmetic) {
  for (const Recipe recipe : {kPerTensor, kPerLine, kNvfp4}) {
    for (const Type type : {kF64, kC64}) {
      for (const Size size : {kSmall, Size{64, 144, 256}}) {
        GemmCase gemm = Scaled(size, kNoRecipe, recipe, type);
        gemm.a.type = type;
        Check(gemm);
      }
    }
  }
}

TEST_P(QuantizedGemmTest, ScalesInt8) {
  for (const Recipe recipe : {kPerTensor, kPerLine, kBlock1d, kBlock2d}) {
    for (const Size size : {kRagged, kLargeAligned, kLargeOdd}) {
      GemmCase gemm = Scaled(size, recipe, recipe, size.m % 2 == 0 ? kBf16 : kF32, Values::kFull);
      gemm.a.type = gemm.b.type = kI8;
      gemm.bias = Bias::kPerColumn;
      Check(gemm);
    }
  }
}

TEST_P(QuantizedGemmTest, AppliesTheEpilogue) {
  for (const Recipe recipe : kRecipes) {
    for (const Size size : {kSmall, kLargeAligned}) {
      GemmCase gemm = Scaled(size, recipe, recipe, kBf16);
      gemm.alpha = 0.0625;
      gemm.bias = Bias::kPerColumn;
      gemm.activation = v1::ACTIVATION_GELU_TANH;
      Check(gemm);

      gemm.activation = v1::ACTIVATION_RELU;
      gemm.beta = -2;
      gemm.in_place = true;
      gemm.d.storage = kResident;
      gemm.pre_activation = {kF32};
      Check(gemm);
    }
  }
}

TEST_P(QuantizedGemmTest, GivesEachMemberOfABatchItsOwnScales) {
  for (const Recipe recipe : kRecipes) {
    for (const Size size : {kSmall, Size{64, 144, 256}}) {
      GemmCase gemm = Scaled(size, recipe, recipe, kF32);
      CheckArray({gemm, gemm, Scaled({2, 4, 34}, recipe, recipe, kF32)});
      gemm.batch = 3;
      gemm.a.scales = ScaleForm::kUnpadded;
      gemm.b.scales = CanSwizzle(recipe) ? ScaleForm::kSwizzled : ScaleForm::kTransformerEngine;
      Check(gemm);
      gemm.b.broadcast = true;
      if (size.m == kSmall.m) Check(gemm);
    }
  }
}

TEST_P(QuantizedGemmTest, AppliesAMultiplierToAnyRecipe) {
  for (const Recipe recipe : kRecipes) {
    Case(v1::Recipe_Name(recipe), [&] {
      const GemmCase gemm = Scaled(kLargeAligned, recipe, recipe, kF32);
      Quantized a = RandomQuantized(recipe, false, gemm.a.type, {gemm.size.m, gemm.size.k},
                                    gemm.values, rng_);
      a.multiplier = Filled(kF32, {}, -8);
      const Operand operand{Put(server(), a, kResident, ScaleForm::kPadded),
                            Dequantize(a, gemm.a.type)};
      EXPECT_TRUE(Right(Product(server(), gemm, rng_, operand).Run()));
    });
  }
}

// FP16 cannot hold these decoded values, although their products are ordinary.
TEST_P(QuantizedGemmTest, DecodesMxScalesFarFromOne) {
  for (const Size size : {kSmall, kLargeAligned}) {
    const GemmCase gemm = Scaled(size, kMxfp8, kMxfp8, kF32);
    const auto operand = [&](int64_t lines, Real factor) {
      Quantized matrix = RandomQuantized(kMxfp8, false, kE4m3, {lines, size.k}, gemm.values, rng_);
      for (Number& scale : matrix.scales.elements) scale *= factor;
      return Operand{Put(server(), matrix, {}, ScaleForm::kSwizzled), Dequantize(matrix, kE4m3)};
    };
    Operand b = operand(size.n, 0x1p-100L);
    b.values = Transposed(b.values);
    EXPECT_TRUE(Right(Product(server(), gemm, rng_, operand(size.m, 0x1p100L), b).Run()));
  }
}

TEST_P(QuantizedGemmTest, QuantizesResultsAndReportsAmax) {
  for (const Recipe recipe : kRecipes) {
    for (const Size size : {kSmall, kLargeAligned}) {
      GemmCase gemm = Scaled(size, kPerTensor, kPerTensor, DefaultElementType(recipe));
      gemm.bias = Bias::kPerColumn;
      gemm.quantization.emplace().set_recipe(recipe);
      Check(gemm);

      gemm.a = gemm.b = {kBf16};
      gemm.activation = v1::ACTIVATION_RELU;
      gemm.pre_activation = {kF32};
      gemm.d.storage.place = Place::kNewBuffer;
      if (CanSwizzle(recipe)) gemm.quantization->set_layout(v1::SCALE_LAYOUT_SWIZZLED);
      if (size.m == kSmall.m) CheckArray({gemm, gemm});
      gemm.batch = 2;
      Check(gemm);
    }
  }
}

}  // namespace
}  // namespace gemmd::test
