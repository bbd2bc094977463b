// Resident buffers: their contents, lifetimes and names, and the order of work on them.
#include <future>

#include <gmock/gmock.h>

#include "absl/time/clock.h"
#include "tests/serving/counter.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;

constexpr v1::ErrorReason kOutOfBounds = v1::ERROR_REASON_OUT_OF_BOUNDS;

class BufferTest : public ServerTest {
 protected:
  template <typename Request, typename... Arguments>
  auto Try(std::string_view format, const Arguments&... arguments) {
    return server().Try(Parse<Request>(absl::Substitute(format, arguments...)));
  }

  v1::Buffer Create(std::string_view text) {
    return server().Call(Parse<v1::CreateBufferRequest>(text)).buffer();
  }

  Outcome Publish(const std::string& id, std::string_view name) {
    return Try<v1::PublishBuffersRequest>("buffers {id: '$0' name: '$1'}", id, name);
  }
};
GEMMD_SERVER_SUITE(BufferTest);

TEST_P(BufferTest, StartsZeroedWhateverTheMemoryHeld) {
  constexpr int kBytes = 100'003;
  for (int round = 0; round < 5; ++round) {
    server().Delete(server().Upload(std::string(kBytes, kPoison)));
    const std::string id = Create(absl::StrCat("bytes: ", kBytes)).id();
    EXPECT_TRUE(Right(ByteMismatch(server().Download(id), std::string(kBytes, 0))));
  }
}

TEST_P(BufferTest, MovesChunksInParallelAtAnyOffset) {
  constexpr int64_t kChunk = 3'000'001;
  std::string bytes(7 * kChunk, 0);
  for (char& byte : bytes) byte = static_cast<char>(rng_());
  const v1::Buffer buffer = Create(absl::StrCat("bytes: ", bytes.size()));
  EXPECT_EQ(buffer.bytes(), std::ssize(bytes));
  EXPECT_EQ(buffer.lease().seconds(), 600);

  std::vector<Pending<v1::WriteBufferResponse>> writes;
  for (int64_t offset = 0; offset < std::ssize(bytes); offset += kChunk) {
    auto write = Parse<v1::WriteBufferRequest>(
        absl::Substitute("buffer {id: '$0' offset: $1}", buffer.id(), offset));
    write.set_data(bytes.substr(offset, kChunk));
    writes.push_back(server().Start(write));
  }
  for (auto& write : writes) write.Get();
  EXPECT_TRUE(Right(ByteMismatch(server().Download(buffer.id()), bytes)));
  const auto part = Try<v1::ReadBufferRequest>("buffer {id: '$0' offset: 7} bytes: 5", buffer.id());
  EXPECT_EQ(std::string(part.response.data()), bytes.substr(7, 5));
}

TEST_P(BufferTest, RefusesChunksThatLeaveIt) {
  const std::string id = server().Upload("12345678");
  EXPECT_TRUE(Try<v1::WriteBufferRequest>("buffer {id: '$0' offset: 7} data: 'x'", id).ok());
  EXPECT_TRUE(Try<v1::ReadBufferRequest>("buffer {id: '$0' offset: 8}", id).ok());
  for (const char* offset : {"7", "9", "9223372036854775807"}) {
    EXPECT_TRUE(
        Refused(Try<v1::WriteBufferRequest>("buffer {id: '$0' offset: $1} data: 'yy'", id, offset),
                kOutOfBounds));
    EXPECT_TRUE(
        Refused(Try<v1::ReadBufferRequest>("buffer {id: '$0' offset: $1} bytes: 2", id, offset),
                kOutOfBounds));
  }
  EXPECT_TRUE(
      Refused(Try<v1::ReadBufferRequest>("buffer {id: '$0'} bytes: -1", id), kInvalid, "bytes"));
  EXPECT_EQ(server().Download(id), "1234567x");
}

TEST_P(BufferTest, RefusesBadDescriptions) {
  const std::pair<const char*, const char*> cases[] = {
      {"bytes: -1", "bytes"},
      {"bytes: 1 lease {nanos: 999999999}", "lease"},
      {"bytes: 1 lease {seconds: 86401}", "lease"},
      {"description {rows: 1 cols: 1}", "description.type"},
      {"description {type: DATA_TYPE_F32 rows: 1 cols: 1 values: 1}", "description"},
      {"description {type: DATA_TYPE_F32 rows: 1 cols: 1 window {}}", "description"},
      {"description {type: DATA_TYPE_F32 rows: 4611686018427387904 cols: 4}", "description"},
      {"bytes: 15 description {type: DATA_TYPE_F32 rows: 2 cols: 2}", "bytes"}};
  for (const auto& [text, field] : cases) {
    EXPECT_TRUE(Refused(Try<v1::CreateBufferRequest>(text), kInvalid, field)) << " | " << text;
  }
  EXPECT_EQ(server().InUse(), "");
}

