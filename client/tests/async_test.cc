// Calls in flight: their order, deadlines and failures, and the shared memory that they hold.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <latch>

#include <gmock/gmock.h>

#include "client/tests/fixture.h"
#include "client/tests/forwarder.h"

namespace gemmd::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

using AsyncTest = WithServer;
GEMMD_ON_BOTH_BACKENDS(AsyncTest);

// total = factor * total + a * b.
Gemm Accumulate(const Matrix& total, double factor, const Matrix& a, const Matrix& b = One(1)) {
  return {.a = a, .b = b, .c = total, .beta = factor, .output = Output::Over(total)};
}

// A row that must be uploaded in chunks, and whose product with Column() is `value`.
constexpr int64_t kLong = 1 << 20;
Matrix Row(float value) {
  std::vector<float> elements(kLong);
  elements.back() = value;
  return Matrix::Own(1, kLong, std::move(elements));
}
Matrix Column() { return Matrix::Own(kLong, 1, std::vector<float>(kLong, 1)); }

TEST_P(AsyncTest, GivesEachOfManyCallsFromManyThreadsItsOwnAnswer) {
  constexpr int kThreads = 4;
  constexpr int kCalls = 500;
  std::latch finished(kThreads * kCalls);
  std::atomic<int> right = 0;
  const auto submit = [&, &gpu = client()](int first) {
    for (int i = first; i < first + kCalls; ++i) {
      gpu.Submit(Gemm{.a = One(i), .b = One(2)}, [&, i](Outcome<Reply<Gemm>> outcome) {
        if (outcome.ok() && Values(outcome.value().d)[0] == 2.0F * i) ++right;
        finished.count_down();
      });
    }
  };
  std::vector<std::jthread> threads(kThreads);
  for (int i = 0; i < kThreads; ++i) threads[i] = std::jthread(submit, i * kCalls);
  finished.wait();
  EXPECT_EQ(right, kThreads * kCalls);
}

TEST_P(AsyncTest, KeepsTheOrderOfWritesWhenOneMustBeUploadedFirst) {
  const Matrix total = client().Put(One(0)).matrix;
  client().Submit(Accumulate(total, 10, One(1)));
  client().Submit(Accumulate(total, 10, Row(2), Column()));
  client().Submit(Accumulate(total, 10, One(3)));
  client().Submit(Accumulate(total, 10, Row(4), Column()));
  EXPECT_THAT(Values(client().Submit(Convert{total}).get().output), ElementsAre(1234));
}

TEST_P(AsyncTest, AnUploadHoldsUpOnlyTheCallsThatNeedItAndItsFailureAbortsThem) {
  const Matrix total = client().Put(One(5)).matrix;
  std::latch resume(1);
  const auto stall_and_fail = [&](int64_t /*done*/, int64_t /*total*/) {
    resume.wait();
    throw Error(ErrorCode::kCancelled, "given up");
  };
  auto upload =
      client().Submit(Accumulate(total, 1, Row(2), Column()), {.progress = stall_and_fail});
  auto dependent = client().Submit(Convert{total});
  EXPECT_THAT(Values(client().Submit(Convert{One(7)}).get().output), ElementsAre(7));
  resume.count_down();
  EXPECT_EQ(ErrorOf([&] { upload.get(); }).code(), ErrorCode::kCancelled);
  EXPECT_EQ(ErrorOf([&] { dependent.get(); }).reason(), ErrorReason::kDependencyFailed);
}

TEST_P(AsyncTest, AFailedWriteAbortsCallsMadeBeforeItWasSeenButNotAfter) {
  Restart({"--max_batch_delay=300ms"});
  const Matrix total = client().Put(One(5)).matrix;
  auto expired = client().Submit(Accumulate(total, 1, One(1)), {.timeout = 30ms});
  auto blind = client().Submit(Convert{total});
  EXPECT_EQ(ErrorOf([&] { expired.get(); }).code(), ErrorCode::kDeadlineExceeded);
  EXPECT_EQ(ErrorOf([&] { blind.get(); }).reason(), ErrorReason::kDependencyFailed);
  EXPECT_THAT(Values(client().Submit(Convert{total}).get().output), ElementsAre(5));
}

