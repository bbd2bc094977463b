// GemmGrouped, by sizes and routed, and a whole mixture-of-experts layer.
#include <gmock/gmock.h>

#include "tests/reference/experts.h"
#include "tests/support/grouped_case.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using testing::ElementsAre;

class GroupedGemmTest : public ServerTest {
 protected:
  void Check(const GroupedCase& gemm) {
    Case("grouped product",
         [&] { EXPECT_TRUE(Right(GroupedProduct(server(), gemm, rng_).Run())); });
  }

  // With the sizes inline, and on the device.
  void CheckBothWays(GroupedCase gemm) {
    Check(gemm);
    gemm.indices = {kI32, kResident};
    Check(gemm);
  }

  v1::Matrix Multiply(std::string_view text) {
    return server().Call(Parse<v1::GemmGroupedRequest>(text)).d();
  }
};
GEMMD_SERVER_SUITE(GroupedGemmTest);

GroupedCase BySizes(int64_t n, int64_t k, Types types, std::vector<int64_t> sizes) {
  return {
      .n = n, .k = k, .a = {types.a}, .b = {types.b}, .d = {types.d}, .sizes = std::move(sizes)};
}

GroupedCase Routed(int64_t n, int64_t k, Types types, const RoutingCase& routing) {
  GroupedCase gemm = BySizes(n, k, types, {});
  gemm.routing = routing;
  return gemm;
}

// 1 x 128 activations against 128 x 128 weights stored n x k, as checkpoints have them.
GroupedCase BlockScaled(GroupedCase gemm) {
  gemm.a = {.type = kE4m3, .recipe = kBlock1d};
  gemm.b = {.type = kE4m3,
            .storage = kResident,
            .transpose = v1::TRANSPOSE_TRANSPOSE,
            .recipe = kBlock2d};
  return gemm;
}

constexpr std::string_view kThreeExperts =
    "b {rows: 2 cols: 1 batch_count: 3 values: [1, 0, 0, 1, 1, 1]}";

TEST_P(GroupedGemmTest, GivesKnownValues) {
  const std::string ab =
      absl::StrCat("a {rows: 3 cols: 2 values: [1, 2, 3, 4, 5, 6]}", kThreeExperts);
  EXPECT_THAT(Multiply(ab + "group_sizes {integers: [1, 0, 2]}").values(), ElementsAre(1, 7, 11));
  EXPECT_THAT(Multiply(ab + "group_sizes {values: [0, 2, 0]}").values(), ElementsAre(2, 4, 0));
  const std::string ids = "expert_ids {rows: 3 cols: 2 integers: [2, 0, 1, 1, -1, 0]}";
  EXPECT_THAT(Multiply(ab + "routing {" + ids + "}").values(), ElementsAre(3, 1, 4, 4, 0, 5));
  EXPECT_THAT(
      Multiply(ab + "routing {" + ids + "weights {values: [10, 1, 0.5, 2, nan, 3]}}").values(),
      ElementsAre(31, 10, 15));
}

TEST_P(GroupedGemmTest, MultipliesEveryType) {
  for (const Types types :
       {Types{kF64, kF64, kF64}, Types{kF32, kF32, kF32}, Types{kF16, kF16, kF16},
        Types{kBf16, kBf16, kF32}, Types{kBf16, kF16, kBf16}, Types{kE4m3, kE5m2, kF32},
        Types{kI8, kI8, kI32}, Types{kU8, kI16, kI16}, Types{kI64, kI32, kI64},
        Types{kI8, kF32, kF64}, Types{kC64, kF32, kC64}, Types{kC128, kC128, kC128}}) {
    for (GroupedCase gemm :
         {BySizes(21, 35, types, {3, 0, 70, 1}), Routed(21, 35, types, {5, 19, 3}),
          Routed(21, 35, types, {.experts = 5, .tokens = 19, .picks = 3, .weights = types.d})}) {
      gemm.values = Values::kFull;
      CheckBothWays(gemm);
    }
  }
}

TEST_P(GroupedGemmTest, FillsTensorCoreTiles) {
  for (const Type type : {kBf16, kF16}) {
    for (const auto transpose : {v1::TRANSPOSE_NONE, v1::TRANSPOSE_TRANSPOSE}) {
      for (const Type result : {type, kF32}) {
        GroupedCase gemm = BySizes(256, 384, {type, type, result}, {128, 0, 1, 259, 64, 0});
        gemm.b.transpose = transpose;
        gemm.b.storage = kResident;
        gemm.spare_rows = 70;
        gemm.values = result == kF32 ? Values::kFull : Values::kSmallIntegers;
        gemm.listed = result == kF32;
        CheckBothWays(gemm);
      }
    }
  }
}