TEST_P(BufferTest, ADescriptionWithScalesMakesANameAWholeOperand) {
  const Quantized weights =
      RandomQuantized(kNvfp4, false, kE2m1, {10, 48}, Values::kSmallIntegers, rng_);
  const v1::Buffer buffer = Create(R"(description {type: DATA_TYPE_F4_E2M1 rows: 10 cols: 48
      scales {recipe: RECIPE_NVFP4 matrix {rows: 10 cols: 3} multiplier {rows: 1 cols: 1}}})");
  EXPECT_EQ(buffer.matrix().scales().matrix().buffer().offset(), 256);
  EXPECT_EQ(buffer.matrix().scales().multiplier().buffer().offset(), 512);
  server().Write(buffer.id(), Pack(weights.elements));
  server().Write(buffer.id(), Pack(weights.scales), 256);
  server().Write(buffer.id(), Pack(*weights.multiplier), 512);
  ASSERT_TRUE(Publish(buffer.id(), "w").ok());

  const v1::Buffer found = Try<v1::GetBufferRequest>("buffer {name: 'w'}").response.buffer();
  for (const v1::Matrix& matrix :
       {Parse<v1::Matrix>("buffer {name: 'w'}"), buffer.matrix(), found.matrix()}) {
    const Operand a{matrix, Dequantize(weights, kE2m1)};
    EXPECT_TRUE(Right(Product(server(), Plain({10, 3, 48}, {kE2m1, kF32, kF32}), rng_, a).Run()));
  }
}

TEST_P(BufferTest, LeasesRunOutUnlessUsedOrRenewed) {
  const auto leased = [&] { return Create("bytes: 8 lease {seconds: 1}").id(); };
  const std::string idle = leased();
  const std::string used = leased();
  const std::string renewed = leased();
  const std::string named = leased();
  ASSERT_TRUE(Publish(named, "kept").ok());
  // Listing renews nothing.
  EXPECT_TRUE(Eventually([&] {
    server().Download(used);
    Try<v1::RenewBuffersRequest>("ids: '$0'", renewed);
    return server().Call(v1::ListBuffersRequest()).buffers_size() < 4;
  }));
  absl::SleepFor(absl::Milliseconds(100));  // The others were made a moment after `idle`.
  EXPECT_TRUE(Refused(Try<v1::GetBufferRequest>("buffer {id: '$0'}", idle),
                      v1::ERROR_REASON_LEASE_EXPIRED));
  const auto renewal =
      Try<v1::RenewBuffersRequest>("ids: ['$0', '$1', '$2', '$3']", used, idle, renewed, named);
  EXPECT_THAT(renewal.response.missing_ids(), ElementsAre(idle));
}

TEST_P(BufferTest, PublishingSealsAndReplaces) {
  const std::string older = server().Upload("old");
  const std::string newer = server().Upload("new");
  ASSERT_TRUE(Publish(older, "w").ok());
  EXPECT_TRUE(Publish(older, "w").ok());
  EXPECT_FALSE(Publish(older, "other").ok());
  EXPECT_TRUE(Refused(Try<v1::WriteBufferRequest>("buffer {id: '$0'} data: 'x'", older),
                      v1::ERROR_REASON_BUFFER_SEALED));

  ASSERT_TRUE(Publish(newer, "w").ok());
  const v1::Buffer found = Try<v1::GetBufferRequest>("buffer {name: 'w'}").response.buffer();
  EXPECT_EQ(found.id(), newer);
  EXPECT_FALSE(found.has_lease());
  EXPECT_TRUE(Refused(Try<v1::GetBufferRequest>("buffer {id: '$0'}", older), kNotFound));
  EXPECT_TRUE(Try<v1::DeleteBufferRequest>("buffer {name: 'w'}").ok());
  EXPECT_TRUE(Refused(Try<v1::DeleteBufferRequest>("buffer {name: 'w'}"), kNotFound));
}

