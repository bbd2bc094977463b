// Every op and buffer call, small enough to travel inline.
#include <array>
#include <complex>
#include <future>
#include <numeric>
#include <thread>

#include <gmock/gmock.h>

#include "client/tests/fixture.h"

namespace gemmd::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;

using CallsTest = WithServer;
GEMMD_ON_BOTH_BACKENDS(CallsTest);

Matrix Square() { return Matrix::Own<float>(2, 2, {1, 2, 3, 4}); }

TEST_P(CallsTest, SendsEveryPartOfAProduct) {
  const auto reply = client().Run(Gemm{.a = Square(),
                                       .b = Matrix::Own<float>(2, 2, {1, -1, 0, 2}),
                                       .c = Matrix::Own<float>(2, 2, {1, 0, 0, 1}),
                                       .alpha = 2,
                                       .beta = Matrix::Own<float>(1, 1, {10}),
                                       .transpose_a = Transpose::kTranspose,
                                       .bias = Matrix::Own<float>(1, 2, {-5, 0}),
                                       .activation = Activation::kRelu,
                                       .output = {.order = Order::kColumnMajor},
                                       .pre_activation = Output{}});
  EXPECT_THAT(reply.d.elements<float>(), ElementsAre(7, 0, 10, 22));
  EXPECT_THAT(Values(reply.pre_activation), ElementsAre(7, 10, -1, 22));
  EXPECT_FALSE(reply.amax);
  EXPECT_EQ(reply.stats.batch_size, 1);
  EXPECT_NE(reply.stats.kernel, "");
}

TEST_P(CallsTest, SendsComplexScalarsAndConjugates) {
  using Complex = std::complex<double>;
  const Matrix z = Matrix::Own<Complex>(1, 1, {{3, 4}});
  const Gemm product = {
      .a = z, .b = z, .alpha = Complex(0, 2), .transpose_b = Transpose::kConjugate};
  EXPECT_THAT(client().Run(product).d.elements<Complex>(), ElementsAre(Complex(0, 50)));
}

TEST_P(CallsTest, TakesABatchFromItsOperands) {
  Matrix a = SmallIntegers(6, 4);
  a.rows = 2;
  a.batch_count = 3;
  const Matrix b = SmallIntegers(4, 5);
  const Matrix d = client().Run(Gemm{.a = a, .b = b}).d;
  EXPECT_EQ(d.batch_count, 3);
  EXPECT_EQ(Values(d), Product(a, b));
}

TEST_P(CallsTest, GivesEachResultOfAListItsOwnDestination) {
  std::vector<float> mine(4);
  const auto results =
      client()
          .Run(GemmArray{.problems = {{.a = Square(), .b = Square(), .output = Output::Resident()},
                                      {.a = Square(),
                                       .b = Square(),
                                       .output = Output::Into<float>(mine),
                                       .pre_activation = Output{}},
                                      {.a = SmallIntegers(0, 2), .b = Square()}}})
          .results;
  ASSERT_EQ(results.size(), 3);
  EXPECT_THAT(Values(client().Fetch(results[0].d)), ElementsAre(7, 10, 15, 22));
  EXPECT_THAT(mine, ElementsAre(7, 10, 15, 22));
  EXPECT_THAT(Values(results[1].pre_activation), ElementsAre(7, 10, 15, 22));
  EXPECT_TRUE(results[2].d.bytes().empty());
}

TEST_P(CallsTest, RefusesResultMemoryThatIsTooSmall) {
  std::vector<float> mine(3);
  const Error error = ErrorOf([&] { client().Run(Convert{Square(), Output::Into<float>(mine)}); });
  EXPECT_THAT(error.what(), HasSubstr("12 bytes but the result needs 16"));
}

