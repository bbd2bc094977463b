// What an operator sees: health, server information, metrics, standard tools and shutdown.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include <gmock/gmock.h>

#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::StartsWith;

// What a shell command prints, and its status if it fails.
std::string OutputOf(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the commands are to be run as a user types them.
  FILE* pipe = popen((command + " 2>&1 || echo failed: $?").c_str(), "r");
  if (pipe == nullptr) throw std::runtime_error("cannot run " + command);
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  pclose(pipe);
  return output;
}

bool Installed(const std::string& program) {
  return !OutputOf("command -v " + program).starts_with("failed");
}

std::string TemporaryPath() { return absl::StrCat(testing::TempDir(), "gemmd-test-", getpid()); }

int HttpStatus(const TestServer& server, std::string_view path) {
  return server.process().HttpGet(path).value_or(HttpResponse()).status;
}

class OperationsTest : public ServerTest {};
GEMMD_SERVER_SUITE(OperationsTest);

TEST_P(OperationsTest, ReportsItsHealth) {
  const std::string serving = "\x08\x01";  // status: SERVING
  EXPECT_EQ(server().TryBytes("/grpc.health.v1.Health/Check", "").response, serving);
  EXPECT_EQ(
      server().TryBytes("/grpc.health.v1.Health/Check", "\x0A\x14gemmd.v1.GemmService").response,
      serving);
  EXPECT_EQ(HttpStatus(server(), "/healthz"), 200);
  EXPECT_EQ(HttpStatus(server(), "/readyz"), 200);
  EXPECT_EQ(HttpStatus(server(), "/nothing"), 404);
}

