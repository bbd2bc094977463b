// Programs: named results, windows on them, and the order of ops.
#include <gmock/gmock.h>

#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using testing::ElementsAre;

class ProgramTest : public ServerTest {
 protected:
  v1::ExecuteResponse Execute(std::string_view text) {
    return server().Call(Parse<v1::ExecuteRequest>(text));
  }
};
GEMMD_SERVER_SUITE(ProgramTest);

TEST_P(ProgramTest, FeedsNamedResultsAndTheirWindowsToLaterOps) {
  const v1::ExecuteResponse response = Execute(R"(
      ops {gemm {a {rows: 3 cols: 1 values: [1, 2, 3]} b {rows: 1 cols: 3 values: [1, 10, 100]}
                 output {name: 'outer' order: ORDER_COLUMN_MAJOR}}}
      ops {gemm {a {value: 'outer' window {row: 1 col: 1}} b {value: 'outer' window {rows: 2 cols: 1}}
                 output {name: 'both' reply: ENCODING_VALUES}}}
      ops {elementwise {function: FUNCTION_ADD x {value: 'both'} y {value: 'outer' window {row: 2 cols: 2}}
                        output {reply: ENCODING_VALUES}}})");
  ASSERT_EQ(response.results_size(), 3);
  const v1::Matrix& outer = response.results(0).gemm().d();
  EXPECT_EQ(outer.value(), "outer");
  EXPECT_EQ(outer.rows(), 3);
  EXPECT_EQ(outer.values_size(), 0);
  EXPECT_THAT(response.results(1).gemm().d().values(), ElementsAre(420, 630));
  EXPECT_THAT(response.results(2).elementwise().output().values(), ElementsAre(423, 450, 633, 660));
  EXPECT_FALSE(response.results(0).gemm().has_stats());
  EXPECT_EQ(response.stats().batch_size(), 1);
  EXPECT_NE(response.stats().kernel(), "");
}

TEST_P(ProgramTest, ComputesItsOwnCoefficients) {
  const v1::ExecuteResponse response = Execute(R"(
      ops {convert {input {rows: 2 cols: 1 values: [3, 4]} output {name: 'x'}}}
      ops {gemm {a {value: 'x'} b {value: 'x'} transpose_a: TRANSPOSE_TRANSPOSE output {name: 'dot'}}}
      ops {elementwise {function: FUNCTION_SQRT x {value: 'dot'} output {name: 'norm'}}}
      ops {gemm {a {value: 'x'} b {rows: 1 cols: 1 values: 2} alpha {matrix {value: 'norm'}}
                 c {value: 'x'} beta {matrix {value: 'dot'}}}})");
  EXPECT_THAT(response.results().at(3).gemm().d().values(), ElementsAre(105, 140));
}

TEST_P(ProgramTest, LaterOpsSeeEarlierWritesToABuffer) {
  const std::string id = server().Upload(Pack(Filled(kF64, {}, 1)));
  const std::string cell =
      absl::Substitute("{type: DATA_TYPE_F64 rows: 1 cols: 1 buffer {id: '$0'}}", id);
  const std::string copy =
      absl::Substitute("ops {convert {input $0 output {reply: ENCODING_VALUES}}}", cell);
  const std::string twice = absl::Substitute(
      "ops {elementwise {function: FUNCTION_ADD x $0 y $0 output {buffer {id: '$1'}}}}", cell, id);
  const v1::ExecuteResponse response = Execute(copy + twice + twice + copy);
  EXPECT_THAT(response.results().at(0).convert().output().values(), ElementsAre(1));
  EXPECT_THAT(response.results().at(3).convert().output().values(), ElementsAre(4));
}

// Temporaries are reused after their last use, which must not be mistaken for an earlier one.
TEST_P(ProgramTest, KeepsEachTemporaryUntilItsLastUse) {
  constexpr int kOps = 300;
  const Shape shape{17, 19};
  std::vector<Dense> values = {Random(kI32, shape, Values::kFull, rng_)};
  auto request = Parse<v1::ExecuteRequest>("ops {convert {output {name: '0'}}}");
  *request.mutable_ops(0)->mutable_convert()->mutable_input() = Put(server(), values[0]);
  for (int op = 1; op < kOps; ++op) {
    const int64_t earlier = Between(std::max(0, op - 20), op - 1, rng_);
    MergeText(absl::Substitute(R"(ops {elementwise {function: FUNCTION_ADD x {value: '$0'}
                                       y {value: '$1' window {row: $2 rows: 1}} output {name: '$3'}}})",
                               op - 1, earlier, op % shape.rows, op),
              request);
    values.push_back(Exact(kI32, shape, [&](At at) {
      return Wrap(kI32,
                  BitsOf(values[op - 1][at]) + BitsOf(values[earlier][{0, op % shape.rows, at.j}]));
    }));
  }
  request.mutable_ops(kOps - 1)->mutable_elementwise()->mutable_output()->set_reply(
      v1::ENCODING_DATA);
  const v1::Matrix last = server().Call(request).results().at(kOps - 1).elementwise().output();
  EXPECT_TRUE(Right(Mismatch(Read(server(), last), values.back())));
}

