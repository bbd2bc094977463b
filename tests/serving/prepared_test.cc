// Prepared programs, and the caches that all calls share.
#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "tests/serving/requests.h"
#include "tests/serving/tenants.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using testing::ElementsAre;

constexpr v1::ErrorReason kUnknown = v1::ERROR_REASON_PROGRAM_NOT_FOUND;
// Enough runs for a GPU to replay the last from a graph.
constexpr int kHot = 12;

std::string Floats(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), sizeof(float) * values.size()};
}

std::vector<float> FloatsIn(const absl::Cord& data) {
  std::vector<float> values(data.size() / sizeof(float));
  std::memcpy(values.data(), std::string(data).data(), data.size());
  return values;
}

// A described buffer with two rows.
std::string Weights(const Client& client, const std::vector<float>& values) {
  const std::string id =
      client
          .Call(Parse<v1::CreateBufferRequest>(absl::Substitute(
              "description {type: DATA_TYPE_F32 rows: 2 cols: $0}", values.size() / 2)))
          .buffer()
          .id();
  client.Write(id, Floats(values));
  return id;
}

// Any number of rows of two times `weights`, plus 100.
v1::PrepareProgramRequest Layer(std::string_view weights) {
  return Parse<v1::PrepareProgramRequest>(absl::Substitute(
      R"(inputs {name: 'x' type: DATA_TYPE_F32 cols: 2 open_rows: true}
         ops {gemm {a {value: 'x'} b {$0} output {name: 'y'}}}
         ops {elementwise {function: FUNCTION_ADD x {value: 'y'}
                           y {type: DATA_TYPE_F32 rows: 1 cols: 1 values: 100}
                           output {reply: ENCODING_DATA}}})",
      weights));
}

v1::PrepareProgramRequest Scaling(int factor) {
  return Layer(absl::Substitute("type: DATA_TYPE_F32 rows: 2 cols: 1 values: [$0, 0]", factor));
}

v1::RunProgramRequest RunOf(const std::string& handle, const std::vector<float>& rows) {
  v1::RunProgramRequest request;
  request.set_handle(handle);
  request.add_inputs()->set_data(Floats(rows));
  return request;
}

std::vector<float> Apply(const Client& client, const std::string& handle,
                         const std::vector<float>& rows) {
  return FloatsIn(client.Call(RunOf(handle, rows)).results(0).elementwise().output().data());
}

class PreparedTest : public ServerTest {};
GEMMD_SERVER_SUITE(PreparedTest);

TEST_P(PreparedTest, DescribesAndReturnsOnlyWhatComesBack) {
  const v1::PrepareProgramResponse prepared = server().Call(Scaling(2));
  EXPECT_THAT(prepared.returning_ops(), ElementsAre(1));
  EXPECT_EQ(prepared.results(0).elementwise().output().type(), v1::DATA_TYPE_F32);
  EXPECT_EQ(prepared.results(0).elementwise().output().rows(), 1);
  EXPECT_EQ(server().Call(Scaling(2)).handle(), prepared.handle());

  for (int call = 0; call < kHot; ++call) {
    const auto x = static_cast<float>(call);
    EXPECT_THAT(Apply(server(), prepared.handle(), {x, 9}), ElementsAre(100 + 2 * x));
    EXPECT_THAT(Apply(server(), prepared.handle(), {1, 9, x, 9}), ElementsAre(102, 100 + 2 * x));
  }
  EXPECT_THAT(Apply(server(), prepared.handle(), {}), ElementsAre());
}

TEST_P(PreparedTest, TakesInputsInAnyFormThatFits) {
  v1::RunProgramRequest run;
  run.set_handle(server().Call(Scaling(2)).handle());
  const std::string id = Weights(server(), {1, 2, 3, 4, 5, 6});
  for (const std::string& input : std::vector<std::string>{
           "values: [2, 0, 5, 0]", "rows: 2 order: ORDER_COLUMN_MAJOR values: [2, 5, 0, 0]",
           "buffer {id: '$0'} window {col: 1}",
           "buffer {id: '$0' offset: 4} rows: 2 leading_dimension: 3"}) {
    run.clear_inputs();
    MergeText(absl::StrReplaceAll(input, {{"$0", id}}), *run.add_inputs());
    EXPECT_THAT(FloatsIn(server().Call(run).results(0).elementwise().output().data()),
                ElementsAre(104, 110))
        << input;
  }
}