TEST_P(OperationsTest, DescribesItself) {
  const v1::GetServerInfoResponse info = server().Call(v1::GetServerInfoRequest());
  EXPECT_THAT(info.version(), ContainsRegex("^[0-9]+\\.[0-9]+\\.[0-9]+"));
  EXPECT_EQ(info.backend(), GetParam());
  EXPECT_NE(info.device(), "");
  EXPECT_EQ(info.compute_capability().empty(), info.backend() == "cpu");
  EXPECT_GT(info.memory_bytes(), 0);
  EXPECT_EQ(info.direct_address(), "");
  EXPECT_EQ(info.limits().max_message_bytes(), 256 << 20);
  EXPECT_EQ(info.limits().max_list_entries(), 262'144);
  EXPECT_EQ(info.limits().max_ops(), 16384);
  EXPECT_THAT(server().Upload("x"), StartsWith(info.instance_id() + "-"));
}

TEST_P(OperationsTest, ServesOneLaneOnAUnixSocket) {
  const std::string path = TemporaryPath();
  const auto local =
      StartServer({"--listen=unix:" + path, "--advertise_address=unix:" + path, "--lanes=1"});
  const v1::GetServerInfoResponse info = local->Call(v1::GetServerInfoRequest());
  EXPECT_EQ(info.direct_address(), "unix:" + path);
  EXPECT_EQ(info.lanes(), 1);
  EXPECT_NE(info.instance_id(), server().Call(v1::GetServerInfoRequest()).instance_id());
  EXPECT_TRUE(Right(Product(*local, Plain(kLargeOdd, {kF32, kF32, kF32}), rng_).Run()));
  EXPECT_EQ(local->process().Stop(), 0);
  std::filesystem::remove(path);
}

TEST_P(OperationsTest, CountsWhatItDoes) {
  const struct {
    const char* name;
    std::vector<std::string> labels;
    double growth;
  } counters[] = {{"gemmd_requests_total", {R"(rpc="Gemm")", R"(code="OK")"}, 1},
                  {"gemmd_requests_total", {R"(rpc="Gemm")", R"(code="INVALID_ARGUMENT")"}, 1},
                  {"gemmd_request_duration_seconds_count", {R"(rpc="Gemm")"}, 2},
                  {"gemmd_batch_size_sum", {}, 1},
                  {"gemmd_flops_total", {}, 2 * 32 * 48 * 64},
                  {"gemmd_transferred_bytes_total", {}, 4 * (32 * 64 + 64 * 48 + 32 * 48)}};
  std::vector<double> before;
  for (const auto& counter : counters)
    before.push_back(server().Metric(counter.name, counter.labels));
  const Product product(server(), Plain({32, 48, 64}, {kF32, kF32, kF32}), rng_);
  const v1::CallStats stats = server().Call(product.request()).stats();
  EXPECT_GT(stats.queue_seconds() + stats.copy_in_seconds() + stats.compute_seconds() +
                stats.copy_out_seconds(),
            0);
  EXPECT_FALSE(server().Try(v1::GemmRequest()).ok());
  for (size_t i = 0; i < before.size(); ++i) {
    const auto growth = [&] {
      return server().Metric(counters[i].name, counters[i].labels) - before[i];
    };
    Eventually([&] { return growth() >= counters[i].growth; });
    EXPECT_EQ(growth(), counters[i].growth) << counters[i].name;
  }

  server().Upload(std::string(4096, 0));
  EXPECT_EQ(server().Metric("gemmd_buffers"), 1);
  EXPECT_EQ(server().Metric("gemmd_resident_bytes"), 4096);
  EXPECT_EQ(server().Metric("gemmd_build_info"), 1);
  EXPECT_GT(server().Metric("gemmd_lane_busy_seconds_total"), 0);
  EXPECT_GT(server().Metric("gemmd_phase_duration_seconds_count"), 0);
}

TEST_P(OperationsTest, MetricsPassPromtool) {
  if (!Installed("promtool")) GTEST_SKIP() << "promtool is not on the PATH";
  Check(Plain(kTiny, {kF32, kF32, kF32}));
  const std::string metrics = server().process().HttpGet("/metrics").value().body;
  ASSERT_THAT(metrics, HasSubstr("gemmd_requests_total"));
  std::ofstream(TemporaryPath()) << metrics;
  EXPECT_THAT(OutputOf("promtool check metrics < " + TemporaryPath()), ContainsRegex(R"(^\s*$)"));
  std::filesystem::remove(TemporaryPath());
}

// grpcurl has no copy of the API, so this is also the test of reflection.
TEST_P(OperationsTest, AnswersGrpcurl) {
  if (!Installed("grpcurl")) GTEST_SKIP() << "grpcurl is not on the PATH";
  const std::string& address = server().process().address();
  const std::string output = OutputOf(absl::Substitute(
      R"(grpcurl -plaintext -d '{"a":{"rows":2,"cols":2,"values":[1,2,3,4]},"b":{"rows":2,"cols":1,"values":[5,6]}}' )"
      "localhost$0 gemmd.v1.GemmService/Gemm",
      address.substr(address.find(':'))));
  EXPECT_THAT(output, ContainsRegex(R"("values": \[\s*17,\s*39\s*\])"));
  EXPECT_THAT(OutputOf("grpcurl -plaintext " + address + " list"),
              HasSubstr("gemmd.v1.GemmService"));
  EXPECT_THAT(OutputOf("grpcurl -plaintext " + address + " grpc.health.v1.Health/Check"),
              HasSubstr(R"("status": "SERVING")"));
  // This describes every service that is listed, and stops at one that it cannot.
  EXPECT_THAT(OutputOf("grpcurl -plaintext " + address + " describe"),
              HasSubstr("rpc ServerReflectionInfo"));
}

TEST_P(OperationsTest, SigtermFinishesAcceptedCallsAndClosesStreams) {
  constexpr int kCalls = 100;
  const auto own = StartServer({"--max_batch_delay=1s", "--drain_timeout=2s"});
  const Product product(*own, Plain(kTiny, {kF32, kF32, kF32}), rng_);
  v1::ExecuteStreamRequest large;
  *large.add_programs()->mutable_program()->add_ops()->mutable_gemm() =
      Product(*own, Plain({512, 512, 1}, {kF64, kF64, kF64}), rng_).request();
  const Client streamer(own->process().address());
  const auto idle = streamer.OpenStream();
  const auto never_reads = streamer.OpenStream();
  for (int i = 0; i < 10; ++i) ASSERT_TRUE(never_reads->Write(large));
  std::vector<Pending<v1::GemmResponse>> calls(kCalls);
  for (auto& call : calls) call = own->Start(product.request());
  ASSERT_TRUE(own->AwaitQueued(kCalls + 10));

  own->process().Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return HttpStatus(*own, "/readyz") == 503; }));
  EXPECT_TRUE(Eventually(
      [&] { return own->Try(v1::GetServerInfoRequest()).code == absl::StatusCode::kUnavailable; }));
  EXPECT_TRUE(own->running());
  for (auto& call : calls) ASSERT_TRUE(Right(product.Mismatch(call.Get())));
  EXPECT_FALSE(idle->Read());
  EXPECT_EQ(idle->Finish().code, absl::StatusCode::kUnavailable);
  EXPECT_EQ(own->process().Wait(absl::Seconds(10)), 0) << own->process().Log();
}

}  // namespace
}  // namespace gemmd::test