TEST_P(GroupedGemmTest, FillsBlockScaledTiles) {
  for (const Type result : {kBf16, kF16, kF32}) {
    GroupedCase gemm = BlockScaled(BySizes(256, 384, {.d = result}, {131, 0, 1, 258, 63}));
    gemm.spare_rows = 5;
    gemm.values = result == kF32 ? Values::kFull : Values::kSmallIntegers;
    gemm.listed = result == kF16;
    CheckBothWays(gemm);
    gemm.a.scales = gemm.b.scales = ScaleForm::kUnpadded;
    Check(gemm);
    gemm.b.transpose = v1::TRANSPOSE_NONE;
    Check(gemm);
  }
  CheckBothWays(BlockScaled(BySizes(144, 208, {.d = kF32}, {7, 150, 0, 2})));
}

TEST_P(GroupedGemmTest, RoutesThroughTensorCoreTiles) {
  for (const bool combined : {false, true}) {
    RoutingCase routing = {
        .experts = 6, .tokens = 101, .picks = 3, .row_per_pick = combined, .some_unrouted = true};
    if (combined) routing.weights = kF32;
    GroupedCase gemm = Routed(128, 256, {kBf16, kBf16, kBf16}, routing);
    CheckBothWays(gemm);
    gemm.b.transpose = v1::TRANSPOSE_TRANSPOSE;
    Check(gemm);
    CheckBothWays(BlockScaled(gemm));
  }
}

TEST_P(GroupedGemmTest, TakesEveryRecipeInEveryForm) {
  for (const Recipe recipe : kRecipes) {
    for (int form = 0; form < 16; ++form) {
      const Type type = DefaultElementType(recipe);
      const int64_t n = form < 8 ? 6 : 8;  // Some kernels need aligned rows of results.
      // Rows on both sides of a block's edge, and groups that start inside one.
      GroupedCase gemm = form % 4 == 0 ? BySizes(n, 150, {type, type, kF32}, {3, 0, 130, 1})
                                       : Routed(n, 150, {type, type, kF32}, {3, 134, 2});
      for (OperandCase* operand : {&gemm.a, &gemm.b}) {
        operand->recipe = recipe;
        operand->columnwise = (form & 2) != 0;
        operand->transpose = (form & 1) != 0 ? v1::TRANSPOSE_TRANSPOSE : v1::TRANSPOSE_NONE;
        operand->storage.column_major = Between(0, 3, rng_) == 0;
        operand->scales = CanSwizzle(recipe) && (form & 4) != 0
                              ? ScaleForm::kSwizzled
                              : static_cast<ScaleForm>(Between(0, 3, rng_));
      }
      Check(gemm);
      gemm.a = {kBf16};
      Check(gemm);
    }
  }
}

TEST_P(GroupedGemmTest, TakesAnyStridesAndPlaces) {
  for (const Storage storage :
       {Storage{.column_major = true}, Storage{.place = Place::kBuffer, .pad = 1, .offset = 1},
        Storage{.place = Place::kDescribed, .column_major = true, .margin = 2},
        Storage{.place = Place::kNumbers}}) {
    const Types types = {kF16, kF16, kF16};
    for (GroupedCase gemm :
         {BySizes(128, 64, types, {40, 0, 9}), Routed(37, 45, types, {4, 11, 2}),
          Routed(37, 45, types, {.experts = 4, .tokens = 11, .picks = 2, .weights = kBf16})}) {
      gemm.spare_rows = 3;
      gemm.a.storage = gemm.b.storage = gemm.d.storage = gemm.indices.storage = storage;
      Check(gemm);
      gemm.listed = true;
      gemm.d.storage = {.place = Place::kNewBuffer, .pad = 3};
      Check(gemm);
    }
  }
}

TEST_P(GroupedGemmTest, Conjugates) {
  GroupedCase gemm = Routed(5, 7, {kC64, kC64, kC64}, {3, 9, 2});
  gemm.a.transpose = v1::TRANSPOSE_CONJUGATE;
  gemm.b.transpose = v1::TRANSPOSE_CONJUGATE_TRANSPOSE;
  Check(gemm);
}

TEST_P(GroupedGemmTest, TakesSizesAndIdsOfEveryIntegerType) {
  for (const Type type : {kI8, kU8, kI16, kI32, kI64}) {
    for (const Storage storage : {Storage{}, kResident}) {
      const Types types = {kF32, kF32, kF32};
      for (GroupedCase gemm :
           {BySizes(3, 2, types, {type == kI8 ? 127 : 200, 0, 2}),
            Routed(3, 2, types, {.experts = 3, .tokens = 9, .some_unrouted = type != kU8})}) {
        gemm.indices = {type, storage};
        Check(gemm);
      }
    }
  }
}

