// Booleans, views and the ops between products. The conformance suite judges their arithmetic.
#include <cmath>
#include <numeric>

#include <gmock/gmock.h>

#include "client/tests/fixture.h"
#include "client/tests/relay.h"

namespace gemmd::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

using ArraysTest = WithServer;
GEMMD_ON_BOTH_BACKENDS(ArraysTest);

// 0, 1, 2 and so on.
Matrix Counting(int64_t rows, int64_t cols) {
  std::vector<float> elements(rows * cols);
  std::iota(elements.begin(), elements.end(), 0.0F);
  return Matrix::Own(rows, cols, std::move(elements));
}

auto IsNear(const std::vector<float>& values) { return Pointwise(FloatNear(1e-5F), values); }

TEST_P(ArraysTest, ComparesAndChoosesWithBooleans) {
  const Matrix less = client().Run(Elementwise{Function::kLess, Counting(1, 3), One(1)}).output;
  EXPECT_THAT(less.elements<bool>(), ElementsAre(true, false, false));
  EXPECT_THAT(Values(client().Run(Where{less, One(7), Counting(1, 3)}).output),
              ElementsAre(7, 1, 2));
  const Buffer kept = client().Put(Matrix::Own<bool>(1, 3, {false, true, true}));
  EXPECT_THAT(client().Fetch(kept.matrix).elements<bool>(), ElementsAre(false, true, true));
}

TEST_P(ArraysTest, SendsEverySettingOfTheOpsAlongAnAxis) {
  const Matrix x = Counting(2, 3);
  const auto run = [&](auto op) { return Values(client().Run(std::move(op)).output); };
  EXPECT_THAT(run(Reduce{.input = x}), ElementsAre(3, 12));
  EXPECT_THAT(run(Reduce{Reduction::kMaximum, x, Axis::kRows}), ElementsAre(3, 4, 5));
  EXPECT_THAT(run(Normalize{.input = Matrix::Own<float>(1, 2, {0, std::log(3.0F)})}),
              IsNear({0.25, 0.75}));
  EXPECT_THAT(run(Normalize{Normalization::kLayer, x, Axis::kRows, One(4), One(10), 1.75}),
              IsNear({7, 7, 7, 13, 13, 13}));
  EXPECT_THAT(run(Gather{x, Matrix::Own<int64_t>(1, 1, {1})}), ElementsAre(3, 4, 5));
  const Matrix last = Matrix::Own<int32_t>(1, 1, {-1});
  EXPECT_THAT(run(Gather{x, last, Axis::kColumns, true}), ElementsAre(2, 5));
  EXPECT_THAT(run(Scatter{x, last, One(9), Axis::kColumns, true}), ElementsAre(0, 1, 9, 3, 4, 9));
  EXPECT_EQ(ErrorOf([&] { run(Gather{x, last}); }).reason(), ErrorReason::kDeviceCheck);
  EXPECT_THAT(run(Concatenate{{x, Counting(2, 1)}, Axis::kColumns}),
              ElementsAre(0, 1, 2, 0, 3, 4, 5, 1));
  EXPECT_THAT(run(Concatenate{{One(4), One(5)}}), ElementsAre(4, 5));
}

TEST_P(ArraysTest, SendsEverySettingOfAttention) {
  // The weights of the three keys are as 1 : 2 : 4.
  Attention attention = {.query = Matrix::Own<float>(2, 1, {1, 1}),
                         .key = Counting(3, 1),
                         .value = Matrix::Own<float>(3, 1, {21, 0, 42}),
                         .scale = std::log(2.0)};
  EXPECT_THAT(Values(client().Run(attention).output), IsNear({27, 27}));
  attention.causal_offset = 1;
  EXPECT_THAT(Values(client().Run(attention).output), IsNear({7, 27}));
  attention.mask = Matrix::Own<bool>(1, 3, {false, true, true});
  EXPECT_THAT(Values(client().Run(attention).output), IsNear({0, 28}));
}

TEST_P(ArraysTest, ReadsViewsOfHostMatricesBuffersAndResults) {
  const View turned = {.shape = {3, 2}, .strides = {1, 4}, .offset = 1};
  const Matrix x = Counting(2, 4);
  // The view alone keeps the buffer.
  for (const Matrix& viewed : {x.WithView(turned), client().Put(x).matrix.WithView(turned)}) {
    EXPECT_THAT(Values(client().Fetch(viewed)), ElementsAre(1, 5, 2, 6, 3, 7));
    // Past the number of calls after which the library would prepare a plain product.
    for (int i = 0; i < 40; ++i) {
      ASSERT_THAT(Values(client().Submit(Gemm{viewed, Counting(2, 1)}).get().d),
                  ElementsAre(5, 6, 7));
    }
  }
  EXPECT_THAT(Values(client().Fetch(x.Block({.col = 2}).WithView({{4}}))), ElementsAre(2, 3, 6, 7));

  Program program;
  const Matrix heads =
      program.Input({.cols = 4, .open_rows = true}).WithView({{2, -1, 2}, {2, 4, 1}});
  const Step sums = program.Add(Gemm{heads, Matrix::Own<float>(2, 1, {1, 1})});
  const PreparedProgram prepared = client().Prepare(program);
  EXPECT_THAT(Values(client().Run(prepared, {x})[sums].d), ElementsAre(1, 9, 5, 13));
  EXPECT_THAT(ErrorOf([&] { client().Run(prepared, {x.WithView({{2, 4}})}); }).what(),
              HasSubstr("is a view"));
}

