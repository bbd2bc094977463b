// Each limit from just below and just above, and calls that give up while they wait.
#include "absl/time/clock.h"
#include "tests/serving/counter.h"
#include "tests/serving/requests.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

constexpr int64_t kMib = 1 << 20;
constexpr v1::ErrorReason kLimitExceeded = v1::ERROR_REASON_LIMIT_EXCEEDED;

constexpr char kOneByOne[] = "a {rows: 1 cols: 1 values: 2} b {rows: 1 cols: 1 values: 3}";

std::string Repeat(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

// An m x n F32 result from small operands.
v1::GemmRequest OuterProduct(const Client& client, int64_t m, int64_t n) {
  v1::GemmRequest request;
  *request.mutable_a() = Put(client, Filled(kF32, {m, 1}, 2));
  *request.mutable_b() = Put(client, Filled(kF32, {1, n}, 3));
  return request;
}

class LimitTest : public ServerTest {
 protected:
  const TestServer& tight() {
    return server({"--max_message_bytes=1048576", "--max_list_entries=10", "--max_ops=4",
                   "--max_run_time=1s", "--max_resident_bytes=8388608", "--max_buffers=5",
                   "--request_id_window=2"});
  }

  // It holds work for half a second.
  const TestServer& short_queue() {
    return server({"--max_queued_requests=4", "--max_queued_bytes=4194304",
                   "--max_message_bytes=4194304", "--max_batch_delay=500ms"});
  }

  Reply<v1::CreateBufferResponse> Create(int64_t bytes) {
    return tight().Try(Parse<v1::CreateBufferRequest>(absl::StrCat("bytes: ", bytes)));
  }
};
GEMMD_SERVER_SUITE(LimitTest);

TEST_P(LimitTest, ReportsTheLimitsInForce) {
  const v1::Limits limits = tight().Call(v1::GetServerInfoRequest()).limits();
  EXPECT_EQ(limits.max_message_bytes(), kMib);
  EXPECT_EQ(limits.max_list_entries(), 10);
  EXPECT_EQ(limits.max_ops(), 4);
  EXPECT_EQ(limits.max_run_time().seconds(), 1);
  EXPECT_EQ(limits.max_resident_bytes(), 8 * kMib);
  EXPECT_EQ(limits.max_buffers(), 5);
  EXPECT_EQ(limits.request_id_window(), 2);
  EXPECT_EQ(limits.max_shared_bytes(), 0);
}

TEST_P(LimitTest, MessageBytes) {
  const std::string id = Create(2 * kMib).response.buffer().id();
  auto write = Parse<v1::WriteBufferRequest>(absl::Substitute("buffer {id: '$0'}", id));
  write.set_data(std::string(kMib, 'x'));
  const size_t most = 2 * kMib - write.ByteSizeLong();
  write.set_data(std::string(most, 'x'));
  ASSERT_EQ(write.ByteSizeLong(), kMib);
  EXPECT_TRUE(tight().Try(write).ok());
  write.set_data(std::string(most + 1, 'x'));
  EXPECT_EQ(tight().Try(write).code, absl::StatusCode::kResourceExhausted);

  auto read = Parse<v1::ReadBufferRequest>(absl::Substitute("buffer {id: '$0'}", id));
  EXPECT_TRUE(Refused(tight().Try(read), v1::ERROR_REASON_REPLY_TOO_LARGE));
  read.set_bytes(kMib - 4096);
  EXPECT_TRUE(tight().Try(read).ok());

  EXPECT_TRUE(tight().Try(OuterProduct(tight(), 512, 508)).ok());
  EXPECT_TRUE(
      Refused(tight().Try(OuterProduct(tight(), 512, 513)), v1::ERROR_REASON_REPLY_TOO_LARGE));
  // As numbers, each element takes eight bytes.
  v1::GemmRequest as_numbers = OuterProduct(tight(), 512, 257);
  as_numbers.mutable_output()->set_reply(v1::ENCODING_VALUES);
  EXPECT_TRUE(Refused(tight().Try(as_numbers), v1::ERROR_REASON_REPLY_TOO_LARGE));
}

TEST_P(LimitTest, ListEntriesAndOps) {
  const auto list = [](int count) {
    return Repeat(absl::StrCat("problems {", kOneByOne, "}"), count);
  };
  EXPECT_TRUE(tight().Try(Parse<v1::GemmArrayRequest>(list(10))).ok());
  EXPECT_TRUE(
      Refused(tight().Try(Parse<v1::GemmArrayRequest>(list(11))), kLimitExceeded, "", {"10"}));
  EXPECT_TRUE(Refused(
      tight().Try(Parse<v1::ExecuteRequest>(Repeat("ops {gemm_array {" + list(6) + "}}", 2))),
      kLimitExceeded));
  EXPECT_TRUE(Refused(tight().Try(Parse<v1::RenewBuffersRequest>(Repeat("ids: 'x' ", 11))),
                      kLimitExceeded));
  EXPECT_TRUE(Refused(
      tight().Try(Parse<v1::SwizzleScalesRequest>("recipe: RECIPE_MXFP8 group {count: 11}")),
      kLimitExceeded));

  const std::string op = absl::StrCat("ops {gemm {", kOneByOne, "}}");
  EXPECT_TRUE(tight().Try(Parse<v1::ExecuteRequest>(Repeat(op, 4))).ok());
  EXPECT_TRUE(
      Refused(tight().Try(Parse<v1::ExecuteRequest>(Repeat(op, 5))), kLimitExceeded, "", {"4"}));
}

TEST_P(LimitTest, RunTime) {
  const std::string id = Create(8 * kMib).response.buffer().id();
  const auto dot_products = [&](int64_t count) {
    return tight().Try(Parse<v1::ExecuteRequest>(absl::Substitute(
        R"(ops {gemm_strided_batched {batch_count: $1 output {name: 'unused'}
             a {type: DATA_TYPE_I8 rows: 1 cols: 8388608 batch_stride: 0 buffer {id: '$0'}}
             b {type: DATA_TYPE_I8 rows: 8388608 cols: 1 batch_stride: 0 buffer {id: '$0'}}}})",
        id, count)));
  };
  EXPECT_TRUE(dot_products(1).ok());
  EXPECT_TRUE(Refused(dot_products(100'000'000), kLimitExceeded));

  // Few bytes, read over and over.
  const auto search = Parse<v1::ExecuteRequest>(absl::Substitute(
      R"(ops {top_k {k: 1 scores {name: 'scores'} indices {name: 'indices'} input {
           type: DATA_TYPE_I8 rows: 1 cols: 8388608 batch_count: 10000000 batch_stride: 0
           buffer {id: '$0'}}}})",
      id));
  EXPECT_TRUE(Refused(tight().Try(search), kLimitExceeded));
}