TEST_P(AsyncTest, DeadlinesHoldWhileTheServerSaysNothing) {
  Client& gpu = client();
  const Frozen frozen(server());
  const CallOptions brief = {.timeout = 50ms};
  for (const Gemm& product : {Gemm{One(1), One(1)}, Gemm{Row(1), Column()}}) {
    EXPECT_EQ(ErrorOf([&] { gpu.Run(product, brief); }).code(), ErrorCode::kDeadlineExceeded);
    EXPECT_EQ(ErrorOf([&] { gpu.Submit(product, brief).get(); }).code(),
              ErrorCode::kDeadlineExceeded);
  }
}

TEST_P(AsyncTest, DestroyingTheClientCancelsItsCalls) {
  Restart({"--max_batch_delay=20s"});
  auto small = client().Submit(Convert{One(1)});
  auto large = client().Submit(Gemm{Row(1), Column()});
  DestroyClient();
  EXPECT_EQ(ErrorOf([&] { small.get(); }).code(), ErrorCode::kCancelled);
  EXPECT_EQ(ErrorOf([&] { large.get(); }).code(), ErrorCode::kCancelled);
}

TEST_P(AsyncTest, AProgramOverTheMessageLimitLeavesTheStreamAlone) {
  Restart({"--max_message_bytes=65536", "--max_batch_delay=100ms"});
  auto neighbour = client().Submit(Convert{One(7)});
  const GemmArray list = {.problems = {2000, {One(1), One(1)}}};
  EXPECT_EQ(ErrorOf([&] { client().Submit(list).get(); }).reason(), ErrorReason::kLimitExceeded);
  EXPECT_THAT(Values(neighbour.get().output), ElementsAre(7));
}

TEST_P(AsyncTest, ARetriedAccumulationLandsOnce) {
  Forwarder network({server().address()});
  Client distant({.address = network.address()});
  const Matrix total = client().Put(One(5)).matrix;
  network.LoseReplies();
  auto call = std::async(std::launch::async, [&] { distant.Run(Accumulate(total, 1, One(1))); });
  ASSERT_TRUE(Eventually([&] { return Values(client().Fetch(total))[0] == 6; }));
  network.Cut();
  call.get();
  EXPECT_THAT(Values(client().Fetch(total)), ElementsAre(6));
}

TEST_P(AsyncTest, AnUnreachableServerIsNamedWithinSeconds) {
  Restart({});
  server().Stop();
  const auto start = std::chrono::steady_clock::now();
  const Error error = ErrorOf([&] { client(); });
  EXPECT_EQ(error.code(), ErrorCode::kUnavailable);
  EXPECT_THAT(error.what(), HasSubstr(server().address()));
  EXPECT_LT(std::chrono::steady_clock::now() - start, 6s);
}

class SharedMemoryTest : public WithServer {
 protected:
  static constexpr int64_t kRegionBytes = 4096;

  static Client Connect(const std::string& address) {
    return Client({.address = address, .shared_region_bytes = kRegionBytes});
  }
  static Matrix In(const SharedBlock& block, int64_t rows, int64_t cols) {
    return {DataType::kF32, rows, cols, block.ref};
  }
};
GEMMD_ON_BOTH_BACKENDS(SharedMemoryTest);

TEST_P(SharedMemoryTest, IsOffByDefault) {
  EXPECT_EQ(ErrorOf([&] { client().AllocateShared(16); }).reason(), ErrorReason::kFeatureDisabled);
}

TEST_P(SharedMemoryTest, MultipliesInPlaceUpToTheLastByte) {
  Restart({"--shared_memory"});
  Client gpu = Connect(server().address());
  const Matrix a = SmallIntegers(32, 16);
  const SharedBlock operand = gpu.AllocateShared(2048);
  const SharedBlock result = gpu.AllocateShared(2048);
  ASSERT_EQ(result.ref.offset + 2048, kRegionBytes);
  std::memcpy(operand.memory.data(), a.bytes().data(), 2048);
  const Matrix b = SmallIntegers(16, 16);
  gpu.Run(Gemm{.a = In(operand, 32, 16), .b = b, .output = {.destination = result.ref}});
  EXPECT_EQ(Values({DataType::kF32, 32, 16, Bytes::Borrow(result.memory.data(), 2048)}),
            Product(a, b));
  EXPECT_EQ(ErrorOf([&] { gpu.Run(Convert{In(result, 1, 513)}); }).code(), ErrorCode::kOutOfRange);
}

