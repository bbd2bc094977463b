// Requests that wait together share a launch, and each gets the answer that it would get alone.
#include <algorithm>

#include "absl/strings/str_replace.h"
#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

constexpr int kCount = 8;

class BatchingTest : public ServerTest {
 protected:
  // Sends the requests at once, over two connections.
  template <typename Request>
  auto Together(const std::vector<Request>& requests) {
    const Client other(holding_server().process().address());
    other.Call(v1::GetServerInfoRequest());
    std::vector<decltype(other.Start(requests[0]))> calls;
    calls.reserve(requests.size());
    for (const Request& request : requests) {
      calls.push_back((calls.size() % 2 == 0 ? other : static_cast<const Client&>(holding_server()))
                          .Start(request));
    }
    std::vector<decltype(calls[0].Wait())> replies;
    replies.reserve(calls.size());
    for (auto& call : calls) replies.push_back(call.Wait());
    return replies;
  }

  // Checks each answer, and returns the size of the smallest batch that one came from.
  int RunTogether(const std::vector<Product>& products) {
    std::vector<v1::GemmRequest> requests;
    requests.reserve(products.size());
    for (const Product& product : products) requests.push_back(product.request());
    const auto replies = Together(requests);
    int smallest = static_cast<int>(products.size());
    for (size_t i = 0; i < products.size(); ++i) {
      Case("merged product", [&] {
        ASSERT_TRUE(replies[i].ok()) << replies[i].ToString();
        EXPECT_TRUE(Right(products[i].Mismatch(replies[i].response)));
      });
      smallest = std::min(smallest, replies[i].response.stats().batch_size());
    }
    return smallest;
  }

  std::vector<Product> Copies(const GemmCase& gemm) {
    std::vector<Product> products;
    while (products.size() < kCount) products.emplace_back(holding_server(), gemm, rng_);
    return products;
  }

  // Quantizes `input`, and multiplies it by the resident `weights`.
  v1::ExecuteRequest QuantizeThenMultiply(const Dense& input, Recipe recipe,
                                          const v1::Matrix& weights) {
    auto request = Parse<v1::ExecuteRequest>(
        "ops {quantize {output {name: 'q'} amax {}}} ops {gemm {a {value: 'q'}}}");
    *request.mutable_ops(0)->mutable_quantize()->mutable_input() = Put(holding_server(), input);
    request.mutable_ops(0)->mutable_quantize()->mutable_quantization()->set_recipe(recipe);
    *request.mutable_ops(1)->mutable_gemm()->mutable_b() = weights;
    return request;
  }
};
GEMMD_SERVER_SUITE(BatchingTest);

TEST_P(BatchingTest, ProductsOfOneShapeShareALaunch) {
  const TestServer& holding = holding_server();
  const double launches = holding.Metric("gemmd_launches_total");
  EXPECT_EQ(RunTogether(Copies(Plain(kSmallAligned, {kF32, kF32, kF32}))), kCount);
  EXPECT_LT(holding.Metric("gemmd_launches_total") - launches, kCount);

  GemmCase gemm = Plain(kTiny, {kF16, kF16, kF16}, Values::kFull);
  gemm.beta = 2;
  gemm.c = {kF16};
  gemm.bias = Bias::kPerRow;
  gemm.activation = v1::ACTIVATION_SILU;
  gemm.pre_activation = {kF32};
  gemm.d.storage.pad = 3;
  EXPECT_EQ(RunTogether(Copies(gemm)), kCount);
}

TEST_P(BatchingTest, ProductsOnTheSameWeightsShareALaunch) {
  constexpr int64_t kSide = 512;
  for (const Recipe recipe : {kNoRecipe, kMxfp8}) {
    const OperandCase stored{
        .type = recipe == kNoRecipe ? kBf16 : kE4m3, .storage = kResident, .recipe = recipe};
    const Operand weights =
        RandomOperand(holding_server(), stored, {kSide, kSide}, Values::kSmallIntegers, rng_);
    for (const bool as_a : {false, true}) {
      SCOPED_TRACE(absl::StrCat(v1::Recipe_Name(recipe), as_a ? " as A" : " as B"));
      std::vector<Product> products;
      for (int extent = 1; extent <= kCount; ++extent) {
        GemmCase gemm =
            Plain({as_a ? kSide : extent, as_a ? extent : kSide, kSide}, {kBf16, kBf16, kF32});
        gemm.activation = v1::ACTIVATION_RELU;
        // What is stacked, rows of A or columns of B, has to be contiguous.
        gemm.b.storage.column_major = gemm.d.storage.column_major = as_a;
        products.emplace_back(holding_server(), gemm, rng_,
                              as_a ? std::optional(weights) : std::nullopt,
                              as_a ? std::nullopt : std::optional(weights));
      }
      EXPECT_EQ(RunTogether(products), kCount);
    }
  }
}

