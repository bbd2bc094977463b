// Matrices that are too large for a message.
#include <algorithm>

#include <gmock/gmock.h>

#include "client/tests/fixture.h"
#include "client/tests/forwarder.h"

namespace gemmd::test {
namespace {

using testing::HasSubstr;

class BulkTest : public WithServer {
 protected:
  void LimitMessagesTo1MiB() { Restart({"--max_message_bytes=1048576"}); }

  // Blocking and asynchronous calls take different paths.
  void ExpectProduct(const Gemm& product, const std::vector<float>& expected) {
    EXPECT_TRUE(Values(client().Run(product).d) == expected);
    EXPECT_TRUE(Values(client().Submit(product).get().d) == expected);
  }
  void ExpectProduct(const Matrix& a, const Matrix& b) {
    ExpectProduct({.a = a, .b = b}, Product(a, b));
  }
  bool NoBuffersRemain() {
    return Eventually([&] { return client().ListBuffers().empty(); });
  }
};
GEMMD_ON_BOTH_BACKENDS(BulkTest);

TEST_P(BulkTest, PassesGrpcsDefaultLimitInBothDirections) {
  Restart({});
  ExpectProduct(SmallIntegers(1024, 1), SmallIntegers(1, 1024));
  EXPECT_EQ(Served("ReadBuffer"), 8);
  ExpectProduct(SmallIntegers(1280, 1024), SmallIntegers(1024, 2));
  EXPECT_EQ(Served("WriteBuffer"), 10);
  EXPECT_TRUE(NoBuffersRemain());
}

// 9 MiB of A and of D, which are eight whole panels and a part of one.
constexpr int64_t kTallRows = 72'001;

TEST_P(BulkTest, RunsATallProductInPanelsThatNeedNoBuffers) {
  Restart({});
  const Matrix a = SmallIntegers(kTallRows, 32);
  const Matrix b = SmallIntegers(32, 31, 1);
  const std::vector<float> expected = Product(a, b);
  const Matrix d = client().Run(Gemm{.a = a, .b = b}).d;
  EXPECT_TRUE(Values(d) == expected);
  EXPECT_EQ(Served("Execute"), 9);
  EXPECT_EQ(Served("CreateBuffer"), 1);
  EXPECT_EQ(Served("ReadBuffer"), 0);
  const Matrix whole = client().Submit(Gemm{.a = a, .b = b}).get().d;
  EXPECT_TRUE(d.layout() == whole.layout());
  EXPECT_EQ(d.bytes().size(), whole.bytes().size());
  EXPECT_TRUE(NoBuffersRemain());
}

TEST_P(BulkTest, GivesEachPanelTheWholeEpilogue) {
  Restart({});
  Matrix b = SmallIntegers(33, 32, 1);
  b.order = Order::kColumnMajor;
  for (const Matrix& weights : {b, client().Put(b).matrix}) {
    std::vector<double> memory(kTallRows * 33 + 1, -1);
    Gemm product = {.a = SmallIntegers(kTallRows, 32),
                    .b = weights,
                    .alpha = 0.5,
                    .transpose_b = Transpose::kTranspose,
                    .bias = SmallIntegers(1, 33, 2),
                    .activation = Activation::kRelu,
                    .output = Output::Into<double>(memory)};
    const double reads = Served("ReadBuffer");
    int64_t left = -1;
    client().Run(product, {.progress = [&](int64_t done, int64_t total) { left = total - done; }});
    EXPECT_EQ(Served("ReadBuffer"), reads);
    EXPECT_EQ(left, 0);
    EXPECT_EQ(memory.back(), -1);
    memory.pop_back();
    product.output = {DataType::kF64};
    EXPECT_TRUE(std::ranges::equal(memory, client().Submit(product).get().d.elements<double>()));
  }
}

TEST_P(BulkTest, OverwritesATallOperandOnlyOnceItHasBeenSent) {
  const Matrix a = SmallIntegers(kTallRows, 32);
  const Matrix b = SmallIntegers(32, 64, 1);
  std::vector<float> memory = Values(a);
  memory.resize(kTallRows * 64);
  client().Run(Gemm{.a = Matrix::Borrow(kTallRows, 32, memory.data()),
                    .b = b,
                    .output = Output::Into<float>(memory)});
  EXPECT_TRUE(memory == Product(a, b));
}

TEST_P(BulkTest, RefusesATallProductAsAWholeAndWritesNothing) {
  std::vector<float> memory(kTallRows * 32, -1);
  const Gemm mismatched = {.a = SmallIntegers(kTallRows, 32),
                           .b = SmallIntegers(31, 32),
                           .output = Output::Into<float>(memory)};
  EXPECT_STREQ(ErrorOf([&] { client().Run(mismatched); }).what(),
               ErrorOf([&] { client().Submit(mismatched).get(); }).what());
  EXPECT_EQ(std::ranges::count(memory, -1), std::ssize(memory));
}

TEST_P(BulkTest, SwitchesToChunksWhenTheServerRefusesTheReply) {
  LimitMessagesTo1MiB();
  const Matrix a = SmallIntegers(700, 1);
  const Matrix b = SmallIntegers(1, 900);
  // By name, the client cannot know the shapes.
  client().Publish({{client().Put(a).ref, "a"}, {client().Put(b).ref, "b"}});
  ExpectProduct({.a = Matrix::Published("a"), .b = Matrix::Published("b")}, Product(a, b));
  EXPECT_EQ(Metric("gemmd_requests_total", {"code=\"RESOURCE_EXHAUSTED\""}), 2);
}

TEST_P(BulkTest, PacksALongListIntoOneBuffer) {
  LimitMessagesTo1MiB();
  GemmArray list;
  for (int i = 0; i < 400; ++i) {
    list.problems.push_back({SmallIntegers(1, 301 + i, i), SmallIntegers(301 + i, 3, i)});
  }
  const auto reply = client().Run(list);
  for (size_t i = 0; i < list.problems.size(); ++i) {
    ASSERT_EQ(Values(reply.results[i].d), Product(list.problems[i].a, list.problems[i].b)) << i;
  }
  EXPECT_EQ(Served("CreateBuffer"), 1);
  EXPECT_LT(Served("WriteBuffer"), 20);
}

TEST_P(BulkTest, MovesLargeScalesWithTheirElements) {
  LimitMessagesTo1MiB();
  const Matrix x = SmallIntegers(2304, 4096);
  const Matrix quantized = client().Run(Quantize{x, {Recipe::kMxfp8}}).output;
  ASSERT_GT(quantized.scales->matrix.bytes().size(), 256 << 10);
  EXPECT_TRUE(Values(client().Run(Dequantize{quantized}).output) == Values(x));

  const Matrix shapeless = {.source = quantized.scales->matrix.source};
  const auto swizzle = [&](const SwizzleScales& op) {
    const Bytes bytes = client().Run(op).scales.at(0).matrix.bytes();
    return std::vector(bytes.data(), bytes.data() + bytes.size());
  };
  EXPECT_TRUE(swizzle({.recipe = Recipe::kMxfp8, .tensors = {{2304, 4096, shapeless}}}) ==
              swizzle({.recipe = Recipe::kMxfp8, .group = {{1, 2304, 4096, {}, {}, shapeless}}}));
}

TEST_P(BulkTest, MovesAnInterleavedMatrixWithItsPadding) {
  const Matrix x = SmallIntegers(1001, 600);
  const Output by_eights = {.order = Order::kRowMajorInterleaved, .interleave = 8};
  const Matrix packed = client().Run(Convert{x, by_eights}).output;
  EXPECT_EQ(packed.elements<float>().size(), 1008 * 600);
  const Matrix b = SmallIntegers(600, 2);
  ExpectProduct({.a = packed, .b = b, .precision = Precision::kSplit}, Product(x, b));
}

TEST_P(BulkTest, RefusesALargeOperandOfTheWrongSize) {
  for (const int64_t rows : {1023, 1025}) {
    Matrix a = SmallIntegers(1024, 1024);
    a.rows = rows;
    const Error error = ErrorOf([&] { client().Run(Gemm{.a = a, .b = SmallIntegers(1024, 64)}); });
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
    EXPECT_THAT(error.what(), HasSubstr("a has 4194304 bytes"));
    EXPECT_THAT(error.what(), HasSubstr(std::to_string(rows * 4096)));
  }
}

TEST_P(BulkTest, DeletesTemporariesWhenTheCallFails) {
  Restart({});
  const Gemm mismatched = {.a = SmallIntegers(1024, 1024), .b = SmallIntegers(3, 3)};
  EXPECT_THROW(client().Run(mismatched), Error);
  EXPECT_THROW(client().Submit(mismatched).get(), Error);
  EXPECT_EQ(Served("CreateBuffer"), 2);
  EXPECT_TRUE(NoBuffersRemain());
}

TEST_P(BulkTest, CopiesRawBytesAtAnOffsetAndReportsProgress) {
  const Matrix data = SmallIntegers(1, 1'300'001);
  const Bytes borrowed = Bytes::Borrow(data.bytes().data(), data.bytes().size());
  const Buffer buffer = client().CreateBuffer({.bytes = borrowed.size() + 12});
  std::vector<int64_t> progress;
  client().Write(buffer.At(12), borrowed,
                 {.progress = [&](int64_t done, int64_t /*total*/) { progress.push_back(done); }});
  ASSERT_EQ(progress.size(), 5);
  EXPECT_EQ(progress.back(), borrowed.size());
  std::vector<float> copy(data.cols);
  client().Read(buffer.At(12), std::as_writable_bytes(std::span(copy)));
  EXPECT_TRUE(copy == Values(data));
  EXPECT_EQ(ErrorOf([&] { client().Write(buffer.At(13), borrowed); }).code(),
            ErrorCode::kOutOfRange);
}

TEST_P(BulkTest, KeepsChunksOnOneReplicaBehindABalancer) {
  LimitMessagesTo1MiB();
  const auto other = ServerProcess::Start("cpu").value();
  const Forwarder balancer({server().address(), other->address()});
  Client balanced({.address = balancer.address()});
  const Matrix x = SmallIntegers(2048, 1024);
  EXPECT_TRUE(Values(balanced.Run(Convert{x}).output) == Values(x));
  EXPECT_GT(other->Metric("gemmd_requests_total", {"code=\"NOT_FOUND\""}).value(), 0);
}

TEST_P(BulkTest, FetchesAResultOfOver2GiB) {
  if (GetParam() != "cuda") GTEST_SKIP() << "too slow without a GPU";
  const Matrix a = SmallIntegers(24'000, 1);
  const Matrix b = SmallIntegers(1, 24'000);
  const Matrix d = client().Run(Gemm{.a = a, .b = b}).d;
  const auto elements = d.elements<float>();
  ASSERT_EQ(elements.size(), 24'000 * 24'000);
  for (size_t i = 0; i < elements.size(); i += 9973) {
    ASSERT_EQ(elements[i], a.elements<float>()[i / 24'000] * b.elements<float>()[i % 24'000]) << i;
  }
}

TEST_P(BulkTest, SendsAnOperandOfOver4GiB) {
  if (GetParam() != "cuda") GTEST_SKIP() << "too slow without a GPU";
  constexpr int64_t kRows = 270'000;
  constexpr int64_t kCols = 4096;
  const auto a = std::make_unique_for_overwrite<float[]>(kRows * kCols);
  for (int64_t row = 0; row < kRows; ++row) std::fill_n(&a[row * kCols], kCols, row % 1021);
  const Matrix ones = Matrix::Own(kCols, 1, std::vector<float>(kCols, 1));
  const std::vector<float> sums =
      Values(client().Run(Gemm{.a = Matrix::Borrow(kRows, kCols, a.get()), .b = ones}).d);
  for (int64_t row = 0; row < kRows; ++row) ASSERT_EQ(sums[row], row % 1021 * kCols) << row;
}

}  // namespace
}  // namespace gemmd::test
