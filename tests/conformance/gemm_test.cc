// One product at a time: types, layouts, scalars, epilogues, and where the matrices live.
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class GemmTest : public ServerTest {};
GEMMD_SERVER_SUITE(GemmTest);

// What cuBLAS multiplies as it stands.
constexpr Types kLibraryTypes[] = {
    {kF64, kF64, kF64},    {kF32, kF32, kF32},   {kF16, kF16, kF16},
    {kBf16, kBf16, kBf16}, {kBf16, kBf16, kF32}, {kI8, kI8, kI32},
    {kE4m3, kE4m3, kBf16}, {kC64, kC64, kC64},   {kC128, kC128, kC128}};

constexpr Types kOtherTypes[] = {
    {kF16, kF16, kF32},  {kE4m3, kE5m2, kF32}, {kE5m2, kE4m3, kF16}, {kE5m2, kE5m2, kF32},
    {kF16, kBf16, kF32}, {kF32, kF32, kF16},   {kF32, kBf16, kF32},  {kF16, kF16, kBf16},
    {kF16, kE4m3, kF16}, {kBf16, kI8, kBf16},  {kF32, kF32, kF64},   {kF64, kF16, kF32},
    {kI8, kI8, kF32},    {kU8, kF32, kF32},    {kI16, kF16, kF32},   {kI32, kF32, kF32},
    {kI64, kF64, kF64},  {kF32, kC64, kC64},   {kC64, kF64, kC64},   {kC64, kC64, kC128},
    {kF32, kF32, kC64},  {kI8, kI8, kI8},      {kI8, kI8, kI64},     {kU8, kU8, kI32},
    {kU8, kI8, kU8},     {kI16, kI16, kI16},   {kI32, kI32, kI32},   {kI64, kI64, kI64},
    {kI64, kI16, kI32}};

constexpr v1::Transpose kTransposes[] = {v1::TRANSPOSE_NONE, v1::TRANSPOSE_TRANSPOSE,
                                         v1::TRANSPOSE_CONJUGATE_TRANSPOSE,
                                         v1::TRANSPOSE_CONJUGATE};

// Full-range integers overflow, so this also shows that they wrap.
TEST_P(GemmTest, KeepsTheFullPrecisionOfEveryMixOfTypes) {
  const auto check = [&](Types types) {
    for (const Size size : {kTiny, kRagged, kLargeAligned, kLargeOdd}) {
      GemmCase gemm = Plain(size, types, Values::kFull);
      gemm.b.storage.column_major = size.m == kLargeAligned.m;  // As tensor cores like it.
      Check(gemm);
    }
  };
  for (const Types types : kLibraryTypes) check(types);
  for (const Types types : kOtherTypes) check(types);
}

TEST_P(GemmTest, MultipliesEveryPairOfRealTypes) {
  constexpr Type kTypes[] = {kF64,  kF32, kF16, kBf16, kE4m3, kE5m2,
                             kE2m1, kI8,  kI16, kI32,  kI64,  kU8};
  for (const Type a : kTypes) {
    for (const Type b : kTypes) Check(Plain({9, 10, 12}, {a, b, kF32}, Values::kFull));
  }
}

TEST_P(GemmTest, TakesEveryMixOfOrders) {
  for (const Types types : kLibraryTypes) {
    for (int orders = 0; orders < 8; ++orders) {
      for (const Size size : {kRagged, kSmallAligned, Size{128, 144, 128}}) {
        GemmCase gemm = Plain(size, types);
        gemm.a.storage.column_major = (orders & 1) != 0;
        gemm.b.storage.column_major = (orders & 2) != 0;
        gemm.d.storage.column_major = (orders & 4) != 0;
        Check(gemm);
      }
    }
  }
}