TEST_P(PreparedTest, RefusesInputsThatDoNotFit) {
  const std::string handle = server().Call(Scaling(2)).handle();
  const std::string id = Weights(server(), {1, 2, 3, 4, 5, 6});
  const auto run = [&](std::string_view rest) {
    return server().Try(Parse<v1::RunProgramRequest>(
        absl::StrCat("handle: '", handle, "' ", absl::StrReplaceAll(rest, {{"$0", id}}))));
  };
  EXPECT_TRUE(
      Refused(server().Try(RunOf(handle, {1, 2, 3})), kInvalid, "inputs[0].data", {"12", "16"}));
  EXPECT_TRUE(Refused(run("inputs {buffer {id: '$0'}}"), kInvalid, "inputs[0]",
                      {"2 x 3", "2 x 2", "\"x\""}));
  EXPECT_TRUE(Refused(run("inputs {type: DATA_TYPE_F64 values: [1, 2]}"), kInvalid, "inputs[0]",
                      {"f64", "f32"}));
  EXPECT_TRUE(Refused(run("inputs {buffer {id: '$0' offset: 4}}"), kInvalid, "inputs[0].rows"));
  EXPECT_TRUE(Refused(run("inputs {value: 'y'}"), kInvalid, "inputs[0].value"));
  EXPECT_TRUE(Refused(run(""), kInvalid, "inputs", {"0 entries", "1 inputs"}));
  EXPECT_TRUE(Refused(run("inputs {} repeat: 0"), kInvalid, "repeat"));
  EXPECT_TRUE(Refused(run("inputs {} repeat: 9000000000000000000"), v1::ERROR_REASON_LIMIT_EXCEEDED,
                      "", {"max_run_time"}));

  v1::PrepareProgramRequest twice = Scaling(1);
  *twice.add_inputs() = v1::ProgramInput(twice.inputs(0));
  EXPECT_TRUE(Refused(server().Try(twice), kInvalid, "inputs[1].name"));
  EXPECT_TRUE(
      Refused(server().Try(Layer("rows: 1 cols: 1 values: 1")), kInvalid, "ops[0].gemm.b.rows"));
}

TEST_P(PreparedTest, SeesWhatIsPublishedNowAndKeepsNothingAlive) {
  const auto publish = [&](const std::vector<float>& values) {
    server().Call(Publication(Weights(server(), values), "w"));
  };
  publish({1, 2});
  const std::string handle = server().Call(Layer("buffer {name: 'w'}")).handle();
  for (const float weight : {0.0F, 1.0F, 2.0F}) {
    publish({weight, 1});
    for (int i = 0; i < kHot; ++i)
      EXPECT_THAT(Apply(server(), handle, {1, 1}), ElementsAre(101 + weight));
  }
  publish({1, 2, 3, 4});
  EXPECT_THAT(Apply(server(), handle, {1, 1}), ElementsAre(104, 106));
  server().Call(Naming<v1::DeleteBufferRequest>("w"));
  EXPECT_TRUE(Refused(server().Try(RunOf(handle, {1, 1})), v1::ERROR_REASON_BUFFER_NOT_FOUND,
                      "ops[0].gemm.b.buffer"));
  EXPECT_EQ(server().Metric("gemmd_resident_bytes"), 0);
}

TEST_P(PreparedTest, RepeatsOnBuffersUntilTheyAreSealed) {
  const std::string id = Weights(server(), {0, 10});
  const auto add = Parse<v1::PrepareProgramRequest>(absl::Substitute(
      R"(inputs {name: 'x' type: DATA_TYPE_F32 rows: 2 cols: 1}
         ops {elementwise {function: FUNCTION_ADD x {value: 'x'} y {$0} output {$0}}}
         ops {convert {input {$0}}} ops {convert {input {$0} output {new_buffer {}}}})",
      absl::StrCat("buffer {id: '", id, "'}")));
  v1::RunProgramRequest run = RunOf(server().Call(add).handle(), {1, 2});
  run.set_repeat(1000);
  server().Call(run);
  const v1::RunProgramResponse response = server().Call(run);
  EXPECT_THAT(FloatsIn(response.results(0).convert().output().data()), ElementsAre(2000, 4010));
  EXPECT_EQ(server().Download(response.results(1).convert().output().buffer().id()),
            Floats({2000, 4010}));

  server().Call(Publication(id, "sum"));
  EXPECT_TRUE(Refused(server().Try(run), v1::ERROR_REASON_BUFFER_SEALED));
}