TEST_P(GroupedGemmTest, SortsManyPicksAmongManyExperts) {
  const Types types = {kF32, kF32, kF32};
  CheckBothWays(Routed(2, 3, types, {.experts = 257, .tokens = 1031, .picks = 8, .weights = kF32}));
  std::vector<int64_t> sizes(5000);
  for (int64_t& size : sizes) size = Between(0, 4, rng_) / 4;
  CheckBothWays(BySizes(2, 3, types, sizes));
}

TEST_P(GroupedGemmTest, HasNothingToDo) {
  const Types types = {kBf16, kBf16, kBf16};
  for (GroupedCase gemm :
       {BySizes(128, 128, types, {0, 0, 0}), BySizes(4, 4, types, {}), BySizes(4, 0, types, {1, 2}),
        BySizes(0, 4, types, {1, 2}), Routed(4, 4, types, {3, 0, 2}),
        Routed(4, 0, types, {3, 5, 2}),
        Routed(4, 4, types, {.experts = 3, .tokens = 5, .picks = 0, .weights = kF32}),
        Routed(4, 4, types, {.experts = 0, .tokens = 5, .some_unrouted = true})}) {
    gemm.d.storage = kResident;
    CheckBothWays(gemm);
    gemm.spare_rows = 3;
    if (!gemm.routing) CheckBothWays(gemm);
  }
}

TEST_P(GroupedGemmTest, KeepsANanToItsOwnRowAndIgnoresUnusedExperts) {
  const Dense a = Exact(kBf16, {4, 128}, [](At at) { return at.i % 2 == 1 ? kNan : 1; });
  const Dense b = Exact(kBf16, {128, 128, 3}, [](At at) { return at.b == 1 ? kNan : 1; });
  auto request = Parse<v1::GemmGroupedRequest>("group_sizes {integers: [1, 0, 2]}");
  *request.mutable_a() = Put(server(), a);
  *request.mutable_b() = Put(server(), b);
  const Dense want = Exact(kBf16, a.shape, [](At at) {
    return at.i == 1 ? kNan : at.i == 3 ? 0 : 128;
  });
  EXPECT_TRUE(Right(Mismatch(Read(server(), server().Call(request).d()), want)));
}

TEST_P(GroupedGemmTest, WrongSizesAndIdsOnTheDeviceStoreNothing) {
  constexpr Real kMost = std::numeric_limits<int64_t>::max();
  const auto check = [&](GroupedCase gemm, const Dense& wrong, std::string_view field) {
    gemm.d.storage = kResident;
    const GroupedProduct product(server(), gemm, rng_);
    v1::GemmGroupedRequest request = product.request();
    *(gemm.routing ? request.mutable_routing()->mutable_expert_ids()
                   : request.mutable_group_sizes()) = Put(server(), wrong, kResident);
    EXPECT_TRUE(Refused(server().Try(request), v1::ERROR_REASON_DEVICE_CHECK, field));
    const std::string d = server().Download(request.output().buffer().id());
    EXPECT_TRUE(Right(ByteMismatch(d, std::string(d.size(), kPoison))));
    EXPECT_TRUE(Right(product.Run()));
  };
  for (const int64_t k : {0, 3, 128}) {
    const Types types = {kBf16, kBf16, kBf16};
    for (const std::vector<Number>& sizes : std::vector<std::vector<Number>>{
             {2, 2, 3}, {-1, 4, 3}, {kMost, kMost, 8}, {0, 0, 0x1p32L}}) {
      check(BySizes(128, k, types, {1, 2, 3}), {kI64, {1, 3}, sizes}, "group_sizes");
    }
    for (const Real id : {3.0L, -2.0L, 0x1p32L}) {
      const Dense ids = {kI64, {2, 2}, {0, 1, id, 2}};
      check(Routed(128, k, types, {3, 2, 2}), ids, "routing.expert_ids");
      check(Routed(128, k, types, {.experts = 3, .tokens = 2, .picks = 2, .weights = kF32}), ids,
            "routing.expert_ids");
    }
  }
}

// The later op still runs, and must not carry another request's leftovers to where they can be
// read.
TEST_P(GroupedGemmTest, AResultThatWasNotStoredReadsAsZeros) {
  const std::string out = server().Upload(std::string(24, kPoison));
  const auto request = Parse<v1::ExecuteRequest>(absl::Substitute(
      R"(ops {convert {input {rows: 1 cols: 3 values: [7, 7, 7]} output {name: 'dead'}}}
         ops {convert {input {value: 'dead'} output {name: 'sizes' type: DATA_TYPE_I32}}}
         ops {gemm_grouped {a {rows: 3 cols: 2 values: [1, 2, 3, 4, 5, 6]} $0
                            group_sizes {value: 'sizes'} output {name: 'd'}}}
         ops {convert {input {value: 'd'} output {buffer {id: '$1'}}}})",
      kThreeExperts, out));
  EXPECT_TRUE(Refused(server().Try(request), v1::ERROR_REASON_DEVICE_CHECK,
                      "ops[2].gemm_grouped.group_sizes"));
  EXPECT_EQ(server().Download(out), std::string(24, 0));
}