TEST_P(GemmTest, TransposesAndConjugates) {
  for (const v1::Transpose a : kTransposes) {
    for (const v1::Transpose b : kTransposes) {
      for (int orders = 0; orders < 8; ++orders) {
        GemmCase gemm = Plain({11, 18, 13}, kLibraryTypes[orders % 2 == 0 ? 7 : 8]);
        gemm.a = {gemm.a.type, {.column_major = (orders & 1) != 0}, a};
        gemm.b = {gemm.b.type, {.column_major = (orders & 2) != 0}, b};
        gemm.d.storage.column_major = (orders & 4) != 0;
        Check(gemm);
      }
      for (GemmCase gemm :
           {Plain(kRagged, {kF32, kF32, kF32}), Plain(kLargeOdd, {kC64, kC64, kC64})}) {
        gemm.a.transpose = a;
        gemm.b.transpose = b;
        Check(gemm);
      }
    }
  }
}

TEST_P(GemmTest, HandlesVectorsAndSizesAroundTiles) {
  constexpr Size kSizes[] = {{1, 1, 1},     {1, 1, 4097},  {1, 257, 129},  {257, 1, 129},
                             {65, 63, 1},   {64, 64, 16},  {127, 129, 17}, {129, 127, 15},
                             {3, 2048, 64}, {1, 1040, 256}};
  for (const Types types : kLibraryTypes) {
    for (const Size size : kSizes) Check(Plain(size, types));
  }
}

TEST_P(GemmTest, StaysWithinLeadingDimensionsAndOffsets) {
  for (const Types types : kLibraryTypes) {
    for (const Size size : {kSmallAligned, kLargeAligned}) {
      for (const int64_t step : {1, 2, 16}) {
        GemmCase gemm = Plain(size, types);
        gemm.a.storage = {.place = Place::kBuffer, .pad = step, .offset = 3 * step};
        gemm.b.storage = {
            .place = Place::kBuffer, .column_major = true, .pad = step, .offset = step};
        gemm.d.storage = {.place = Place::kBuffer, .pad = 3 * step, .offset = step};
        Check(gemm);
      }
    }
  }
}

TEST_P(GemmTest, ScalesAndAddsC) {
  for (const Types types : kLibraryTypes) {
    for (const Size size : {kRagged, kLargeAligned}) {
      GemmCase gemm = Plain(size, types, Values::kFull);
      gemm.b.transpose = v1::TRANSPOSE_TRANSPOSE;
      gemm.alpha = IsInteger(types.d) ? Number(-3) : Number(0.3, IsComplex(types.d) ? -1.1 : 0);
      gemm.beta = IsInteger(types.d) ? Number(7) : Number(-1.7, IsComplex(types.d) ? 0.6 : 0);
      gemm.c = {types.d};
      Check(gemm);

      gemm.c = {types.d, {.place = Place::kBuffer, .column_major = true, .pad = 1}};
      Check(gemm);

      gemm.alpha = gemm.beta = 1;
      gemm.in_place = true;
      gemm.d.storage = {.place = Place::kBuffer, .pad = 16};
      Check(gemm);
    }
  }
}

TEST_P(GemmTest, FinishesEveryTileOfALargeBatch) {
  for (const Types types : {Types{kF32, kF32, kF32}, Types{kBf16, kBf16, kBf16}}) {
    GemmCase gemm = Plain({515, 1030, 9}, types);
    gemm.batch = 2;
    gemm.alpha = 2;
    gemm.beta = -1;
    gemm.c = {types.d, {.column_major = true}};
    gemm.bias = types.d == kF32 ? Bias::kPerRow : Bias::kPerColumn;
    Check(gemm);
  }
}

TEST_P(GemmTest, TakesCAndBiasOfAnotherTypeThanD) {
  for (const Size size : {kRagged, kLargeAligned}) {
    for (const auto& [d, other] : {std::pair(kBf16, kF32), {kF32, kF16}, {kF16, kBf16}}) {
      GemmCase gemm = Plain(size, {kBf16, kBf16, d}, Values::kFull);
      gemm.bias = Bias::kPerColumn;
      gemm.bias_operand = {other};
      Check(gemm);
      gemm.beta = 1;
      gemm.c = {other};
      Check(gemm);
    }
  }
}

TEST_P(GemmTest, KeepsIntegerScalarsExactBeyondDoubles) {
  GemmCase gemm = Plain(kTiny, {kI64, kI64, kI64}, Values::kFull);
  gemm.alpha = (int64_t{1} << 60) + 1;
  gemm.beta = -(int64_t{1} << 55) - 1;
  gemm.c = {kI64};
  Check(gemm);
}