TEST_P(BatchingTest, SmallProductsOfMixedShapesShareALaunch) {
  std::vector<Product> products;
  for (int i = 1; i <= kCount; ++i) {
    products.emplace_back(holding_server(), Plain({3 * i, 30 - i, i}, {kF32, kF32, kF32}), rng_);
  }
  EXPECT_EQ(RunTogether(products), kCount);
}

// Each differs from the first in one thing that a merge must not lose.
TEST_P(BatchingTest, NearlyEqualProductsKeepTheirDifferences) {
  const GemmCase base = Plain({16, 16, 16}, {kF32, kF32, kF32}, Values::kFull);
  std::vector<GemmCase> gemms = {base};
  const auto another = [&]() -> GemmCase& { return gemms.emplace_back(base); };
  another().alpha = 2;
  another().a.transpose = v1::TRANSPOSE_TRANSPOSE;
  another().a.type = kF16;
  another().a.storage.pad = 1;
  another().a.storage.margin = 1;
  another().a = {.type = kE4m3, .recipe = kPerTensor};
  another().a = {.type = kE4m3, .recipe = kPerLine};
  another().a = {.type = kE4m3, .recipe = kBlock2d};
  another().d.type = kBf16;
  another().d.storage.column_major = true;
  another().d.storage.pad = 1;
  another().d.storage.place = Place::kNumbers;
  another().d.storage.place = Place::kNewBuffer;
  another().bias = Bias::kPerColumn;
  another().bias = Bias::kPerRow;
  another().activation = v1::ACTIVATION_RELU;
  another().pre_activation = {kF32};
  another().tf32 = true;
  for (const int beta : {1, 2}) {
    another().c = {kF32};
    gemms.back().beta = beta;
  }
  const Operand weights =
      RandomOperand(holding_server(), {kF32, kResident}, {16, 16}, base.values, rng_);
  std::vector<Product> products;
  for (int copy = 0; copy < 4; ++copy) {
    for (const GemmCase& gemm : gemms) {
      products.emplace_back(holding_server(), gemm, rng_, std::nullopt,
                            copy < 2 ? std::optional(weights) : std::nullopt);
    }
  }
  RunTogether(products);
}

TEST_P(BatchingTest, SwizzlesShareALaunch) {
  std::vector<Quantized> matrices;
  std::vector<v1::SwizzleScalesRequest> requests;
  for (int i = 1; i <= kCount; ++i) {
    const Shape shape{30 * i, 200 - 20 * i};
    matrices.push_back(RandomQuantized(kMxfp8, false, kE4m3, shape, Values::kFull, rng_));
    requests.push_back(Parse<v1::SwizzleScalesRequest>(absl::Substitute(
        "recipe: RECIPE_MXFP8 tensors {rows: $0 cols: $1}", shape.rows, shape.cols)));
    requests.back().mutable_tensors(0)->mutable_scales()->set_data(
        ScaleBytes(matrices.back(), false, kPoison));
  }
  const auto replies = Together(requests);
  for (int i = 0; i < kCount; ++i) {
    ASSERT_TRUE(replies[i].ok()) << replies[i].ToString();
    EXPECT_TRUE(Right(
        ScalesMismatch(holding_server(), replies[i].response.scales().at(0), matrices[i], true)));
    EXPECT_EQ(replies[i].response.stats().batch_size(), kCount);
  }
}

TEST_P(BatchingTest, EachConversionCountsItsOwnInexactScales) {
  std::vector<v1::BlockScalesToMxfp8Request> requests;
  for (int inexact = 0; inexact < kCount; ++inexact) {
    requests.push_back(Parse<v1::BlockScalesToMxfp8Request>(
        "recipe: RECIPE_BLOCK_1D tensors {rows: 8 cols: 128}"));
    requests.back().mutable_tensors(0)->mutable_scales()->set_data(
        Pack(Exact(kF32, {1, 8}, [&](At at) { return at.j < inexact ? 3 : 2; })));
  }
  const auto replies = Together(requests);
  for (int i = 0; i < kCount; ++i) EXPECT_EQ(replies[i].response.inexact_scales(), i);
}