TEST_P(CallsTest, ChainsTheOpsOfAProgram) {
  Program program;
  const Matrix product = program.Define(Gemm{.a = Square(), .b = Square()});
  const Matrix last_row = product.Block({.row = 1});
  const Matrix less = program.Define(Elementwise{Function::kSubtract, product, last_row});
  const Step best = program.Add(TopK{.input = less, .k = 1});
  const Step norm = program.Add(AddRmsNorm{.x = Matrix::Own<float>(1, 2, {1, -6}),
                                           .residual = Matrix::Own<float>(1, 2, {1, 4}),
                                           .weight = last_row,
                                           .epsilon = 0,
                                           .sum = Output{}});
  const Step turned = program.Add(Convert{product, {DataType::kI32}, Transpose::kTranspose});
  const ProgramResult result = client().Run(program);
  EXPECT_THAT(Values(result[best].scores), ElementsAre(-8, 0));
  EXPECT_THAT(result[best].indices.elements<int64_t>(), ElementsAre(0, 0));
  EXPECT_THAT(Values(result[norm].sum), ElementsAre(2, -2));
  EXPECT_THAT(Values(result[norm].output),
              ElementsAre(testing::FloatEq(15), testing::FloatEq(-22)));
  EXPECT_THAT(result[turned].output.elements<int32_t>(), ElementsAre(7, 15, 10, 22));
}

TEST_P(CallsTest, CarriesScalesWhereverAQuantizedMatrixGoes) {
  const Matrix x = SmallIntegers(5, 64);
  for (const Recipe recipe : {Recipe::kMxfp8, Recipe::kBlock1d, Recipe::kNvfp4}) {
    const auto reply = client().Run(Quantize{x, {recipe}, {}, Output{}});
    EXPECT_THAT(Values(reply.amax), ElementsAre(4));
    const auto decode = [&](const Matrix& q) { return Values(client().Run(Dequantize{q}).output); };
    const std::vector<float> decoded = decode(reply.output);
    EXPECT_THAT(decoded, testing::Pointwise(testing::FloatNear(0.7), Values(x)));
    const Buffer resident = client().Put(reply.output);
    EXPECT_EQ(decode(resident.matrix), decoded);
    EXPECT_EQ(decode(client().Fetch({.source = resident.ref})), decoded);
  }
}

TEST_P(CallsTest, SwizzlesAndUnswizzles) {
  std::vector<uint8_t> compact(128 * 4);
  for (size_t i = 0; i < compact.size(); ++i) compact[i] = i % 251;
  const ScaleTensor tensor = {128, 128, Matrix::Own(128, 4, compact)};
  const Scales tiled =
      client().Run(SwizzleScales{.recipe = Recipe::kMxfp8, .tensors = {tensor}}).scales.at(0);
  EXPECT_EQ(tiled.layout, ScaleLayout::kSwizzled);
  EXPECT_EQ(tiled.matrix.bytes().As<uint8_t>()[4], compact[32 * 4]);
  const ScaleGroup group = {.count = 1,
                            .cols = 128,
                            .member_rows = Matrix::Own<int64_t>(1, 1, {128}),
                            .scales = tiled.matrix};
  const auto back = client().Run(UnswizzleScales{.recipe = Recipe::kMxfp8, .group = group});
  EXPECT_THAT(back.scales.at(0).matrix.bytes().As<uint8_t>(), ElementsAreArray(compact));
}

TEST_P(CallsTest, CountsInexactBlockScales) {
  const ScaleTensor tensor = {128, 256, Matrix::Own<float>(1, 2, {2, 3})};
  const auto reply = client().Run(BlockScalesToMxfp8{Recipe::kBlock2d, {tensor}});
  EXPECT_EQ(reply.inexact_scales, 1);
  EXPECT_EQ(reply.scales.at(0).matrix.bytes().size(),
            client().GetMxfp8ScalesSize(1, 128, 256, Varying::kNeither));
}