TEST_P(LimitTest, RunTimeIsTheEstimateThatARefusalGives) {
  const auto try_within = [&](absl::Duration limit) {
    const auto own = StartServer({"--max_run_time=" + absl::FormatDuration(limit)});
    return Outcome(own->Try(OuterProduct(*own, 512, 512)));
  };
  const std::string message = try_within(absl::Nanoseconds(1)).message;
  const absl::Duration estimate =
      absl::Seconds(std::stod(message.substr(message.find("about ") + 6)));
  EXPECT_TRUE(try_within(estimate * 1.01).ok());
  EXPECT_TRUE(Refused(try_within(estimate * 0.99), kLimitExceeded, "", {"max_run_time"}));
}

TEST_P(LimitTest, ResidentBytesAndBuffers) {
  constexpr v1::ErrorReason kOutOfMemory = v1::ERROR_REASON_OUT_OF_MEMORY;
  const std::string most = Create(7 * kMib).response.buffer().id();
  EXPECT_TRUE(Refused(Create(kMib + 1), kOutOfMemory));
  v1::GemmRequest kept = OuterProduct(tight(), 512, 513);
  kept.mutable_output()->mutable_new_buffer();
  EXPECT_TRUE(Refused(tight().Try(kept), kOutOfMemory));
  EXPECT_TRUE(Create(kMib).ok());
  EXPECT_EQ(tight().Call(v1::GetServerInfoRequest()).resident_bytes(), 8 * kMib);

  tight().Delete(most);
  for (int buffers = 1; buffers < 5; ++buffers) EXPECT_TRUE(Create(kMib).ok());
  EXPECT_EQ(Create(1).code, absl::StatusCode::kResourceExhausted);
}

TEST_P(LimitTest, RequestIdWindow) {
  const Counter counter(tight());
  // The second "a" is remembered, and the third is not.
  for (const char* id : {"a", "b", "a", "c", "a"}) {
    v1::GemmRequest request = counter.Add(1);
    request.mutable_options()->set_request_id(id);
    tight().Call(request);
  }
  EXPECT_EQ(counter.Value(), 4);
}