TEST_P(GemmTest, ReadsScalarsFromMatrices) {
  for (const Types types : kLibraryTypes) {
    for (const Size size : {kTiny, kLargeAligned}) {
      Case(Name(types.a), [&] {
        GemmCase gemm = Plain(size, types);
        gemm.alpha = Number(2, IsComplex(types.d) ? 1 : 0);
        gemm.beta = -3;
        gemm.c = {types.d};
        const Product product(server(), gemm, rng_);
        v1::GemmRequest request = product.request();
        *request.mutable_alpha()->mutable_matrix() =
            Put(server(), Filled(types.d, {}, gemm.alpha), {.place = Place::kBuffer, .offset = 1});
        *request.mutable_beta()->mutable_matrix() = Put(server(), Filled(types.d, {}, gemm.beta));
        EXPECT_TRUE(Right(product.Mismatch(server().Call(request))));
      });
    }
  }
}

// cuBLAS 13.1 drops the last terms of this sum, and rounds the next one twice.
TEST_P(GemmTest, KeepsEveryTermOfALongSum) {
  Check(Plain({64, 64, 11528}, {kF16, kF16, kF32}));
  Check(Plain({64, 64, 11528}, {kF16, kF16, kF16}));
}

TEST_P(GemmTest, RoundsAVeryLongSumWithABiasOnce) {
  GemmCase gemm = Plain({8, 104, 386504}, {kBf16, kBf16, kBf16});
  gemm.a.storage.column_major = gemm.b.storage.column_major = gemm.d.storage.column_major = true;
  gemm.bias = Bias::kPerRow;
  Check(gemm);
}

TEST_P(GemmTest, AddsBiasBothWays) {
  for (const Types types : kLibraryTypes) {
    for (const Bias bias : {Bias::kPerColumn, Bias::kPerRow}) {
      // Square, so that a bias along the wrong axis would fit.
      for (const Size size : {Size{19, 19, 5}, Size{128, 128, 128}}) {
        GemmCase gemm = Plain(size, types);
        gemm.b.storage.column_major = true;
        gemm.bias = bias;
        Check(gemm);

        gemm.d.storage.column_major = true;
        Check(gemm);

        // A bias whose elements are not adjacent.
        gemm.bias_operand = {types.d, {.column_major = bias == Bias::kPerColumn, .pad = 2}};
        if (size.m == 19 || types.a == kF16) Check(gemm);
      }
    }
  }
}

TEST_P(GemmTest, AppliesActivationsBeforeTheOnlyRounding) {
  for (const v1::Activation activation : {v1::ACTIVATION_RELU, v1::ACTIVATION_GELU_TANH,
                                          v1::ACTIVATION_GELU_ERF, v1::ACTIVATION_SILU}) {
    for (const Types types : {Types{kF64, kF64, kF64},
                              {kF32, kF32, kF32},
                              {kF16, kF16, kF16},
                              {kBf16, kBf16, kBf16},
                              {kBf16, kBf16, kF32},
                              {kE4m3, kE4m3, kBf16}}) {
      for (const Size size : {kRagged, Size{96, 112, 208}}) {
        GemmCase gemm = Plain(size, types, Values::kFull);
        gemm.b.storage.column_major = true;
        gemm.alpha = 0.5;
        gemm.bias = Bias::kPerColumn;
        gemm.activation = activation;
        Check(gemm);

        gemm.beta = 1;
        gemm.c = {types.d};
        gemm.bias = rng_() % 2 == 0 ? Bias::kPerRow : Bias::kPerColumn;
        gemm.pre_activation = {rng_() % 2 == 0 ? kF32 : types.d,
                               {.place = Place::kBuffer, .column_major = rng_() % 4 == 0}};
        Check(gemm);
      }
    }
  }
}

TEST_P(GemmTest, AppliesReluToIntegersBeforeNarrowing) {
  for (const Type d : {kI8, kI32, kI64}) {
    for (const Size size : {kRagged, kLargeAligned}) {
      GemmCase gemm = Plain(size, {kI8, kI8, d}, Values::kFull);
      gemm.activation = v1::ACTIVATION_RELU;
      gemm.bias = Bias::kPerColumn;
      gemm.pre_activation = {d};
      Check(gemm);
    }
  }
}