TEST_P(CallsTest, KeepsTheCodeReasonAndMessageOfAnError) {
  const Gemm mismatched = {.a = SmallIntegers(2, 128), .b = SmallIntegers(96, 2)};
  for (const Error& error : {ErrorOf([&] { client().Run(mismatched); }),
                             ErrorOf([&] { client().Submit(mismatched).get(); })}) {
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
    EXPECT_EQ(error.reason(), ErrorReason::kInvalidField);
    EXPECT_THAT(error.what(), testing::AllOf(HasSubstr("96"), HasSubstr("128")));
  }
}

TEST_P(CallsTest, WritesAndFetchesWindows) {
  const Buffer buffer = client().CreateBuffer({.description = Matrix{DataType::kF32, 3, 3}});
  const Matrix corner = buffer.matrix.Block({.row = 1, .col = 1});
  client().Run(Convert{Square(), Output::Over(corner)});
  EXPECT_THAT(Values(client().Fetch(buffer.matrix)), ElementsAre(0, 0, 0, 0, 1, 2, 0, 3, 4));
  EXPECT_THAT(Values(client().Fetch(corner.Block({.col = 1}))), ElementsAre(2, 4));
}

TEST_P(CallsTest, RenewsABufferWhileAnyCopyLivesAndThenDeletesIt) {
  Matrix kept = client().Run(Convert{Square(), {.destination = ToNewBuffer{1s}}}).output;
  std::this_thread::sleep_for(2500ms);
  EXPECT_EQ(Values(client().Fetch(kept)), Values(Square()));
  const double deleted = Served("DeleteBuffer");
  kept = {};
  EXPECT_TRUE(Eventually([&] { return Served("DeleteBuffer") > deleted; }));
  // The renewer now runs out of work, and must wake up for more.
  std::this_thread::sleep_for(400ms);
  client().Put(Square());
  EXPECT_TRUE(Eventually([&] { return Served("DeleteBuffer") > deleted + 1; }));
}

TEST_P(CallsTest, APublishedBufferOutlivesItsClient) {
  client().Publish({{client().Put(Square()).ref, "calls/square"}});
  DestroyClient();
  EXPECT_EQ(Values(client().Fetch(Matrix::Published("calls/square"))), Values(Square()));
  const std::vector<Buffer> listed = client().ListBuffers("calls/");
  ASSERT_EQ(listed.size(), 1);
  EXPECT_EQ(listed[0].bytes, 16);
  client().DeleteBuffer({.name = listed[0].name});
  EXPECT_EQ(ErrorOf([&] { client().GetBuffer(listed[0].ref); }).code(), ErrorCode::kNotFound);
}

TEST_P(CallsTest, GroupsRowsBySizesOrRoutesThem) {
  const Matrix a = Matrix::Own<float>(3, 1, {1, 2, 3});
  Matrix experts = Matrix::Own<float>(1, 2, {1, 10, 100, 1000});
  experts.batch_count = 2;
  const GemmGrouped by_sizes = {
      .a = a, .b = experts, .grouping = Matrix::Own<int32_t>(1, 2, {1, 1})};
  EXPECT_THAT(Values(client().Run(by_sizes).d), ElementsAre(1, 10, 200, 2000, 0, 0));

  Program program;
  const Routing routing = {Matrix::Own<int64_t>(3, 2, {0, 1, 1, -1, 0, 0}),
                           Matrix::Own<float>(3, 2, {1, 1, 2, 9, 1, -2})};
  const Matrix mixed = program.Define(GemmGrouped{
      .a = a,
      .b_list = {Matrix::Own<float>(2, 1, {1, 10}), Matrix::Own<float>(2, 1, {100, 1000})},
      .transpose_b = Transpose::kTranspose,
      .grouping = routing});
  const Step last = program.Add(Convert{mixed});
  EXPECT_THAT(Values(client().Submit(program).get()[last].output),
              ElementsAre(101, 1010, 400, 4000, -3, -30));
}