TEST_P(PreparedTest, ACheckThatFailsInOneRoundEndsTheCall) {
  const std::string sizes = server().Upload(std::string(1, '\5'));
  const auto program = Parse<v1::PrepareProgramRequest>(absl::Substitute(
      R"(ops {gemm_grouped {a {$0} b {$0} group_sizes {type: DATA_TYPE_U8 $1}}}
         ops {convert {input {type: DATA_TYPE_U8 rows: 1 cols: 1 integers: 1} output {$1}}})",
      "rows: 1 cols: 1 values: 3", absl::StrCat("buffer {id: '", sizes, "'}")));
  v1::RunProgramRequest run;
  run.set_handle(server().Call(program).handle());
  run.set_repeat(3);
  EXPECT_TRUE(Refused(server().Try(run), v1::ERROR_REASON_DEVICE_CHECK));
  EXPECT_THAT(server().Call(run).results(0).gemm_grouped().d().values(), ElementsAre(9));
}

TEST_P(PreparedTest, AStreamCarriesManyCallsInOneEntry) {
  constexpr int kCalls = 5000;  // More than the window holds.
  const std::string id = Weights(server(), {1, 0});
  std::vector<float> rows;
  for (int i = 0; i < kCalls; ++i) rows.insert(rows.end(), {1.0F * i, 0, -1.0F * i, 0});
  const std::string handle = server().Call(Layer("buffer {id: '" + id + "'}")).handle();
  v1::ExecuteStreamRequest request;
  const auto add = [&](uint64_t tag, const v1::RunProgramRequest& run, int calls) {
    v1::TaggedProgram& entry = *request.add_programs();
    entry.set_tag(tag);
    entry.set_calls(calls);
    *entry.mutable_prepared() = run;
  };
  add(0, RunOf(handle, rows), kCalls);
  add(kCalls, RunOf(handle, {1, 2}), 3);
  add(kCalls + 3, RunOf("unknown", {1, 2, 3, 4}), 2);
  const auto stream = server().OpenStream();
  stream->Write(request);
  stream->WritesDone();

  std::vector<float> got(2 * kCalls);
  std::map<uint64_t, v1::ErrorReason> errors;
  int entries = 0;
  while (const auto message = stream->Read()) {
    for (const v1::TaggedResult& result : message->results()) {
      const uint32_t calls = std::max(result.calls(), 1U);
      for (uint32_t i = 0; result.has_error() && i < calls; ++i)
        errors[result.tag() + i] = result.error().reason();
      if (result.has_error()) continue;
      const v1::Matrix& output = result.response().results(0).elementwise().output();
      ASSERT_EQ(output.rows(), 2);
      ASSERT_EQ(output.data().size(), 8 * calls);
      std::ranges::copy(FloatsIn(output.data()), &got.at(2 * result.tag()));
      ++entries;
    }
  }
  EXPECT_TRUE(stream->Finish().ok());
  for (int i = 0; i < 2 * kCalls; ++i) ASSERT_EQ(got[i], 100 + rows[2 * i]) << i;
  EXPECT_LT(entries, kCalls);
  EXPECT_EQ(errors, (std::map<uint64_t, v1::ErrorReason>{{kCalls, kInvalid},
                                                         {kCalls + 1, kInvalid},
                                                         {kCalls + 2, kInvalid},
                                                         {kCalls + 3, kUnknown},
                                                         {kCalls + 4, kUnknown}}));
}

// Neither the inputs nor the constants fill whole vectors, so the stack has padding between calls.
TEST_P(PreparedTest, PackedCallsRunTogetherAndCountOneByOne) {
  constexpr int kCalls = 7;
  std::vector<float> rows;
  for (int i = 0; i < kCalls; ++i) rows.insert(rows.end(), {1.0F * i, 1000});
  for (const bool reproducible : {false, true}) {
    v1::ExecuteStreamRequest request;
    v1::TaggedProgram& entry = *request.add_programs();
    entry.set_calls(kCalls);
    *entry.mutable_prepared() = RunOf(server().Call(Scaling(3)).handle(), rows);
    entry.mutable_prepared()->mutable_options()->set_reproducible(reproducible);
    const double before = server().Metric("gemmd_requests_total");
    const auto stream = server().OpenStream();
    stream->Write(request);
    stream->WritesDone();

    std::vector<float> got(kCalls);
    while (const auto message = stream->Read()) {
      for (const v1::TaggedResult& result : message->results()) {
        const v1::ExecuteResponse& response = result.response();
        EXPECT_EQ(response.stats().batch_size(), reproducible ? 1 : kCalls);
        const std::vector<float> sums = FloatsIn(response.results(0).elementwise().output().data());
        ASSERT_EQ(sums.size(), reproducible ? 1 : kCalls);
        std::ranges::copy(sums, &got.at(result.tag()));
      }
    }
    EXPECT_THAT(got, ElementsAre(100, 103, 106, 109, 112, 115, 118));
    EXPECT_EQ(server().Metric("gemmd_requests_total") - before, kCalls);
  }
}