TEST_P(ProgramTest, NamedResultsCarryTheirScales) {
  for (const Recipe recipe : kRecipes) {
    Case(v1::Recipe_Name(recipe), [&] {
      const Dense x = Random(kF32, {64, 256}, Values::kFull, rng_);
      auto request = Parse<v1::ExecuteRequest>("ops {quantize {output {name: 'q'}}}");
      v1::QuantizeOp& quantize = *request.mutable_ops(0)->mutable_quantize();
      *quantize.mutable_input() = Put(server(), x);
      quantize.mutable_quantization()->set_recipe(recipe);
      if (CanSwizzle(recipe))
        quantize.mutable_quantization()->set_layout(v1::SCALE_LAYOUT_SWIZZLED);

      const Type type = DefaultElementType(recipe);
      const Operand a{Parse<v1::Matrix>("value: 'q'"),
                      Dequantize(Quantize(x, quantize.quantization(), type), type)};
      const Product product(server(), Plain({64, 128, 256}, {type, kBf16, kF32}, Values::kFull),
                            rng_, a);
      *request.add_ops()->mutable_gemm() = product.request();
      EXPECT_TRUE(Right(product.Mismatch(server().Call(request).results().at(1).gemm())));
    });
  }
}

TEST_P(ProgramTest, EveryOpTakesAMatrixWithoutRows) {
  std::string ops = R"(
      ops {convert {input {type: DATA_TYPE_F32 cols: 32} output {name: 'none'}}}
      ops {elementwise {function: FUNCTION_ADD x {value: 'none'} y {rows: 1 cols: 1 values: 1}}}
      ops {add_rms_norm {x {value: 'none'} residual {value: 'none'} sum {}}}
      ops {top_k {input {value: 'none'} k: 3}})";
  for (const Recipe recipe : kRecipes) {
    absl::SubstituteAndAppend(&ops, R"(
        ops {quantize {input {value: 'none'} quantization {recipe: $0} output {name: '$0'} amax {}}}
        ops {dequantize {input {value: '$0'}}})",
                              v1::Recipe_Name(recipe));
  }
  const v1::ExecuteResponse response = Execute(ops);
  EXPECT_EQ(Name(Read(server(), response.results().at(3).top_k().indices()).shape), "1x0x3");
  for (int op = 4; op < response.results_size(); op += 2) {
    EXPECT_TRUE(Right(
        Mismatch(Read(server(), response.results(op).quantize().amax()), Filled(kF32, {}, 0))));
  }
}

TEST_P(ProgramTest, CountlessRowsWithoutColumnsTakeNoTime) {
  for (const char* recipe : {"RECIPE_PER_TENSOR", "RECIPE_NVFP4"}) {
    Execute(absl::Substitute(R"(ops {quantize {input {type: DATA_TYPE_F32 rows: 100000000000000}
                                               quantization {recipe: $0}}})",
                             recipe));
  }
}

TEST_P(ProgramTest, AProductThatFeedsMoreThanTopKExistsInFull) {
  const v1::ExecuteResponse response = Execute(R"(
      ops {gemm {a {rows: 1 cols: 1 values: 2} b {rows: 1 cols: 3 values: [1, 3, 2]} output {name: 's'}}}
      ops {top_k {input {value: 's'} k: 2 indices {reply: ENCODING_VALUES}}}
      ops {convert {input {value: 's'} output {reply: ENCODING_VALUES}}})");
  EXPECT_THAT(response.results().at(1).top_k().indices().integers(), ElementsAre(1, 2));
  EXPECT_THAT(response.results().at(2).convert().output().values(), ElementsAre(2, 6, 4));
}

}  // namespace
}  // namespace gemmd::test