TEST_P(GroupedGemmTest, RunsAWholeLayerOnResidentBlockScaledWeights) {
  constexpr int64_t kTokens = 75, kHidden = 256, kInner = 128, kExperts = 8, kPicks = 2;
  const OperandCase resident = BlockScaled({}).b;
  const Operand gate_up =
      RandomOperand(server(), resident, {kHidden, 2 * kInner, kExperts}, Values::kFull, rng_);
  const Operand down =
      RandomOperand(server(), resident, {kInner, kHidden, kExperts}, Values::kFull, rng_);
  const Dense x = Random(kBf16, {kTokens, kHidden}, Values::kFull, rng_);

  auto request = Parse<v1::ExecuteRequest>(R"(
      ops {top_k {k: 2 scores {name: 'weights'} indices {name: 'ids'}}}
      ops {quantize {quantization {recipe: RECIPE_BLOCK_1D} output {name: 'x'}}}
      ops {gemm_grouped {a {value: 'x'} transpose_b: TRANSPOSE_TRANSPOSE
                         routing {expert_ids {value: 'ids'}} output {name: 'gate_up'}}}
      ops {elementwise {function: FUNCTION_SILU x {value: 'gate_up' window {cols: 128}}
                        output {name: 'gate'}}}
      ops {elementwise {function: FUNCTION_MULTIPLY x {value: 'gate'}
                        y {value: 'gate_up' window {col: 128}} output {name: 'h'}}}
      ops {quantize {input {value: 'h'} quantization {recipe: RECIPE_BLOCK_1D} output {name: 'q'}}}
      ops {gemm_grouped {a {value: 'q'} transpose_b: TRANSPOSE_TRANSPOSE
                         routing {expert_ids {value: 'ids'} weights {value: 'weights'}}
                         output {type: DATA_TYPE_BF16}}})");
  const auto op = [&](int index) { return request.mutable_ops(index); };
  *op(0)->mutable_top_k()->mutable_input() =
      Put(server(), Random(kF32, {kTokens, kExperts}, Values::kFull, rng_));
  *op(1)->mutable_quantize()->mutable_input() = Put(server(), x);
  *op(2)->mutable_gemm_grouped()->mutable_b() = gate_up.matrix;
  *op(6)->mutable_gemm_grouped()->mutable_b() = down.matrix;
  const Dense y = Read(server(), server().Call(request).results(6).gemm_grouped().d());

  // Quantizing turns a last-place difference into a whole step, so the reference starts again from
  // each value that a second run shows, once that has passed.
  for (v1::Output* output :
       {op(0)->mutable_top_k()->mutable_scores(), op(0)->mutable_top_k()->mutable_indices(),
        op(2)->mutable_gemm_grouped()->mutable_output(),
        op(4)->mutable_elementwise()->mutable_output()}) {
    output->set_reply(v1::ENCODING_DATA);
  }
  const v1::ExecuteResponse shown = server().Call(request);
  const Dense weights = Read(server(), shown.results(0).top_k().scores());
  const Dense ids = Read(server(), shown.results(0).top_k().indices());
  const Dense both = Read(server(), shown.results(2).gemm_grouped().d());
  const Dense h = Read(server(), shown.results(4).elementwise().output());
  const auto quantized = [&](const Dense& values) {
    return Dequantize(Quantize(values, op(1)->quantize().quantization(), kE4m3), kE4m3);
  };

  EXPECT_TRUE(Right(Mismatch(
      both, MultiplyRouted({.a = quantized(x), .b = gate_up.values, .result = kF32, .scaled = true},
                           ids, std::nullopt))));
  Expected swiglu;
  swiglu.values = Exact(kF32, {kTokens * kPicks, kInner}, [&](At at) {
    const Number up = both[{0, at.i, kInner + at.j}];
    swiglu.tolerance.push_back(0x1p-19L * std::abs(both[at] * up));
    return Silu(both[at].real()) * up;
  });
  EXPECT_TRUE(Right(Mismatch(h, swiglu)));
  EXPECT_TRUE(Right(Mismatch(
      y, MultiplyRouted({.a = quantized(h), .b = down.values, .result = kBf16, .scaled = true}, ids,
                        weights))));
}

}  // namespace
}  // namespace gemmd::test
