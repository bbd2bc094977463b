// Convert, AddRmsNorm and TopK.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

std::vector<Type> AllTypes() {
  std::vector<Type> types;
  for (int type = 1; type <= v1::DataType_MAX; ++type) types.push_back(static_cast<Type>(type));
  return types;
}

class ConvertTest : public ServerTest {
 protected:
  // Every code of a narrow type. For a wider one: the limits, numbers of all sizes, and numbers on
  // and just off a tie, which a conversion in two steps gets wrong.
  std::string Samples(Type type) {
    if (type == kBool) return {0, 1};
    if (Bits(type) <= 16) {
      const int count = Bits(type) == 16 ? 65'536 : 256;
      const Type code = Bits(type) == 16 ? kI16 : kU8;
      return Pack(Exact(code, {1, count}, [&](At at) { return Wrap(code, at.j); }));
    }
    std::vector<Real> numbers = {0,        -0.0L, kInf,    -kInf,    kNan,
                                 65519.99, 65520, 0x1p63L, -0x1p63L, 0x1p31L};
    for (const int bits : {2, 3, 4, 8, 11, 24}) {
      for (const Real nudge : {-0x1p-45L, 0.0L, 0x1p-45L, 0x1p-23L}) {
        for (const int odd : {1, 3}) {
          numbers.push_back(
              std::ldexp(1 + odd * std::ldexp(1.0L, -bits) + nudge, IsInteger(type) ? 30 : 0));
        }
      }
    }
    while (numbers.size() < 2000) {
      numbers.push_back(
          std::ldexp(static_cast<Real>(static_cast<int64_t>(rng_())),
                     rng_() % 2 == 0 ? Between(-70, 2, rng_) : Between(-220, 70, rng_)));
    }
    return Pack(
        Exact(type, {1, 2000}, [&](At at) { return Number(numbers[at.j], numbers[1999 - at.j]); }));
  }
};
GEMMD_SERVER_SUITE(ConvertTest);

TEST_P(ConvertTest, ConvertsBetweenAllTypes) {
  for (const Type from : AllTypes()) {
    const std::string bytes = Samples(from);
    v1::Op op;
    v1::Matrix& input = *op.mutable_convert()->mutable_input();
    input.set_type(from);
    input.set_rows(1);
    input.set_cols(std::ssize(bytes) * 8 / Bits(from));
    input.set_data(bytes);
    const Dense values = Read(server(), input);
    for (const Type to : AllTypes()) {
      if (to != from && (to == kE8m0 || (IsComplex(from) && !IsComplex(to)))) continue;
      Case(Name(from) + " to " + Name(to), [&] {
        op.mutable_convert()->mutable_output()->set_type(to);
        const v1::Matrix output = server().Run(op).convert().output();
        const Dense want = Exact(to, values.shape, [&](At at) {
          return IsInteger(from) && IsInteger(to) ? Wrap(to, BitsOf(values[at])) : values[at];
        });
        EXPECT_TRUE(Right(to == from ? ByteMismatch(std::string(output.data()), bytes)
                                     : BitMismatch(Read(server(), output), want)));
      });
    }
  }
}

TEST_P(ConvertTest, ChangesOrderAndTransposes) {
  for (const auto& [from, to] : {std::pair(kU8, kU8),
                                 {kF16, kF16},
                                 {kF32, kBf16},
                                 {kF32, kF32},
                                 {kI64, kI64},
                                 {kC64, kC64},
                                 {kC128, kC64},
                                 {kE2m1, kE2m1},
                                 {kF32, kE2m1}}) {
    for (int layout = 0; layout < 16; ++layout) {
      Case(absl::StrCat(Name(from), " to ", Name(to), ", layout ", layout), [&] {
        const Shape shape = rng_() % 2 == 0 ? Shape{66, 34, 2} : Shape{64, 96};
        const int64_t step = Between(0, 1, rng_) * (to == kE2m1 ? 2 : 1);
        const auto storage = [&](bool column_major) {
          return Storage{Place::kBuffer, column_major, /*pad=*/step,
                         /*gap=*/step,   false,        /*offset=*/step};
        };
        const auto transpose = static_cast<v1::Transpose>(1 + layout / 4);
        Operand input = RandomOperand(server(), {from, storage((layout & 1) != 0), transpose},
                                      shape, Values::kFull, rng_);
        const Destination output(server(), to, shape, storage((layout & 2) != 0));
        v1::Op op;
        *op.mutable_convert()->mutable_input() = input.matrix;
        *op.mutable_convert()->mutable_output() = output.output();
        op.mutable_convert()->set_transpose(transpose);
        input.values.type = to;
        EXPECT_TRUE(
            Right(Mismatch(output.Fetch(server().Run(op).convert().output()), input.values)));
      });
    }
  }
}