TEST_P(GemmTest, KeepsNanThroughEveryActivation) {
  for (int activation = 0; activation <= v1::Activation_MAX; ++activation) {
    for (const Type type : {kF32, kF16, kBf16}) {
      for (const Size size : {kTiny, Size{128, 128, 128}}) {
        Case(Name(type), [&] {
          GemmCase gemm = Plain(size, {type, type, type});
          gemm.activation = static_cast<v1::Activation>(activation);
          gemm.bias = Bias::kPerColumn;
          Dense a = Random(type, {size.m, size.k}, gemm.values, rng_);
          a[{0, 2, 1}] = kNan;
          EXPECT_TRUE(Right(Product(server(), gemm, rng_, Operand{Put(server(), a), a}).Run()));
        });
      }
    }
  }
}

TEST_P(GemmTest, StaysWithinTf32WhenAllowedIt) {
  for (const Type type : {kF32, kC64}) {
    for (const Size size : {kRagged, kLargeAligned, kLargeOdd}) {
      GemmCase gemm = Plain(size, {type, type, type}, Values::kFull);
      gemm.tf32 = true;
      Check(gemm);
      gemm.tf32 = false;  // The permission does not stick to a cached plan.
      Check(gemm);
    }
  }
}

TEST_P(GemmTest, SplittingCostsNoAccuracy) {
  for (const Type type : {kF32, kC64, kF64, kBf16}) {
    for (const Size size : {kRagged, kLargeAligned, kLargeOdd}) {
      const Product product(server(), Plain(size, {type, type, type}, Values::kFull), rng_);
      v1::GemmRequest request = product.request();
      request.set_precision(v1::PRECISION_SPLIT);
      EXPECT_TRUE(Right(product.Mismatch(server().Call(request))));
    }
  }
}

// The usual tolerance, from norms, would let a row's large elements hide the loss of its small
// ones.
TEST_P(GemmTest, SplittingKeepsMixedMagnitudesInfinitiesAndNan) {
  constexpr int64_t kSide = 512;
  std::vector<int> exponents(kSide);
  for (int& exponent : exponents) exponent = static_cast<int>(Between(-100, 100, rng_));
  Dense a = Random(kF32, {kSide, kSide}, Values::kFull, rng_);
  Dense b = Random(kF32, {kSide, kSide}, Values::kFull, rng_);
  ProductTerms terms = {.a = a, .b = b, .result = kF32};
  const std::vector<Real> tolerance = Multiply(terms).tolerance;
  // Column p of A grows by what row p of B shrinks by, which changes no term of any sum.
  ForEach(a.shape, [&](At at) {
    terms.a[at] = Round(kF32, std::ldexp(a[at].real(), exponents[at.j]));
    terms.b[at] = Round(kF32, std::ldexp(b[at].real(), -exponents[at.i]));
  });
  terms.a[{0, 1, 5}] = kInf;
  terms.a[{0, 2, 6}] = kNan;
  terms.b[{0, 7, 3}] = -kInf;
  terms.b[{0, 5, 4}] = 0;

  auto request = Parse<v1::GemmRequest>("precision: PRECISION_SPLIT");
  *request.mutable_a() = Put(server(), terms.a);
  *request.mutable_b() = Put(server(), terms.b);
  EXPECT_TRUE(Right(
      Mismatch(Read(server(), server().Call(request).d()), Multiply(terms).values, tolerance)));
}

TEST_P(GemmTest, ReadsAndWritesEveryPlace) {
  for (const Type type : {kF32, kBf16, kI64, kC64}) {
    for (const Place from : {Place::kInline, Place::kNumbers, Place::kBuffer, Place::kDescribed}) {
      for (const Place to : {Place::kInline, Place::kNumbers, Place::kBuffer, Place::kDescribed,
                             Place::kNewBuffer}) {
        for (const int64_t pad : {0, 2}) {
          GemmCase gemm = Plain(kTiny, {type, type, type}, Values::kFull);
          gemm.a.storage = {.place = from, .pad = pad, .margin = pad};
          gemm.b.storage = {.place = from, .column_major = true, .margin = pad};
          gemm.d.storage = {.place = to,
                            .column_major = type == kBf16,
                            .pad = pad,
                            .margin = to == Place::kDescribed ? pad : 0};
          Check(gemm);
        }
      }
    }
  }
}