TEST_P(BufferTest, PublishesAllOrNone) {
  const std::string good = server().Upload("x");
  const std::string other = server().Upload("y");
  const std::string gone = server().Upload("z");
  server().Delete(gone);
  const std::pair<std::string, std::string> seconds[] = {
      {gone, "b"}, {good, "b"},           {other, "a"},
      {other, ""}, {other, "new\\nline"}, {other, std::string(256, 'n')}};
  for (const auto& [id, name] : seconds) {
    EXPECT_TRUE(
        Refused(Try<v1::PublishBuffersRequest>(
                    "buffers {id: '$0' name: 'a'} buffers {id: '$1' name: '$2'}", good, id, name),
                id == gone ? kNotFound : kInvalid, "buffers[1]"));
    EXPECT_TRUE(Refused(Try<v1::GetBufferRequest>("buffer {name: 'a'}"), kNotFound));
  }
  server().Write(good, "w");  // Not sealed.
}

TEST_P(BufferTest, NoProgramSeesHalfAPublication) {
  const TestServer& shared = server();
  const auto publish = [&](int version) {
    const auto upload = [&] { return shared.Upload(Pack(Filled(kF64, {}, version))); };
    shared.Call(Parse<v1::PublishBuffersRequest>(absl::Substitute(
        "buffers {id: '$0' name: 'x'} buffers {id: '$1' name: 'y'}", upload(), upload())));
  };
  publish(0);
  auto publisher = std::async(std::launch::async, [&] {
    for (int version = 1; version < 200; ++version) publish(version);
  });
  // Many ops, so that publications fall between the first and the last.
  v1::ExecuteRequest request;
  for (int op = 0; op < 100; ++op) {
    MergeText(absl::Substitute(
                  "ops {convert {input {type: DATA_TYPE_F64 rows: 1 cols: 1 buffer {name: '$0'}}}}",
                  op % 2 == 0 ? "x" : "y"),
              request);
  }
  do {
    const v1::ExecuteResponse response = shared.Call(request);
    ASSERT_EQ(response.results().at(0).convert().output().data(),
              response.results().at(99).convert().output().data());
  } while (publisher.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  publisher.get();
}

TEST_P(BufferTest, CannotBePublishedDuringAWrite) {
  const TestServer& holding = holding_server();
  const Counter counter(holding);
  const auto publish = Parse<v1::PublishBuffersRequest>(
      absl::Substitute("buffers {id: '$0' name: 'busy'}", counter.id()));
  auto write = holding.Start(counter.Add(1));
  ASSERT_TRUE(holding.AwaitQueued(1));
  EXPECT_TRUE(Refused(holding.Try(publish), v1::ERROR_REASON_BUFFER_BUSY));
  write.Get();
  EXPECT_TRUE(holding.Try(publish).ok());
}

TEST_P(BufferTest, ListsInOrderOfCreation) {
  std::vector<std::string> ids(12);
  for (std::string& id : ids) id = Create("bytes: 1").id();
  ASSERT_TRUE(Publish(ids[7], "model/b").ok() && Publish(ids[9], "model/a").ok() &&
              Publish(ids[2], "other").ok());
  const auto list = [&](std::string_view text) {
    std::vector<std::string> listed;
    auto request = Parse<v1::ListBuffersRequest>(text);
    do {
      const v1::ListBuffersResponse page = server().Call(request);
      EXPECT_LE(page.buffers_size(), request.page_size());
      for (const v1::Buffer& buffer : page.buffers()) listed.push_back(buffer.id());
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    return listed;
  };
  EXPECT_THAT(list("page_size: 5"), ElementsAreArray(ids));
  EXPECT_THAT(list("page_size: 1 name_prefix: 'model/'"), ElementsAre(ids[7], ids[9]));
  EXPECT_TRUE(Refused(Try<v1::ListBuffersRequest>("page_token: 'junk'"), kInvalid, "page_token"));
}

TEST_P(BufferTest, AcceptedWorkOutlivesDeletion) {
  const TestServer& holding = holding_server();
  GemmCase gemm = Plain(kRagged, {kF32, kF32, kF32});
  gemm.b.storage = kResident;
  const Product product(holding, gemm, rng_);
  auto call = holding.Start(product.request());
  ASSERT_TRUE(holding.AwaitQueued(1));
  holding.Delete(product.request().b().buffer().id());
  holding.Call(Parse<v1::CreateBufferRequest>("bytes: 12600"));  // Would take its place, zeroed.
  EXPECT_TRUE(Right(product.Mismatch(call.Get())));
  EXPECT_TRUE(Refused(holding.Try(product.request()), kNotFound, "b.buffer"));
}

TEST_P(BufferTest, ABadReferenceNamesItsEntry) {
  const std::string good = server().Upload("1234");
  const std::string deleted = server().Upload("1234");
  server().Delete(deleted);
  const std::string foreign = Counter(holding_server()).id();
  const std::pair<std::string, v1::ErrorReason> cases[] = {
      {"id: ''", kNotFound},
      {"id: '" + deleted + "'", kNotFound},
      {"id: '" + foreign + "'", v1::ERROR_REASON_WRONG_INSTANCE},
      {"id: '" + good + "' offset: 1", kOutOfBounds}};
  for (const auto& [reference, reason] : cases) {
    const auto problem = [](const std::string& buffer) {
      return absl::Substitute(R"(problems {a {type: DATA_TYPE_I8 rows: 4 cols: 1 buffer {$0}}
                                           b {type: DATA_TYPE_I8 rows: 1 cols: 1 values: 1}})",
                              buffer);
    };
    EXPECT_TRUE(
        Refused(Try<v1::GemmArrayRequest>(problem("id: '" + good + "'") + problem(reference)),
                reason, "problems[1].a"));
  }
}