TEST_P(CallsTest, PacksIntoInterleavedAndCuteLayouts) {
  const Output by_pairs = {.order = Order::kRowMajorInterleaved, .interleave = 2};
  const Matrix nine = Matrix::Own<float>(3, 3, {1, 2, 3, 4, 5, 6, 7, 8, 9});
  EXPECT_THAT(client().Run(Convert{nine, by_pairs}).output.elements<float>(),
              ElementsAre(1, 4, 2, 5, 3, 6, 7, 0, 8, 0, 9, 0));

  std::vector<float> counting(32);
  std::iota(counting.begin(), counting.end(), 0);
  const CuteLayout swizzled = {{4}, {8}, {8}, {1}, {.bits = 2, .base = 0, .shift = 3}};
  const Matrix packed =
      client().Run(Convert{Matrix::Own(4, 8, counting), Output::InLayout(swizzled)}).output;
  EXPECT_THAT(packed.elements<float>().subspan(8, 8), ElementsAre(9, 8, 11, 10, 13, 12, 15, 14));
  const Matrix resident =
      client().Put(Matrix{DataType::kF32, 4, 8, packed.source}.WithLayout(swizzled)).matrix;
  EXPECT_EQ(Values(client().Run(Convert{client().Fetch(resident)}).output), counting);
  EXPECT_THROW(packed.layout(), Error);
}

TEST_P(CallsTest, ListsMoreBuffersThanAPageHolds) {
  GemmArray many = {
      .problems = {1001, {.a = Square(), .b = Square(), .output = Output::Resident()}}};
  const auto kept = client().Run(std::move(many));
  EXPECT_GE(client().ListBuffers().size(), 1001);
}

TEST_P(CallsTest, SharesTheStreamAmongManyBlockingCallersUntilOneSubmits) {
  Restart({});
  const Matrix w = SmallIntegers(8, 5, 1);
  const Gemm mismatched = {.a = w, .b = w};
  const std::string refusal = ErrorOf([&] { client().Run(mismatched); }).what();
  auto call_in_a_crowd = [&] {
    std::vector<std::future<void>> callers;
    callers.reserve(8);
    const Frozen frozen(server());
    for (int caller = 0; caller < 8; ++caller) {
      callers.push_back(std::async(std::launch::async, [&, caller] {
        for (int call = 0; call < 50; ++call) {
          const Matrix x = SmallIntegers(3, 8, 50 * caller + call);
          EXPECT_EQ(Values(client().Run(Gemm{.a = x, .b = w}).d), Product(x, w));
          EXPECT_EQ(ErrorOf([&] { client().Run(mismatched); }).what(), refusal);
        }
      }));
    }
    std::this_thread::sleep_for(200ms);
    return callers;
  };
  call_in_a_crowd().clear();
  EXPECT_GT(Served("ExecuteStream"), 0);

  client().Submit(Gemm{.a = Square(), .b = Square()}).get();
  const double streamed = Served("ExecuteStream");
  call_in_a_crowd().clear();
  EXPECT_EQ(Served("ExecuteStream"), streamed);
}

TEST_P(CallsTest, EndsEachOfManyBlockingCallsAtItsDeadline) {
  Restart({});
  const Gemm product = {.a = Square(), .b = Square()};
  client().Run(product);
  const Frozen frozen(server());
  std::array<std::future<Error>, 8> callers;
  for (std::future<Error>& caller : callers) {
    caller = std::async(std::launch::async, [&] {
      return ErrorOf([&] { client().Run(product, {.timeout = 300ms}); });
    });
  }
  for (std::future<Error>& caller : callers)
    EXPECT_EQ(caller.get().code(), ErrorCode::kDeadlineExceeded);
}

TEST(MatrixTest, RefusesShapesAndTypesThatDoNotFit) {
  EXPECT_THROW(Square().elements<double>(), Error);
  EXPECT_THROW(Matrix::Published("w").bytes(), Error);
  EXPECT_THROW((Matrix{DataType::kF32, int64_t{1} << 40, int64_t{1} << 40}.layout()), Error);
  EXPECT_THROW(Square().Block({.rows = 1}).Block({.rows = 2}), Error);
}

}  // namespace
}  // namespace gemmd::test