TEST_P(LimitTest, QueuedRequestsAndBytes) {
  const std::pair<v1::GemmRequest, int> cases[] = {{Parse<v1::GemmRequest>(kOneByOne), 4},
                                                   {OuterProduct(short_queue(), 512, 768), 2}};
  for (const auto& [request, room] : cases) {
    std::vector<Pending<v1::GemmResponse>> calls(room);
    for (auto& call : calls) call = short_queue().Start(request);
    ASSERT_TRUE(short_queue().AwaitQueued(room));
    const Outcome refusal = short_queue().Try(request);
    EXPECT_TRUE(Refused(refusal, v1::ERROR_REASON_OVERLOADED));
    EXPECT_GT(refusal.retry_delay, absl::ZeroDuration());
    for (auto& call : calls) call.Get();
    ASSERT_TRUE(Eventually([&] { return short_queue().InUse().empty(); }));
  }
}

TEST_P(LimitTest, QueuedBytesToTheByte) {
  const TestServer& waiting = server({"--max_queued_bytes=1000", "--max_batch_delay=1h"});
  auto write = Parse<v1::WriteBufferRequest>(
      absl::Substitute("buffer {id: '$0'}", waiting.Call(NewBuffer(kMib)).buffer().id()));
  const auto start = [&](int bytes) {
    write.set_data(std::string(bytes, 'x'));
    return waiting.Start(write);
  };
  EXPECT_TRUE(Refused(start(1001).Wait(), kLimitExceeded, "", {"max_queued_bytes"}));
  const auto first = start(600);
  ASSERT_TRUE(waiting.AwaitQueued(1));
  EXPECT_TRUE(Refused(start(401).Wait(), v1::ERROR_REASON_OVERLOADED, "", {"max_queued_bytes"}));
  const auto second = start(400);
  EXPECT_TRUE(waiting.AwaitQueued(2));
  first.cancel();
  second.cancel();
}

TEST_P(LimitTest, StreamWindow) {
  constexpr int kLeastProgramBytes = 16 << 10;
  v1::ExecuteStreamRequest request;
  for (int i = 0; i < 5; ++i) request.MergeFrom(OnStream(OneByOne()));
  for (const int more : {0, 1}) {
    const TestServer& waiting =
        server({absl::StrCat("--stream_window_bytes=", 3 * kLeastProgramBytes + more),
                "--max_batch_delay=1h"});
    const auto stream = waiting.OpenStream();
    ASSERT_TRUE(stream->Write(request));
    ASSERT_TRUE(waiting.AwaitQueued(3 + more));
    absl::SleepFor(absl::Milliseconds(100));
    EXPECT_EQ(waiting.Metric("gemmd_queued_requests"), 3 + more);
  }
}

TEST_P(LimitTest, DeadlinesAndCancellationsRaceWithTheWork) {
  constexpr int kWaves = 84;
  constexpr int kWave = 60;
  const Counter counter(server());
  const Product product(server(), Plain(kSmallAligned, {kF32, kF32, kF32}), rng_);
  const v1::GemmResponse want = server().Call(product.request());
  ASSERT_TRUE(Right(product.Mismatch(want)));
  int added = 0;
  for (int wave = 0; wave < kWaves; ++wave) {
    std::vector<Pending<v1::GemmResponse>> calls(kWave);
    for (int i = 0; i < kWave; ++i) {
      calls[i] = server().Start(
          i % 2 == 0 ? product.request() : counter.Add(1),
          i % 3 == 0 ? absl::Microseconds(Between(0, 5000, rng_)) : Client::kTimeout);
      if (i % 3 == 2) calls[Between(0, i / 3, rng_) * 3 + 1].cancel();
    }
    for (int i = 0; i < kWave; ++i) {
      const Reply<v1::GemmResponse> reply = calls[i].Wait();
      if (!reply.ok()) {
        ASSERT_TRUE(i % 3 != 2 && (reply.code == absl::StatusCode::kDeadlineExceeded ||
                                   reply.code == absl::StatusCode::kCancelled))
            << reply.ToString();
      } else if (i % 2 == 0) {
        ASSERT_TRUE(reply.response.d().data() == want.d().data());
      } else {
        ++added;
      }
    }
  }
  const int64_t value = counter.Value();
  EXPECT_GE(value, added);
  EXPECT_LE(value, kWaves * kWave / 2);
}

TEST_P(LimitTest, AReplyTooLargeIsRefusedBeforeAllocating) {
  const int64_t peak = server().process().PeakRssBytes();
  EXPECT_TRUE(Refused(server().Try(OuterProduct(server(), 24'000, 24'000)),
                      v1::ERROR_REASON_REPLY_TOO_LARGE, "", {"2304", "268435456", "buffer"}));
  EXPECT_LT(server().process().PeakRssBytes() - peak, 100 * kMib);
}