TEST_P(PreparedTest, PackedCallsThatExpireTogetherAreAllAnswered) {
  const TestServer& holding = holding_server();
  auto request =
      Parse<v1::ExecuteStreamRequest>("programs {tag: 10 calls: 3 timeout {nanos: 50000000}}");
  *request.mutable_programs(0)->mutable_prepared() =
      RunOf(holding.Call(Scaling(3)).handle(), {1, 2, 3, 4, 5, 6});
  const auto stream = holding.OpenStream();
  stream->Write(request);
  stream->WritesDone();
  std::vector<uint64_t> expired;
  while (const auto message = stream->Read()) {
    for (const v1::TaggedResult& result : message->results()) {
      EXPECT_EQ(result.error().code(), static_cast<int>(absl::StatusCode::kDeadlineExceeded));
      for (uint32_t i = 0; i < std::max(result.calls(), 1U); ++i)
        expired.push_back(result.tag() + i);
    }
  }
  EXPECT_THAT(expired, testing::UnorderedElementsAre(10, 11, 12));
}

TEST_P(PreparedTest, AHandleIsOfNoUseElsewhere) {
  const auto other = StartServer();
  EXPECT_TRUE(Refused(other->Try(RunOf(server().Call(Scaling(2)).handle(), {1, 2})), kUnknown,
                      "handle", {"another replica or from before a restart"}));
}

class PreparedTenantsTest : public TenantsTest {};
GEMMD_SERVER_SUITE(PreparedTenantsTest);

TEST_P(PreparedTenantsTest, AFloodPushesOutOnlyItsOwnTenantsPrograms) {
  StartForTenants({"--max_tenant_programs=4", "--max_tenant_program_bytes=1MiB",
                   "--max_tenant_graphs=2", "--lanes=1"});
  EXPECT_EQ(ann_->Call(v1::GetServerInfoRequest()).limits().max_tenant_programs(), 4);
  const auto metric = [&](const char* name, const char* cache, const char* result = nullptr) {
    std::vector<std::string> labels = {absl::StrCat("cache=\"", cache, "\"")};
    if (result != nullptr) labels.push_back(absl::StrCat("result=\"", result, "\""));
    return ann_->Metric(name, labels);
  };
  const std::string bobs = bob_->Call(Scaling(1)).handle();
  for (int i = 0; i < kHot; ++i) Apply(*bob_, bobs, {1, 2});
  const std::string oldest = ann_->Call(Scaling(1)).handle();
  EXPECT_TRUE(Refused(ann_->Try(RunOf(bobs, {1, 2})), kUnknown, "handle"));

  for (int factor = 2; factor < 12; ++factor) {
    const std::string handle = ann_->Call(Scaling(factor)).handle();
    for (int i = 0; i < kHot; ++i)
      EXPECT_THAT(Apply(*ann_, handle, {1, 2}), ElementsAre(100 + factor));
  }
  EXPECT_TRUE(Refused(ann_->Try(RunOf(oldest, {1, 2})), kUnknown, "handle", {"prepare"}));
  EXPECT_EQ(metric("gemmd_cache_entries", "prepared"), 5);
  EXPECT_EQ(metric("gemmd_cache_entries", "compiled"), 5);
  const bool has_graphs = ann_->process().backend() == "cuda";
  EXPECT_EQ(metric("gemmd_cache_entries", "graphs"), has_graphs ? 3 : 0);

  const double misses = metric("gemmd_cache_lookups_total", "compiled", "miss");
  const double replays = metric("gemmd_cache_lookups_total", "graphs", "hit");
  EXPECT_THAT(Apply(*bob_, bobs, {5, 2}), ElementsAre(105));
  EXPECT_EQ(metric("gemmd_cache_lookups_total", "compiled", "miss"), misses);
  EXPECT_EQ(metric("gemmd_cache_lookups_total", "graphs", "hit"), replays + has_graphs);

  v1::PrepareProgramRequest heavy = Layer("type: DATA_TYPE_F32 rows: 2 cols: 131072");
  heavy.mutable_ops(0)->mutable_gemm()->mutable_b()->set_data(std::string(1 << 20, '\0'));
  EXPECT_TRUE(
      Refused(ann_->Try(heavy), v1::ERROR_REASON_LIMIT_EXCEEDED, "", {"max_tenant_program_bytes"}));
}

}  // namespace
}  // namespace gemmd::test