// Larger than the pinned staging through which inline data reaches a GPU.
TEST_P(GemmTest, MovesTensOfMegabytesInline) {
  constexpr int64_t kRows = 2'500'001;
  std::vector<int32_t> a(kRows * 4);
  std::vector<int32_t> want(a.size());
  for (size_t i = 0; i < a.size(); ++i) want[i ^ 1] = a[i] = static_cast<int32_t>(rng_());
  const auto bytes = [](const std::vector<int32_t>& numbers) {
    return std::string_view(reinterpret_cast<const char*>(numbers.data()), numbers.size() * 4);
  };
  auto request =
      Parse<v1::GemmRequest>(absl::Substitute("a {type: DATA_TYPE_I32 rows: $0 cols: 4}", kRows));
  request.mutable_a()->set_data(bytes(a));
  *request.mutable_b() =
      Put(server(), Exact(kI32, {4, 4}, [](At at) { return at.i == (at.j ^ 1); }));
  EXPECT_TRUE(Right(ByteMismatch(std::string(server().Call(request).d().data()), bytes(want))));
}

TEST_P(GemmTest, ChoosesTheDefaultResultType) {
  for (const Types types : {Types{kF16, kF16, kF16},
                            {kF16, kBf16, kF32},
                            {kF32, kF64, kF64},
                            {kBf16, kI8, kBf16},
                            {kE4m3, kF16, kF16},
                            {kE4m3, kE5m2, kF32},
                            {kI8, kU8, kI32},
                            {kI16, kI32, kI32},
                            {kI16, kI16, kI16},
                            {kI32, kF32, kF64},
                            {kF32, kC64, kC64},
                            {kF64, kC64, kC128}}) {
    Case(Name(types.a) + " x " + Name(types.b), [&] {
      const Product product(server(), Plain(kTiny, types), rng_);
      v1::GemmRequest request = product.request();
      request.clear_output();
      EXPECT_TRUE(Right(product.Mismatch(server().Call(request))));
    });
  }
}

TEST_P(GemmTest, GivesDTheTypeOfCAndUntypedNumbersTheTypeOfD) {
  auto request = Parse<v1::GemmRequest>(R"(
      a {type: DATA_TYPE_F16 rows: 1 cols: 1 values: 2} b {type: DATA_TYPE_F16 rows: 1 cols: 1 values: 3}
      c {rows: 1 cols: 1 values: 10} beta {real: 1} bias {rows: 1 cols: 1 values: 100})");
  EXPECT_TRUE(Right(Mismatch(Read(server(), server().Call(request).d()), Filled(kF16, {}, 116))));
  request.mutable_c()->set_type(kF32);
  EXPECT_TRUE(Right(Mismatch(Read(server(), server().Call(request).d()), Filled(kF32, {}, 116))));
}

TEST_P(GemmTest, TakesItsOwnReplyAsAnOperand) {
  for (const Place place :
       {Place::kInline, Place::kNumbers, Place::kBuffer, Place::kDescribed, Place::kNewBuffer}) {
    Case(absl::StrCat("place ", place), [&] {
      GemmCase first = Plain({5, 7, 3}, {kF32, kF32, kF32});
      first.d.storage = {place, /*column_major=*/true, /*pad=*/3};
      first.d.storage.offset = 5;
      first.d.storage.margin = place == Place::kDescribed ? 1 : 0;
      const Product product(server(), first, rng_);
      const v1::GemmResponse response = server().Call(product.request());
      ASSERT_TRUE(Right(product.Mismatch(response)));
      const Operand d{response.d(), Read(server(), response.d())};
      EXPECT_TRUE(Right(Product(server(), Plain({5, 4, 7}, {kF32, kF32, kF32}), rng_, d).Run()));
    });
  }
}

}  // namespace
}  // namespace gemmd::test