TEST_P(BatchingTest, ProgramsOnTheSameWeightsShareTheirLaunches) {
  const Dense weights = Random(kF32, {24, 24}, Values::kSmallIntegers, rng_);
  const v1::Matrix resident = Put(holding_server(), weights, {Place::kDescribed});
  const auto layer = [&](const Dense& x) {
    return Multiply({.a = x, .b = weights, .result = kF32});
  };
  std::vector<v1::ExecuteRequest> requests;
  std::vector<Dense> wants;
  for (int rows = 1; rows <= kCount; ++rows) {
    const Dense x = Random(kF32, {rows, 24}, Values::kSmallIntegers, rng_);
    requests.push_back(Parse<v1::ExecuteRequest>(absl::Substitute(
        R"(ops {gemm {b {buffer {id: '$0'}} output {name: 'h'}}}
           ops {elementwise {function: FUNCTION_RELU x {value: 'h'} output {name: 'r'}}}
           ops {gemm {a {value: 'r'} b {buffer {id: '$0'}}}})",
        resident.buffer().id())));
    *requests.back().mutable_ops(0)->mutable_gemm()->mutable_a() = Put(holding_server(), x);
    wants.push_back(layer(Activate(layer(x), v1::ACTIVATION_RELU, 0, kF32).values).values);
  }
  const auto replies = Together(requests);
  for (int i = 0; i < kCount; ++i) {
    ASSERT_TRUE(replies[i].ok()) << replies[i].ToString();
    EXPECT_TRUE(Right(Mismatch(
        Read(holding_server(), replies[i].response.results().at(2).gemm().d()), wants[i])));
    EXPECT_EQ(replies[i].response.stats().batch_size(), kCount);
  }
}

// Ops that mix rows, pad them or turn them into columns must keep programs apart. Each program
// multiplies its own rows by shared weights into `h`, and then goes on in one of these ways.
TEST_P(BatchingTest, AnyProgramGivesTheSameBytesMergedAsAlone) {
  std::vector<std::string> endings = {
      "top_k {input {value: 'h'} k: 3}",
      "add_rms_norm {x {value: 'h'} residual {value: 'h'} weight {$W window {rows: 1}} sum {}}",
      "convert {input {value: 'h'} transpose: TRANSPOSE_TRANSPOSE}",
      "convert {input {value: 'h'} output {order: ORDER_COLUMN_MAJOR leading_dimension: 130}}",
      "convert {input {value: 'h' window {rows: 1}}}",
      "convert {input {value: 'h' window {col: 3 cols: 5}} output {leading_dimension: 7}}",
      "elementwise {function: FUNCTION_ADD x {value: 'h'} y {value: 'h' window {rows: 1}}}",
      "elementwise {function: FUNCTION_ADD x {value: 'h'} y {value: 'h' window {cols: 1}}}",
      "elementwise {function: FUNCTION_ADD x {value: 'h'} y {$W window {row: 1 rows: 1}}}",
      "elementwise {function: FUNCTION_ADD x {value: 'h'} y {$W window {row: 2 rows: 1}}}",
      "gemm {a {value: 'h'} b {value: 'h'} transpose_a: TRANSPOSE_TRANSPOSE}",
      "gemm {a {value: 'h'} b {value: 'h'} transpose_b: TRANSPOSE_TRANSPOSE}",
      "gemm {a {$W} b {value: 'h'} transpose_b: TRANSPOSE_TRANSPOSE bias {$W window {cols: 1}}}",
      "gemm {a {value: 'h'} b {$W} alpha {matrix {value: 'h' window {rows: 1 cols: 1}}}}",
      "gemm {a {value: 'h'} b {$W} c {value: 'h'} beta {real: 2}}",
      "gemm {a {value: 'h'} b {$W} bias {value: 'h' window {rows: 1}}}"};
  for (const Recipe recipe : kRecipes) {
    std::vector<std::string> ways = {""};
    if (DefaultElementType(recipe) != kE2m1)
      ways.emplace_back("orientation: ORIENTATION_COLUMNWISE");
    if (CanSwizzle(recipe)) ways.emplace_back("layout: SCALE_LAYOUT_SWIZZLED");
    for (const std::string& how : ways) {
      const std::string quantize =
          absl::Substitute("quantize {input {value: 'h'} quantization {recipe: $0 $1}",
                           v1::Recipe_Name(recipe), how);
      endings.push_back(quantize + "}");
      endings.push_back(quantize + " output {name: 'q'}}} ops {dequantize {input {value: 'q'}}");
    }
  }
  const v1::Matrix weights = Put(
      holding_server(), Random(kF32, {32, 32}, Values::kSmallIntegers, rng_), {Place::kDescribed});
  std::vector<v1::ExecuteRequest> requests;
  for (const std::string& ending : endings) {
    for (const int64_t rows : {1, 1, 1, 4, 4, 32, 32, 128, 128}) {
      requests.push_back(Parse<v1::ExecuteRequest>(
          absl::StrReplaceAll("ops {gemm {b {$W} output {name: 'h'}}} ops {" + ending + "}",
                              {{"$W", "buffer {id: '" + weights.buffer().id() + "'}"}})));
      *requests.back().mutable_ops(0)->mutable_gemm()->mutable_a() =
          Put(holding_server(), Random(kF32, {rows, 32}, Values::kSmallIntegers, rng_));
    }
  }
  auto merged = Together(requests);
  for (v1::ExecuteRequest& request : requests) request.mutable_options()->set_reproducible(true);
  auto alone = Together(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    Case(Brief(requests[i]), [&] {
      ASSERT_TRUE(merged[i].ok() && alone[i].ok()) << merged[i].ToString();
      const std::string stats = Brief(merged[i].response.stats());
      merged[i].response.clear_stats();
      alone[i].response.clear_stats();
      EXPECT_TRUE(Right(ByteMismatch(merged[i].response.SerializeAsString(),
                                     alone[i].response.SerializeAsString())))
          << " | " << stats;
    });
  }
}