TEST_P(BufferTest, ManyClientsAccumulateIntoOneMatrix) {
  constexpr int kClients = 6;
  constexpr int kCalls = 50;
  const Counter counter(server());
  const std::string address = server().process().address();
  std::vector<std::future<void>> clients;
  for (int amount = 1; amount <= kClients; ++amount) {
    clients.push_back(std::async(std::launch::async, [&, amount] {
      const Client client(address);
      std::vector<Pending<v1::GemmResponse>> calls(kCalls);
      for (auto& call : calls) call = client.Start(counter.Add(amount));
      for (int done = 1; done <= kCalls; ++done) {
        calls[done - 1].Get();
        EXPECT_GE(counter.Value(), done * amount);
      }
    }));
  }
  for (auto& client : clients) client.get();
  EXPECT_EQ(counter.Value(), kCalls * kClients * (kClients + 1) / 2);
}

class RequestIdTest : public ServerTest {
 protected:
  template <typename Request>
  static Request WithId(Request request, std::string_view id) {
    request.mutable_options()->set_request_id(id);
    return request;
  }
};
GEMMD_SERVER_SUITE(RequestIdTest);

TEST_P(RequestIdTest, ARepeatedWriteLandsOnce) {
  const Counter counter(server());
  std::vector<Pending<v1::GemmResponse>> calls(20);
  for (auto& call : calls) call = server().Start(WithId(counter.Add(1), "add"));
  for (auto& call : calls) EXPECT_EQ(call.Get().d().buffer().id(), counter.id());
  server().Call(WithId(counter.Add(1), "add"));
  server().Call(WithId(counter.Add(10), "add more"));
  EXPECT_EQ(counter.Value(), 11);
}

TEST_P(RequestIdTest, ALateChunkDoesNotUndoALaterOne) {
  const std::string id = server().Upload("-");
  const auto late = WithId(
      Parse<v1::WriteBufferRequest>(absl::Substitute("buffer {id: '$0'} data: 'a'", id)), "chunk");
  server().Call(late);
  server().Write(id, "b");
  server().Call(late);
  EXPECT_EQ(server().Download(id), "b");
}

TEST_P(RequestIdTest, ARepeatedCreationMakesOneBuffer) {
  const auto create = WithId(Parse<v1::CreateBufferRequest>("bytes: 8"), "create");
  EXPECT_EQ(server().Call(create).buffer().id(), server().Call(create).buffer().id());
  EXPECT_EQ(server().Metric("gemmd_buffers"), 1);
}

TEST_P(RequestIdTest, ALargeReplyIsNotRemembered) {
  GemmCase gemm = Plain({200, 200, 1}, {kF32, kF32, kF32});
  gemm.pre_activation = {kF32, kResident};
  const auto request = WithId(Product(server(), gemm, rng_).request(), "large");
  server().Call(request);
  EXPECT_TRUE(Refused(server().Try(request), v1::ERROR_REASON_REPEATED_REQUEST));
}

TEST_P(RequestIdTest, ACallThatNeverStartedDoesNotCount) {
  const TestServer& holding = holding_server();
  const Counter counter(holding);
  const v1::GemmRequest request = WithId(counter.Add(1), "retry");
  v1::GemmRequest invalid = request;
  invalid.clear_a();
  EXPECT_TRUE(Refused(holding.Try(invalid), kInvalid, "a"));
  EXPECT_TRUE(
      Refused(holding.Try(WithId(request, std::string(129, 'x'))), kInvalid, "options.request_id"));

  auto cancelled = holding.Start(request);
  ASSERT_TRUE(holding.AwaitQueued(1));
  cancelled.cancel();
  ASSERT_TRUE(holding.AwaitQueued(0));
  holding.Call(request);
  EXPECT_EQ(counter.Value(), 1);
}

}  // namespace
}  // namespace gemmd::test