class AddRmsNormTest : public ServerTest {};
GEMMD_SERVER_SUITE(AddRmsNormTest);

Expected RmsNorm(const Dense& sum, const Dense& weight, Real epsilon, Type type) {
  std::vector<Real> squares(sum.shape.rows);
  ForEach(sum.shape, [&](At at) { squares[at.i] += sum[at].real() * sum[at].real(); });
  Expected want;
  want.values = Exact(type, sum.shape, [&](At at) {
    const Real value =
        sum[at].real() / std::sqrt(squares[at.i] / sum.shape.cols + epsilon) * weight[at].real();
    want.tolerance.push_back(std::abs(value) * (8 + std::sqrt(sum.shape.cols)) * FLT_EPSILON);
    return value;
  });
  return want;
}

TEST_P(AddRmsNormTest, NormalizesTheRoundedSum) {
  for (const Types types :
       {Types{kF32, kF32, kF32}, {kF16, kF16, kF16}, {kBf16, kBf16, kBf16}, {kBf16, kF32, kF32}}) {
    for (const Shape shape : {Shape{1, 1}, {7, 33}, {300, 64}, {3, 4096}, {2, 20'001}}) {
      for (const std::string_view variant : {"alone", "oddly stored", "in place"}) {
        Case(
            absl::StrCat(Name(types.a), " + ", Name(types.b), " ", Name(shape), " ", variant), [&] {
              const bool alone = variant == "alone";
              const bool in_place = variant == "in place" && types.a == types.b;
              const Storage storage = variant == "oddly stored" ? kOddlyStored : kResident;
              const Dense x = Random(types.a, shape, Values::kFull, rng_);
              const Dense residual =
                  alone ? Filled(kF32, {}, 0) : Random(types.b, shape, Values::kFull, rng_);
              const Dense weight = alone ? Filled(kF32, {}, 1)
                                         : Random(types.b, {1, shape.cols}, Values::kFull, rng_);
              const Destination output(server(), in_place ? x : Dense{types.d, shape}, storage);
              const Destination sum(server(), in_place ? residual : Dense{types.a, shape}, storage);

              v1::Op op;
              v1::AddRmsNormOp& norm = *op.mutable_add_rms_norm();
              *norm.mutable_x() = in_place ? output.operand() : Put(server(), x, storage);
              *norm.mutable_output() = output.output();
              if (!alone) {
                *norm.mutable_residual() = in_place ? sum.operand() : Put(server(), residual);
                *norm.mutable_weight() = Put(server(), weight, storage);
                *norm.mutable_sum() = sum.output();
                norm.set_epsilon(0.25);
              }
              const v1::AddRmsNormResult result = server().Run(op).add_rms_norm();
              const Dense want_sum =
                  Rounded(types.a, shape, [&](At at) { return Round(kF32, x[at] + residual[at]); });
              EXPECT_TRUE(Right(Mismatch(output.Fetch(result.output()),
                                         RmsNorm(want_sum, weight, alone ? 1e-6 : 0.25, types.d))));
              if (!alone) {
                EXPECT_TRUE(Right(Mismatch(sum.Fetch(result.sum()), want_sum)));
              }
            });
      }
    }
  }
}

class TopKTest : public ServerTest {
 protected:
  // The rows of the input are those of `distinct`, repeated until there are `rows` of them.
  void ExpectTop(const v1::TopKResult& result, const Dense& distinct, int64_t rows, int64_t k) {
    const int64_t period = distinct.shape.rows;
    std::vector<std::vector<int64_t>> orders(period, std::vector<int64_t>(distinct.shape.cols));
    for (int64_t i = 0; i < period; ++i) {
      std::iota(orders[i].begin(), orders[i].end(), 0);
      std::ranges::stable_sort(orders[i], [&](int64_t left, int64_t right) {
        const Real x = distinct[{0, i, left}].real();
        const Real y = distinct[{0, i, right}].real();
        return std::isnan(y) ? !std::isnan(x) : x > y;
      });
    }
    const auto index = [&](At at) { return orders[at.i % period][at.j]; };
    const auto score = [&](At at) { return distinct[{0, at.i % period, index(at)}]; };
    EXPECT_TRUE(Right(Mismatch(Read(server(), result.indices()), Exact(kI64, {rows, k}, index))));
    EXPECT_TRUE(
        Right(Mismatch(Read(server(), result.scores()), Exact(distinct.type, {rows, k}, score))));
  }

  void CheckTop(const Dense& input, int64_t k, Storage storage = {}) {
    Case(absl::StrCat(Name(input.type), " ", Name(input.shape), ", k = ", k), [&] {
      v1::Op op;
      *op.mutable_top_k()->mutable_input() = Put(server(), input, storage);
      op.mutable_top_k()->set_k(k);
      ExpectTop(server().Run(op).top_k(), input, input.shape.rows, k);
    });
  }
};
GEMMD_SERVER_SUITE(TopKTest);

TEST_P(TopKTest, SortsEveryTypeWithTiesToTheLowestIndex) {
  for (const Type type : {kF64, kF32, kF16, kBf16, kI8, kI16, kI32, kI64, kU8}) {
    for (const Values values : {Values::kFull, Values::kSmallIntegers}) {
      CheckTop(Random(type, {1, 1}, values, rng_), 1);
      CheckTop(Random(type, {70, 37}, values, rng_), 37, kOddlyStored);
      CheckTop(Random(type, {3, 5000}, values, rng_), 2048);
    }
  }
}

TEST_P(TopKTest, SearchesLongRows) {
  for (const int64_t k : {1, 100}) {
    CheckTop(Random(kBf16, {2, 150'001}, Values::kFull, rng_), k);
    CheckTop(Exact(kF32, {1, 150'001}, [](At at) { return at.j; }), k);
  }
}

TEST_P(TopKTest, PutsNanLastAndTiesZeros) {
  constexpr Real kRow[] = {kNan, -0.0L, -kInf, 0, -kNan, kInf, -0.0L, -1};
  for (const Type type : {kF64, kF32, kF16, kBf16}) {
    for (const int64_t n : {8, 1000}) {
      CheckTop(Exact(type, {2, n}, [&](At at) { return at.i == 0 ? kRow[at.j % 8] : kNan; }), n);
    }
  }
}

TEST_P(TopKTest, SearchesAProductOfSeveralTiles) {
  constexpr int64_t kQueries = 1024;
  constexpr int64_t kDistinctQueries = 7;
  constexpr int64_t kEntries = 50'001;
  constexpr int64_t kDepth = 16;
  static_assert(kQueries * kEntries > 3 << 24, "more than three tiles of scores");
  for (const Recipe recipe : {kNoRecipe, kMxfp8}) {
    Case(v1::Recipe_Name(recipe), [&] {
      // Scores are small integers, so the best tie with each other across the tiles.
      const Dense queries = Random(kBf16, {kDistinctQueries, kDepth}, Values::kSmallIntegers, rng_);
      const Dense bias = Random(kF32, {1, kEntries}, Values::kSmallIntegers, rng_);
      const Operand table = RandomOperand(server(),
                                          {.type = recipe == kNoRecipe ? kBf16 : kE4m3,
                                           .storage = kResident,
                                           .transpose = v1::TRANSPOSE_TRANSPOSE,
                                           .recipe = recipe,
                                           .scales = ScaleForm::kSwizzled},
                                          {kDepth, kEntries}, Values::kSmallIntegers, rng_);
      auto request = Parse<v1::ExecuteRequest>(R"(
          ops {gemm {transpose_b: TRANSPOSE_TRANSPOSE output {type: DATA_TYPE_F32 name: 'scores'}}}
          ops {top_k {input {value: 'scores'} k: 40}})");
      v1::GemmRequest& gemm = *request.mutable_ops(0)->mutable_gemm();
      *gemm.mutable_a() = Put(server(), Exact(kBf16, {kQueries, kDepth}, [&](At at) {
                                return queries[{0, at.i % kDistinctQueries, at.j}];
                              }));
      *gemm.mutable_b() = table.matrix;
      *gemm.mutable_bias() = Put(server(), bias);
      ExpectTop(server().Call(request).results().at(1).top_k(),
                Multiply({.a = queries, .b = table.values, .bias = bias, .result = kF32}).values,
                kQueries, 40);
    });
  }
}

TEST_P(TopKTest, SearchesAScaledAndMaskedProductOf16BitRows) {
  constexpr int64_t kQueries = 200;
  constexpr int64_t kDistinctQueries = 7;
  constexpr int64_t kEntries = 50'001;
  const auto draw = [&](Type type, Shape shape) {
    return Random(type, shape, Values::kSmallIntegers, rng_);
  };
  const Dense queries = draw(kF16, {kDistinctQueries, 24});
  const Dense rows = draw(kF16, {kEntries, 24});
  const Dense gains = draw(kF32, {1, kEntries});
  const Dense allowed = draw(kBool, {1, kEntries});
  const Dense table = Exact(kF16, {24, kEntries}, [&](At at) { return rows[{0, at.j, at.i}]; });
  const Dense product = Multiply({.a = queries, .b = table, .result = kF32}).values;
  const Dense scores = Exact(kF32, product.shape, [&](At at) {
    return allowed[at] != Number(0) ? Number(2) * product[at] * gains[at] : Number(-kInf);
  });

  v1::ExecuteRequest request;
  *request.add_ops() = MakeOp(
      "gemm {alpha {real: 2} transpose_b: TRANSPOSE_TRANSPOSE "
      "output {type: DATA_TYPE_F32 name: 'product'}}",
      {{"a",
        Put(server(), Exact(kF16, {kQueries, 24},
                            [&](At at) { return queries[{0, at.i % kDistinctQueries, at.j}]; }))},
       {"b", Put(server(), rows, kResident)}});
  *request.add_ops() = MakeOp(
      "elementwise {function: FUNCTION_MULTIPLY x {value: 'product'} output {name: 'scaled'}}",
      {{"y", Put(server(), gains, kResident)}});
  *request.add_ops() = MakeOp(
      "elementwise {function: FUNCTION_WHERE x {value: 'scaled'} y {rows: 1 cols: 1 values: -inf} "
      "output {name: 'scores'}}",
      {{"condition", Put(server(), allowed)}});
  *request.add_ops() = Parse<v1::Op>("top_k {input {value: 'scores'} k: 40}");
  const v1::ExecuteResponse reply = server().Call(request);
  ExpectTop(reply.results().at(3).top_k(), scores, kQueries, 40);
  if (server().Call(v1::GetServerInfoRequest()).compute_capability() == "9.0") {
    EXPECT_EQ(reply.stats().kernel(), "search");
  }
}

TEST_P(TopKTest, SearchesATiledProductThroughElementwiseSteps) {
  constexpr int64_t kQueries = 350;
  constexpr int64_t kDistinctQueries = 7;
  constexpr int64_t kEntries = 50'001;
  static_assert(kQueries * kEntries > 1 << 24, "more than a tile of scores");
  const auto draw = [&](Type type, Shape shape) {
    return Random(type, shape, Values::kSmallIntegers, rng_);
  };
  const auto repeated = [&](const Dense& distinct) {
    return Put(server(), Exact(kF32, {kQueries, distinct.shape.cols}, [&](At at) {
                 return distinct[{0, at.i % kDistinctQueries, at.j}];
               }));
  };
  const Dense queries = draw(kF32, {kDistinctQueries, 8});
  const Dense offsets = draw(kF32, {kDistinctQueries, 1});
  const Dense table = draw(kF32, {8, kEntries});
  const Dense gains = draw(kF32, {1, kEntries});
  const Dense allowed = draw(kBool, {1, kEntries});
  const Dense product = Multiply({.a = queries, .b = table, .result = kF32}).values;
  const Dense scores = Exact(kF32, product.shape, [&](At at) {
    return allowed[at] != Number(0) ? offsets[at] - product[at] * gains[at] : Number(-kInf);
  });

  v1::ExecuteRequest request;
  *request.add_ops() = MakeOp("gemm {output {name: 'product'}}",
                              {{"a", repeated(queries)}, {"b", Put(server(), table, kResident)}});
  *request.add_ops() = MakeOp(
      "elementwise {function: FUNCTION_MULTIPLY x {value: 'product'} output {name: 'scaled'}}",
      {{"y", Put(server(), gains, kResident)}});
  *request.add_ops() =
      MakeOp("elementwise {function: FUNCTION_SUBTRACT y {value: 'scaled'} output {name: 'moved'}}",
             {{"x", repeated(offsets)}});
  *request.add_ops() = MakeOp(
      "elementwise {function: FUNCTION_WHERE x {value: 'moved'} y {rows: 1 cols: 1 values: -inf} "
      "output {name: 'scores'}}",
      {{"condition", Put(server(), allowed)}});
  *request.add_ops() = Parse<v1::Op>("top_k {input {value: 'scores'} k: 40}");
  ExpectTop(server().Call(request).results().at(4).top_k(), scores, kQueries, 40);

  // A step that another op reads must exist in whole.
  *request.add_ops() = Parse<v1::Op>("convert {input {value: 'scaled' window {row: 349}}}");
  const auto results = server().Call(request).results();
  ExpectTop(results.at(4).top_k(), scores, kQueries, 40);
  EXPECT_TRUE(Right(
      Mismatch(Read(server(), ResultOf(results.at(5))), Exact(kF32, {1, kEntries}, [&](At at) {
                 return product[{0, 349 % kDistinctQueries, at.j}] * gains[at];
               }))));
}

}  // namespace
}  // namespace gemmd::test