TEST_P(BatchingTest, ALoudNeighbourChangesNothing) {
  const Dense weights = Random(kBf16, {64, 16}, Values::kSmallIntegers, rng_);
  const v1::Matrix resident = Put(holding_server(), weights, kResident);
  const Dense quiet = Random(kF32, {4, 64}, Values::kFull, rng_);
  std::vector<v1::ExecuteRequest> requests;
  for (const Recipe recipe : kRecipes) {
    for (const Dense& input : {quiet, Filled(kF32, {4, 64}, 1e30), Filled(kF32, {4, 64}, kInf),
                               Filled(kF32, {4, 64}, kNan)}) {
      requests.push_back(QuantizeThenMultiply(input, recipe, resident));
    }
  }
  const auto replies = Together(requests);
  for (size_t i = 0; i < requests.size(); i += 4) {
    const v1::Quantization& how = requests[i].ops(0).quantize().quantization();
    SCOPED_TRACE(v1::Recipe_Name(how.recipe()));
    ASSERT_TRUE(replies[i].ok()) << replies[i].ToString();
    const Type type = DefaultElementType(how.recipe());
    const Expected want = Multiply(
        {.a = Dequantize(Quantize(quiet, how, type), type), .b = weights, .result = kBf16});
    const auto& results = replies[i].response.results();
    EXPECT_TRUE(
        Right(Mismatch(Read(holding_server(), results.at(0).quantize().amax()), Amax(quiet))));
    EXPECT_TRUE(Right(Mismatch(Read(holding_server(), results.at(1).gemm().d()), want)));
  }
}

TEST_P(BatchingTest, InvalidAndCancelledNeighboursChangeNothing) {
  const TestServer& holding = holding_server();
  const std::vector<Product> products = Copies(Plain({4, 4, 4}, {kF32, kF32, kF32}));
  auto cancelled = holding.Start(products[0].request());
  auto expired = holding.Start(products[1].request(), kHold / 5);
  auto valid = holding.Start(products[2].request());
  for (const int bytes : {60, 68}) {
    v1::GemmRequest request = products[3].request();
    request.mutable_a()->set_data(std::string(bytes, 0));
    EXPECT_TRUE(Refused(holding.Try(request), v1::ERROR_REASON_INVALID_FIELD, "a.data",
                        {absl::StrCat(bytes), "64"}));
  }
  cancelled.cancel();
  EXPECT_EQ(cancelled.Wait().code, absl::StatusCode::kCancelled);
  EXPECT_EQ(expired.Wait().code, absl::StatusCode::kDeadlineExceeded);
  EXPECT_TRUE(Right(products[2].Mismatch(valid.Get())));
}