TEST_P(SharedMemoryTest, AccumulatesIntoALargeResultInEitherOrder) {
  Restart({"--shared_memory"});
  auto shared = [&](Matrix matrix) {
    const SharedBlock block = client().AllocateShared(matrix.bytes().size());
    std::memcpy(block.memory.data(), matrix.bytes().data(), block.memory.size());
    matrix.source = block.ref;
    return matrix;
  };
  constexpr int64_t kSide = 1900;
  const Matrix bias = SmallIntegers(1, kSide, 3);
  const std::vector<float> biases = Values(bias);
  for (const Order order : {Order::kRowMajor, Order::kColumnMajor}) {
    Matrix a = SmallIntegers(kSide, 8), b = SmallIntegers(8, kSide, 1),
           c = SmallIntegers(kSide, kSide, 2);
    a.order = b.order = c.order = order;
    std::vector<float> want = Product(a, b);
    const std::vector<float> before = Values(c);
    for (size_t i = 0; i < want.size(); ++i) want[i] += 2 * before[i] + biases[i % kSide];

    const Matrix d = shared(c);
    client().Run(Gemm{.a = shared(a),
                      .b = shared(b),
                      .c = d,
                      .beta = 2.0,
                      .bias = bias,
                      .output = Output::Over(d)});
    EXPECT_TRUE(Values(client().Fetch(d)) == want);
  }
}

TEST_P(SharedMemoryTest, JoinsFreedRangesAndGrowsWhenFull) {
  Restart({"--shared_memory"});
  Client gpu = Connect(server().address());
  std::vector<SharedBlock> blocks(4);
  for (SharedBlock& block : blocks) block = gpu.AllocateShared(1000);
  const std::string first = blocks[0].ref.id;
  const SharedBlock extra = gpu.AllocateShared(1);
  EXPECT_NE(extra.ref.id, first);
  for (const int i : {0, 2, 3, 1}) blocks[i] = {};
  EXPECT_EQ(gpu.AllocateShared(kRegionBytes).ref.id, first);
}

TEST_P(SharedMemoryTest, KeepsARangeAfterADeadlineUntilTheServerAnswers) {
  Restart({"--shared_memory"});
  Client gpu = Connect(server().address());
  const SharedBlock anchor = gpu.AllocateShared(256);
  SharedBlock block = gpu.AllocateShared(256);
  const int64_t offset = block.ref.offset;
  {
    const Frozen frozen(server());
    EXPECT_EQ(ErrorOf([&] {
                gpu.Run(Convert{One(1), {.destination = block.ref}}, {.timeout = 50ms});
              }).code(),
              ErrorCode::kDeadlineExceeded);
    block = {};
    EXPECT_NE(gpu.AllocateShared(256).ref.offset, offset);
  }
  EXPECT_TRUE(Eventually([&] { return gpu.AllocateShared(256).ref.offset == offset; }));
}

TEST_P(SharedMemoryTest, RetiresARegionWhenTheStreamBreaks) {
  Restart({"--shared_memory"});
  Forwarder network({server().address()});
  Client gpu = Connect(network.address());
  SharedBlock block = gpu.AllocateShared(256);
  const BufferRef region = {block.ref.id};
  network.LoseReplies();
  auto lost = gpu.Submit(Convert{One(1), {.destination = block.ref}});
  ASSERT_TRUE(Eventually([&] { return Served("ExecuteStream") == 1; }));
  network.Cut();
  EXPECT_EQ(ErrorOf([&] { lost.get(); }).code(), ErrorCode::kUnavailable);
  block = {};

  block = gpu.AllocateShared(256);
  EXPECT_NE(block.ref.id, region.id);
  gpu.Run(Convert{One(3), {.destination = block.ref}});
  EXPECT_THAT(Bytes::Borrow(block.memory.data(), 4).As<float>(), ElementsAre(3));
  EXPECT_TRUE(Eventually([&] { return client().ListBuffers().size() == 1; }));
}

}  // namespace
}  // namespace gemmd::test