TEST_P(LimitTest, ATemporaryLargerThanMemoryFailsOnlyItsCall) {
  // 2 TB of zeros, from operands without elements.
  const auto request = Parse<v1::ExecuteRequest>(
      "ops {gemm {a {type: DATA_TYPE_F64 rows: 500000} b {type: DATA_TYPE_F64 cols: 500000} output "
      "{name: 'huge'}}}");
  EXPECT_EQ(server().Try(request).code, absl::StatusCode::kResourceExhausted);
  Check(Plain(kTiny, {kF32, kF32, kF32}));
}

TEST_P(LimitTest, AListBombIsRefusedWithoutBuildingIt) {
  // Field 1, of length 0, is an empty problem, op or id. As messages, these would take gigabytes.
  const std::string bomb = Repeat(std::string_view("\x0A\x00", 2), 20'000'000);
  const int64_t peak = server().process().PeakRssBytes();
  for (const std::string rpc : {"GemmArray", "Execute", "PublishBuffers", "RenewBuffers"}) {
    EXPECT_TRUE(Refused(server().TryBytes("/gemmd.v1.GemmService/" + rpc, bomb), kLimitExceeded))
        << " | " << rpc;
  }
  // Field 15 is unknown, and protobuf would keep each one.
  EXPECT_TRUE(Refused(server().TryBytes("/gemmd.v1.GemmService/Execute",
                                        Repeat(std::string_view("\x7A\x00", 2), 20'000'000)),
                      kLimitExceeded));

  v1::ExecuteStreamRequest programs;
  for (int i = 0; i < 600'000; ++i) programs.add_programs();
  const auto stream = server().OpenStream();
  stream->Write(programs);
  EXPECT_FALSE(stream->Read());
  EXPECT_TRUE(Refused(stream->Finish(), kLimitExceeded));
  EXPECT_LT(server().process().PeakRssBytes() - peak, 300 * kMib);

  const std::string largest = Repeat(bomb, 5);
  EXPECT_TRUE(
      Refused(server().TryBytes("/gemmd.v1.GemmService/GemmArray", largest), kLimitExceeded));
  EXPECT_LT(server().process().PeakRssBytes() - peak, 300 * kMib + std::ssize(largest));
}

TEST_P(LimitTest, TheGapsOfATemporaryAreCountedAndNeverTouched) {
  const auto program = Parse<v1::ExecuteRequest>(R"(
      ops {convert {input {rows: 2 cols: 1 values: [1, 2]}
                    output {name: 'wide' leading_dimension: 134217728}}}
      ops {convert {input {value: 'wide'} output {reply: ENCODING_VALUES}}})");
  const auto own = StartServer();
  const int64_t peak = own->process().PeakRssBytes();
  EXPECT_EQ(own->Call(program).results(1).convert().output().values(1), 2);
  EXPECT_LT(own->process().PeakRssBytes() - peak, 300 * kMib);
  if (own->process().backend() == "cuda") return;
  const auto small = StartServer({"--max_resident_bytes=64MiB", "--max_queued_bytes=512MiB"});
  EXPECT_TRUE(Refused(small->Try(program), v1::ERROR_REASON_OUT_OF_MEMORY));
}

TEST_P(LimitTest, AnIdleServerGivesBackTheMemoryOfALargeTemporary) {
  const auto own = StartServer();
  if (own->process().backend() != "cuda") GTEST_SKIP() << "only a GPU has a pool";
  const double before = own->Metric("gemmd_pool_bytes");
  own->Call(Parse<v1::ExecuteRequest>(R"(
      ops {convert {input {rows: 2 cols: 1 values: [1, 2]}
                    output {name: 'wide' leading_dimension: 268435456}}})"));
  EXPECT_GT(own->Metric("gemmd_pool_bytes"), 4096 * kMib);
  EXPECT_TRUE(Eventually([&] { return own->Metric("gemmd_pool_bytes") <= before + 64 * kMib; }))
      << own->Metric("gemmd_pool_bytes");
}

TEST_P(LimitTest, AClientWithGrpcDefaultsReadsALargeResultInChunks) {
  const Client plain(server().process().address(), {.max_reply_bytes = 4 * kMib});
  v1::GemmRequest request = OuterProduct(plain, 1024, 1024);
  EXPECT_EQ(plain.Try(request).code, absl::StatusCode::kResourceExhausted);
  request.mutable_output()->mutable_new_buffer();
  v1::ReadBufferRequest read;
  *read.mutable_buffer() = plain.Call(request).d().buffer();
  read.set_bytes(2 * kMib);
  const std::string want = Repeat(Pack(Filled(kF32, {}, 6)), 2 * kMib / 4);
  for (const int64_t offset : {0 * kMib, 2 * kMib}) {
    read.mutable_buffer()->set_offset(offset);
    EXPECT_TRUE(Right(ByteMismatch(std::string(plain.Call(read).data()), want)));
  }
}

}  // namespace
}  // namespace gemmd::test
