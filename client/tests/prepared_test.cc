// Prepared programs, and the ordinary calls that the library prepares by itself.
#include <csignal>
#include <cstring>

#include <gmock/gmock.h>

#include "client/tests/fixture.h"
#include "client/tests/relay.h"

namespace gemmd::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

// Any number of rows, times `weights`.
struct Layer {
  Layer(Client& gpu, int64_t cols, const Matrix& weights) {
    Program program;
    const Matrix x = program.Input({.type = DataType::kF32, .cols = cols, .open_rows = true});
    product = program.Add(Gemm{.a = x, .b = weights});
    prepared = gpu.Prepare(program);
  }

  std::vector<float> Of(const PreparedResult& result) const { return Values(result[product].d); }

  Step<GemmResult> product;
  PreparedProgram prepared;
};

// total = 3 * total + input, in integers that wrap.
PreparedProgram Accumulator(Client& gpu, const Matrix& total) {
  Program program;
  program.Add(Gemm{.a = program.Input({DataType::kI64, 1, 1}),
                   .b = Matrix::Own<int64_t>(1, 1, {1}),
                   .c = total,
                   .beta = int64_t{3},
                   .output = Output::Over(total)});
  return gpu.Prepare(program);
}

Matrix Integer(int64_t value) { return Matrix::Own<int64_t>(1, 1, {value}); }

class PreparedTest : public WithServer {
 protected:
  // Blocking and asynchronous calls take different paths.
  void ExpectProduct(const Layer& layer, const Matrix& x, const std::vector<float>& expected) {
    EXPECT_TRUE(layer.Of(client().Run(layer.prepared, {x})) == expected);
    EXPECT_TRUE(layer.Of(client().Submit(layer.prepared, {x}).get()) == expected);
  }
  // Under --max_tenant_programs=1.
  void EvictPrograms() { const Layer other(client(), 1, One(-1)); }

  const Matrix w = SmallIntegers(8, 5, 1);
};
GEMMD_ON_BOTH_BACKENDS(PreparedTest);

TEST_P(PreparedTest, IsPreparedOnceAndTakesAnyRowsFromAnywhere) {
  const double before = Served("PrepareProgram");
  const Layer layer(client(), 8, client().Put(w).matrix);
  for (const int64_t rows : {1, 7, 0, 7}) {
    const Matrix x = SmallIntegers(rows, 8);
    ExpectProduct(layer, x, Product(x, w));
  }
  Matrix x = SmallIntegers(6, 8);
  x.order = Order::kColumnMajor;
  const std::vector<float> expected = Product(x, w);
  ExpectProduct(layer, x, expected);
  const Matrix resident = client().Put(x).matrix;
  ExpectProduct(layer, resident, expected);
  ExpectProduct(layer, resident.Block({.row = 4}), {expected.begin() + 20, expected.end()});
  EXPECT_EQ(Served("PrepareProgram"), before + 1);
}

TEST_P(PreparedTest, GivesEachStepItsResultWhereverInputsAreDeclared) {
  Program program;
  const Matrix x = program.Input({DataType::kF32, 1, 2});
  const Step hidden = program.Add(Elementwise{Function::kAdd, x, x, Output::Named("twice")});
  const Matrix y = program.Input({DataType::kF32, 1, 2});
  const Matrix sum = program.Define(Elementwise{Function::kAdd, Matrix::Value("twice"), y});
  const Step best = program.Add(TopK{.input = sum, .k = 1});
  const Step kept = program.Add(Convert{sum, Output::Resident()});
  const PreparedResult result =
      client().Run(client().Prepare(program),
                   {Matrix::Own<float>(1, 2, {1, 2}), Matrix::Own<float>(1, 2, {9, 1})});
  EXPECT_THROW(result[hidden], Error);
  EXPECT_THAT(Values(result[best].scores), ElementsAre(11));
  EXPECT_THAT(Values(client().Fetch(result[kept].output)), ElementsAre(11, 5));
}