TEST_P(BatchingTest, AReproducibleCallRunsAloneAndRepeatsItsBits) {
  const Product product(holding_server(), Plain({24, 40, 1000}, {kF32, kF32, kF32}, Values::kFull),
                        rng_);
  std::vector<v1::GemmRequest> requests(kCount, product.request());
  requests[0].mutable_options()->set_reproducible(true);
  requests[5] = requests[0];
  const v1::GemmResponse alone = server().Call(requests[0]);
  EXPECT_TRUE(Right(product.Mismatch(alone)));
  const auto replies = Together(requests);
  for (const int i : {0, 5}) {
    EXPECT_EQ(replies[i].response.stats().batch_size(), 1);
    EXPECT_TRUE(replies[i].response.d().data() == alone.d().data());
  }
}

// Each program multiplies a few rows by the same weights, which invites stacking those rows.
TEST_P(BatchingTest, OpsAcrossRowsSeeOnlyTheirOwnCallsRows) {
  const auto draw = [&](Shape shape) {
    return Put(holding_server(), Random(kF32, shape, Values::kSmallIntegers, rng_));
  };
  const Dense elements = Random(kF32, {16, 16}, Values::kSmallIntegers, rng_);
  const v1::Matrix weights = Put(holding_server(), elements, {Place::kDescribed});
  for (const std::string_view text :
       {"reduce {input {$X} axis: AXIS_ROWS reduction: REDUCTION_SUM}",
        "reduce {input {$X} axis: AXIS_ROWS reduction: REDUCTION_RUNNING_SUM}",
        "reduce {input {$X} axis: AXIS_COLUMNS reduction: REDUCTION_ARGMAX}",
        "normalize {input {$X} axis: AXIS_ROWS normalization: NORMALIZATION_LOG_SOFTMAX}",
        "normalize {input {$X} axis: AXIS_COLUMNS normalization: NORMALIZATION_LAYER bias {$X}}",
        "attention {query {$X} key {$X} value {$X} scale: 0.001}",
        "attention {query {$X} key {$WEIGHTS} value {$WEIGHTS} scale: 0.01 causal_offset: 0}",
        "gather {input {$X} indices {$INDICES} axis: AXIS_ROWS}",
        "gather {input {$WEIGHTS} indices {$INDICES} axis: AXIS_ROWS}",
        "scatter {input {$X} indices {$INDICES} updates {$X} axis: AXIS_ROWS}",
        "concatenate {inputs {$X} inputs {$X} axis: AXIS_ROWS}",
        "elementwise {function: FUNCTION_ADD x {$X} y {$X view {shape: [4,16] strides: [1,4]}}}",
        "elementwise {function: FUNCTION_ADD x {$X} y {$X view {shape: [4,16] strides: [0,1]}}}"}) {
    SCOPED_TRACE(text);
    // The last call has an index out of range, which must fail it alone.
    const bool indexed = text.find("$INDICES") != std::string_view::npos;
    std::vector<v1::ExecuteRequest> requests(kCount);
    std::vector<v1::OpResult> alone;
    for (int i = 0; i < kCount; ++i) {
      const bool bad = indexed && i == kCount - 1;
      *requests[i].add_ops() =
          MakeOp("gemm {output {name: 'x'}}", {{"a", draw({4, 16})}, {"b", weights}});
      *requests[i].add_ops() = Parse<v1::Op>(absl::StrReplaceAll(
          text, {{"$X", "value: 'x'"},
                 {"$WEIGHTS", "buffer {id: '" + weights.buffer().id() + "'}"},
                 {"$INDICES",
                  absl::StrCat("rows: 4 cols: 1 integers: [3, 0, 1, ", bad ? 16 : i % 4, "]")}}));
      if (bad) continue;
      v1::ExecuteRequest single = requests[i];
      for (v1::Op& op : *single.mutable_ops()) {
        for (v1::Matrix* operand : OperandsOf(op)) {
          if (operand->has_buffer()) *operand = Put(server(), elements);
        }
      }
      alone.push_back(server().Call(single).results(1));
    }
    const auto replies = Together(requests);
    for (size_t i = 0; i < alone.size(); ++i) {
      ASSERT_TRUE(replies[i].ok()) << replies[i].ToString();
      const Dense want = Read(server(), ResultOf(alone[i]));
      const std::vector<Real> tolerance(want.elements.size(), want.type == kF32 ? 1e-3 : 0);
      EXPECT_TRUE(Right(
          Mismatch(Read(server(), ResultOf(replies[i].response.results(1))), want, tolerance)));
    }
    if (indexed) {
      EXPECT_TRUE(Refused(replies.back(), v1::ERROR_REASON_DEVICE_CHECK));
    }
  }
}

}  // namespace
}  // namespace gemmd::test