TEST_P(ArraysTest, WritesThroughAViewWhoseResultKeepsTheBuffer) {
  Matrix whole = client().Put(Counting(2, 3)).matrix;
  const Matrix written =
      client().Run(Convert{Counting(1, 2), Output::Over(whole.WithView({{2}, {3}, 2}))}).output;
  EXPECT_THAT(Values(client().Fetch(whole)), ElementsAre(0, 1, 0, 3, 4, 1));
  const std::weak_ptr<client::Hold> hold = std::get<BufferRef>(whole.source).hold;
  whole = {};
  EXPECT_FALSE(hold.expired());
  EXPECT_THAT(Values(client().Fetch(written)), ElementsAre(0, 1));
}

TEST_P(ArraysTest, LargeViewsAndResultsTravelInChunks) {
  Restart({"--max_message_bytes=65536"});
  const Matrix x = Counting(300, 400);
  const std::vector<float> turned =
      Values(client().Run(Convert{x, {}, Transpose::kTranspose}).output);
  EXPECT_EQ(Values(client().Fetch(x.WithView({{400, 300}, {1, 400}}))), turned);
  // Submitted calls that write cannot be sent again, so they depend on knowing each result's size.
  const Matrix counter = client().Put(One(0)).matrix;
  const auto size_of = [&](auto op) {
    Program program;
    program.Add(Convert{One(1), Output::Over(counter)});
    const Step step = program.Add(std::move(op));
    return client().Submit(program).get()[step].output.bytes().size();
  };
  const Matrix zeros = Matrix::Own(300, 1, std::vector<int8_t>(300));
  const int64_t bytes = x.bytes().size();
  EXPECT_EQ(size_of(Convert{One(1).WithView({{300, 400}, {0, 0}})}), bytes);
  EXPECT_EQ(size_of(Convert{x.WithView({{-1, 8}})}), bytes);
  EXPECT_EQ(size_of(Gather{Counting(1, 400), zeros}), bytes);
  EXPECT_EQ(size_of(Reduce{Reduction::kRunningSum, x}), bytes);
  EXPECT_EQ(size_of(Concatenate{{x, x}}), 2 * bytes);
  EXPECT_EQ(size_of(Attention{Counting(300, 1), One(1), Counting(1, 400)}), bytes);
}

TEST_P(ArraysTest, RefusesWhatAViewWouldIgnore) {
  const Matrix viewed = Counting(2, 2).WithView({{4}});
  Matrix reordered = viewed;
  reordered.order = Order::kColumnMajor;
  const std::function<void()> calls[] = {[&] { viewed.WithView({{2, 2}}); },
                                         [&] { viewed.Block({.col = 1}); },
                                         [&] { viewed.layout(); },
                                         [&] { Output::Over(viewed); },
                                         [&] { client().Put(viewed); },
                                         [&] { client().Fetch(reordered); },
                                         [&] { client().Fetch({.source = ViewRef{}}); },
                                         [&] {
                                           client().Run(Dequantize{viewed.WithScales(
                                               {.recipe = Recipe::kPerTensor, .matrix = One(1)})});
                                         }};
  for (const auto& call : calls) EXPECT_EQ(ErrorOf(call).code(), ErrorCode::kInvalidArgument);
}

TEST_P(ArraysTest, AnOldServerIsNeverSentAViewUntilItIsUpgraded) {
  Relay relay(server().address());
  relay.old = true;
  Client gpu({.address = relay.address()});
  const Convert reading = {Counting(2, 2).WithView({{4}})};
  const Convert writing = {One(1), Output::Over(Matrix::Published("x").WithView({}))};
  for (const Convert& op : {reading, writing}) {
    EXPECT_THAT(ErrorOf([&] { gpu.Run(op); }).what(), HasSubstr("has no views"));
    EXPECT_EQ(ErrorOf([&] { gpu.Submit(op).get(); }).code(), ErrorCode::kUnimplemented);
  }
  EXPECT_EQ(relay.ordinary_calls, 0);
  EXPECT_THAT(Values(gpu.Submit(Convert{One(3)}).get().output), ElementsAre(3));
  relay.old = false;
  EXPECT_EQ(gpu.Submit(reading).get().output.cols, 4);
}

}  // namespace
}  // namespace gemmd::test