TEST_P(PreparedTest, RepeatsItsOpsInOneCall) {
  const Matrix total = client().Put(Integer(0)).matrix;
  const PreparedProgram step = Accumulator(client(), total);
  client().Run(step.Repeated(3), {Integer(1)});
  client().Submit(step.Repeated(2), {Integer(2)}).get();
  client().Run(step, {Integer(0)});
  EXPECT_THAT(client().Fetch(total).elements<int64_t>(), ElementsAre(375));
  EXPECT_THAT(ErrorOf([&] { client().Run(step.Repeated(0), {Integer(0)}); }).what(),
              HasSubstr("repeat"));
}

TEST_P(PreparedTest, MovesLargeInputsConstantsAndResultsInChunks) {
  Restart({"--max_message_bytes=1048576"});
  const Matrix large = SmallIntegers(8, 40'000);
  const Matrix tall = SmallIntegers(70'000, 8);
  const Matrix row = SmallIntegers(1, 8);
  client().Publish({{client().Put(large).ref, "large"}});
  ExpectProduct(Layer(client(), 8, w), tall, Product(tall, w));
  ExpectProduct(Layer(client(), 8, large), row, Product(row, large));
  EXPECT_EQ(Metric("gemmd_requests_total", {"code=\"RESOURCE_EXHAUSTED\""}), 0);
  // By name, the client cannot know the result's size.
  const Matrix rows = SmallIntegers(9, 8);
  ExpectProduct(Layer(client(), 8, Matrix::Published("large")), rows, Product(rows, large));
  EXPECT_TRUE(Eventually([&] { return client().ListBuffers().size() == 1; }));
}

TEST_P(PreparedTest, ReadsAnInputInSharedMemory) {
  Restart({"--shared_memory"});
  const Matrix x = SmallIntegers(3, 8);
  const SharedBlock block = client().AllocateShared(x.bytes().size());
  std::memcpy(block.memory.data(), x.bytes().data(), block.memory.size());
  ExpectProduct(Layer(client(), 8, w), {DataType::kF32, 3, 8, block.ref}, Product(x, w));
  EXPECT_EQ(Served("RunProgram"), 0);
}

TEST_P(PreparedTest, SaysWhatIsWrongWithACall) {
  const Layer layer(client(), 8, w);
  Matrix short_of_data = SmallIntegers(2, 8);
  short_of_data.rows = 3;
  Matrix large_and_short = SmallIntegers(100'000, 8);
  ++large_and_short.rows;
  const std::pair<std::vector<Matrix>, testing::Matcher<std::string>> cases[] = {
      {{}, HasSubstr("0 inputs but the program declares 1")},
      {{SmallIntegers(2, 7)}, AllOf(HasSubstr("7"), HasSubstr("8"))},
      {{Matrix::Own(1, 8, std::vector<double>(8))}, AllOf(HasSubstr("f64"), HasSubstr("f32"))},
      {{short_of_data}, AllOf(HasSubstr("64"), HasSubstr("96"))},
      {{large_and_short}, AllOf(HasSubstr("3200000"), HasSubstr("3200032"))},
      {{SmallIntegers(2, 8).WithScales({.recipe = Recipe::kPerTensor, .matrix = One(2)})},
       HasSubstr("scales")}};
  for (const auto& [inputs, message] : cases) {
    for (const Error& error : {ErrorOf([&] { client().Run(layer.prepared, inputs); }),
                               ErrorOf([&] { client().Submit(layer.prepared, inputs).get(); })}) {
      EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument) << error.what();
      EXPECT_THAT(error.what(), message);
    }
  }
  EXPECT_THAT(ErrorOf([] { PreparedResult()[Step<MatrixResult>{3}]; }).what(), HasSubstr("step 3"));
  EXPECT_THAT(ErrorOf([&] { client().Run(PreparedProgram(), {}); }).what(), HasSubstr("empty"));
  EXPECT_EQ(ErrorOf([&] { Layer(client(), 9, w); }).code(), ErrorCode::kInvalidArgument);
  Program unprepared;
  unprepared.Add(Convert{unprepared.Input({DataType::kF32, 1, 1})});
  EXPECT_THAT(ErrorOf([&] { client().Run(unprepared); }).what(), HasSubstr("Prepare it"));
  EXPECT_THAT(ErrorOf([&] { client().Submit(unprepared).get(); }).what(), HasSubstr("Prepare it"));
}

TEST_P(PreparedTest, SeesRepublishedWeightsOfAnotherShape) {
  client().Publish({{client().Put(w).ref, "prepared/w"}});
  const Layer layer(client(), 8, Matrix::Published("prepared/w"));
  const Matrix x = SmallIntegers(2, 8);
  ExpectProduct(layer, x, Product(x, w));
  const Matrix wider = SmallIntegers(8, 6, 2);
  client().Publish({{client().Put(wider).ref, "prepared/w"}});
  ExpectProduct(layer, x, Product(x, wider));
}

TEST_P(PreparedTest, IsPreparedAgainAfterAnEvictionWithTheConstantsThatItBorrowed) {
  Restart({"--max_tenant_programs=1"});
  std::vector<float> borrowed = Values(w);
  const Layer layer(client(), 8, Matrix::Borrow(8, 5, borrowed.data()));
  borrowed.assign(borrowed.size(), 0);
  const Matrix x = SmallIntegers(2, 8);
  EvictPrograms();
  EXPECT_EQ(layer.Of(client().Run(layer.prepared, {x})), Product(x, w));
  EvictPrograms();
  EXPECT_EQ(layer.Of(client().Submit(layer.prepared, {x}).get()), Product(x, w));
  EXPECT_EQ(Served("PrepareProgram"), 5);
}

TEST_P(PreparedTest, KeepsItsPlaceAmongOtherCallsWhenItMustBePreparedAgain) {
  Restart({"--max_tenant_programs=1"});
  const Matrix total = client().Put(Integer(0)).matrix;
  Program reading;
  const Step copy = reading.Add(Convert{total});
  const PreparedProgram read = client().Prepare(reading);
  const PreparedProgram write = Accumulator(client(), total);  // Each evicts the other.
  uint64_t expected = 0;
  std::vector<std::pair<std::future<PreparedResult>, uint64_t>> reads;
  for (int i = 1; i <= 30; ++i) {
    client().Submit(write, {Integer(i)});
    client().Submit(Elementwise{Function::kAdd, total, Integer(1), Output::Over(total)});
    expected = 3 * expected + i + 1;
    reads.emplace_back(client().Submit(read, {}), expected);
    client().Submit(Elementwise{Function::kAdd, total, total, Output::Over(total)});
    expected *= 2;
  }
  for (auto& [call, value] : reads) {
    EXPECT_THAT(call.get()[copy].output.elements<int64_t>(), ElementsAre(value));
  }
  EXPECT_GT(Served("PrepareProgram"), 30);
}

TEST_P(PreparedTest, AFailedWriteAbortsTheCallsThatWaitedForIt) {
  const Matrix total = client().Put(Integer(5)).matrix;
  const PreparedProgram write = Accumulator(client(), total);
  std::optional<Frozen> frozen(server());
  auto failed = client().Submit(write, {One(1)});
  auto blind = client().Submit(Convert{total});
  frozen.reset();
  EXPECT_EQ(ErrorOf([&] { failed.get(); }).code(), ErrorCode::kInvalidArgument);
  EXPECT_EQ(ErrorOf([&] { blind.get(); }).reason(), ErrorReason::kDependencyFailed);
  EXPECT_THAT(client().Submit(Convert{total}).get().output.elements<int64_t>(), ElementsAre(5));
}

TEST(PreparedReplicasTest, RunsOnEveryReplicaAndAfterARestart) {
  const std::vector<std::string> flags = {"--max_message_bytes=65536"};
  auto first = ServerProcess::Start("cpu", flags).value();
  const auto second = ServerProcess::Start("cpu", flags).value();
  Client gpu({.address = first->address() + "," + second->address()});
  const Matrix w = SmallIntegers(100, 200);  // Too large for a message.
  const Layer layer(gpu, 100, w);
  const auto works_on_both = [&] {
    for (const Matrix& x : {SmallIntegers(1, 100), SmallIntegers(200, 100)}) {
      for (int i = 0; i < 2; ++i)
        EXPECT_TRUE(layer.Of(gpu.Run(layer.prepared, {x})) == Product(x, w));
      for (int i = 0; i < 2; ++i) {
        EXPECT_TRUE(layer.Of(gpu.Submit(layer.prepared, {x}).get()) == Product(x, w));
      }
    }
    const auto ran = [](const ServerProcess& server) {
      return server.Metric("gemmd_requests_total", {"rpc=\"RunProgram\"", "code=\"OK\""}).value();
    };
    return ran(*first) > 0 && ran(*second) > 0;
  };
  EXPECT_TRUE(works_on_both());
  const std::string address = first->address();
  first->Signal(SIGKILL);
  ASSERT_TRUE(first->Wait(absl::Seconds(30)));
  first = ServerProcess::Start("cpu", {flags[0], "--listen=" + address}).value();
  EXPECT_TRUE(Eventually(works_on_both));
}

// Its client's stream goes through a relay.
class PackingTest : public PreparedTest {
 protected:
  static constexpr int kBurst = 200;

  void SetUp() override {
    PreparedTest::SetUp();
    if (IsSkipped()) return;
    Restart({"--max_tenant_programs=2"});
    gpu.emplace(ClientOptions{.address = relay.emplace(server().address()).address()});
  }

  // Pipelines `like` with a different `a` in each call, and checks the answers against `b`.
  void Burst(Gemm like, const Matrix& b, float factor = 1, const CallOptions& options = {}) {
    std::vector<std::pair<std::future<Reply<Gemm>>, std::vector<float>>> calls;
    for (int i = 0; i < kBurst; ++i) {
      like.a = SmallIntegers(2, 8, i);
      calls.emplace_back(gpu->Submit(like, options), Product(like.a, b));
    }
    for (auto& [call, expected] : calls) {
      for (float& value : expected) value *= factor;
      const Reply<Gemm> reply = call.get();
      ASSERT_EQ(Values(reply.d), expected);
      ASSERT_GE(reply.stats.batch_size, 1);
    }
  }
  // Until a whole burst goes as prepared calls, some of them in packs.
  bool GetsPacked(const Gemm& like, const Matrix& b, const CallOptions& options = {}) {
    return Eventually([&] {
      relay->ordinary_calls = relay->prepared_entries = 0;
      Burst(like, b, 1, options);
      return relay->ordinary_calls == 0 && relay->prepared_entries < kBurst;
    });
  }

  std::optional<Relay> relay;
  std::optional<Client> gpu;
};
GEMMD_ON_BOTH_BACKENDS(PackingTest);

TEST_P(PackingTest, CallsOfOneHandleAndShapeShareEntriesAndResults) {
  const Layer layer(*gpu, 8, w);
  EXPECT_TRUE(Eventually([&] {
    std::vector<std::pair<std::future<PreparedResult>, Matrix>> calls;
    for (int i = 0; i < kBurst; ++i) {
      const Matrix x = SmallIntegers(1 + i / 50, 8, i);
      calls.emplace_back(gpu->Submit(layer.prepared, {x}), x);
    }
    for (auto& [call, x] : calls) EXPECT_EQ(layer.Of(call.get()), Product(x, w));
    return 2 * relay->prepared_entries < relay->prepared_calls && relay->shared_results > 0;
  }));
}

TEST_P(PackingTest, RepeatedProductsArePackedUnasked) {
  EXPECT_TRUE(GetsPacked({.b = w}, w));
  EXPECT_TRUE(GetsPacked({.b = client().Put(w).matrix}, w, {.timeout = 20s}));
  EXPECT_EQ(relay->prepares, 2);
}

TEST_P(PackingTest, AProductThatDiffersInAnythingIsNotTakenForTheFrequentOne) {
  const Matrix square = SmallIntegers(8, 8);
  const Matrix other = SmallIntegers(8, 8, 1);
  Matrix turned = square;
  turned.order = Order::kColumnMajor;
  const Matrix resident = client().Put(square).matrix;
  ASSERT_TRUE(GetsPacked({.b = square}, square));
  Burst({.b = other}, other);
  Burst({.b = turned}, turned);
  Burst({.b = square, .alpha = 2.0}, square, 2);
  Burst({.b = square, .transpose_b = Transpose::kTranspose}, turned);
  ASSERT_TRUE(GetsPacked({.b = resident}, square));
  Burst({.b = client().Put(other).matrix}, other);
  std::vector<float> mine(16);
  const Matrix a = SmallIntegers(2, 8);
  gpu->Submit(Gemm{.a = a, .b = resident, .output = Output::Into<float>(mine)}).get();
  EXPECT_EQ(mine, Product(a, square));
}

TEST_P(PackingTest, AForgottenProductKeepsItsPlaceBeforeAWrite) {
  const Matrix weights = client().Put(w).matrix;
  ASSERT_TRUE(GetsPacked({.b = weights}, w));
  const Layer evicting[] = {{client(), 1, One(1)}, {client(), 1, One(2)}};
  const Matrix x = SmallIntegers(2, 8);
  const Matrix next = SmallIntegers(8, 5, 2);
  std::optional<Frozen> frozen(server());
  auto before = gpu->Submit(Gemm{x, weights});
  gpu->Submit(Convert{next, Output::Over(weights)});
  auto after = gpu->Submit(Gemm{x, weights});
  frozen.reset();
  EXPECT_EQ(Values(before.get().d), Product(x, w));
  EXPECT_EQ(Values(after.get().d), Product(x, next));
  EXPECT_GT(Metric("gemmd_requests_total", {"code=\"NOT_FOUND\""}), 0);
}

TEST_P(PackingTest, APackedProductFailsAsAnOrdinaryOneDoes) {
  const Buffer weights = client().Put(w);
  ASSERT_TRUE(GetsPacked({.b = weights.matrix}, w));
  const Gemm product = {SmallIntegers(2, 8), weights.matrix};
  {
    const Frozen frozen(server());
    EXPECT_EQ(ErrorOf([&] { gpu->Submit(product, {.timeout = 50ms}).get(); }).code(),
              ErrorCode::kDeadlineExceeded);
  }
  client().DeleteBuffer(weights.ref);
  EXPECT_STREQ(ErrorOf([&] { gpu->Submit(product).get(); }).what(),
               ErrorOf([&] { client().Submit(product).get(); }).what());
}

TEST_P(PackingTest, AnOldServerGetsOrdinaryCallsAndIsSeldomAsked) {
  relay->old = true;
  for (int i = 0; i < 5; ++i) Burst({.b = w}, w);
  EXPECT_EQ(relay->ordinary_calls, 5 * kBurst);
  EXPECT_THAT(relay->prepares.load(), AllOf(testing::Ge(1), testing::Le(3)));
  EXPECT_THAT(ErrorOf([&] { Layer(*gpu, 8, w); }).what(), HasSubstr("0.2.0"));
}

TEST_P(PackingTest, AnOldServerThatTakesANewOnesPlaceAnswersEveryCall) {
  const Layer layer(*gpu, 8, w);
  for (int i = 0; i < 16; ++i) gpu->Submit(Gemm{SmallIntegers(2, 8), w}).get();
  ASSERT_TRUE(Eventually([&] { return Served("PrepareProgram") == 2; }));
  relay->old = true;
  Burst({.b = w}, w);
  EXPECT_EQ(ErrorOf([&] { gpu->Submit(layer.prepared, {SmallIntegers(1, 8)}).get(); }).code(),
            ErrorCode::kUnimplemented);
}

}  // namespace
}  // namespace gemmd::test
