#include "tests/support/server_test.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"

namespace gemmd::test {
namespace {

constexpr int kMaxFailedCases = 8;

// By backend and flags.
std::map<std::string, std::unique_ptr<TestServer>>& SharedServers() {
  static auto& servers = *new std::map<std::string, std::unique_ptr<TestServer>>;
  return servers;
}

absl::StatusCode CodeFor(v1::ErrorReason reason) {
  switch (reason) {
    case v1::ERROR_REASON_INVALID_FIELD:
      return absl::StatusCode::kInvalidArgument;
    case v1::ERROR_REASON_OUT_OF_BOUNDS:
    case v1::ERROR_REASON_DEVICE_CHECK:
      return absl::StatusCode::kOutOfRange;
    case v1::ERROR_REASON_BUFFER_NOT_FOUND:
    case v1::ERROR_REASON_WRONG_INSTANCE:
    case v1::ERROR_REASON_LEASE_EXPIRED:
    case v1::ERROR_REASON_PROGRAM_NOT_FOUND:
      return absl::StatusCode::kNotFound;
    case v1::ERROR_REASON_BUFFER_SEALED:
    case v1::ERROR_REASON_BUFFER_BUSY:
    case v1::ERROR_REASON_FEATURE_DISABLED:
      return absl::StatusCode::kFailedPrecondition;
    case v1::ERROR_REASON_LIMIT_EXCEEDED:
    case v1::ERROR_REASON_REPLY_TOO_LARGE:
    case v1::ERROR_REASON_OVERLOADED:
    case v1::ERROR_REASON_OUT_OF_MEMORY:
      return absl::StatusCode::kResourceExhausted;
    case v1::ERROR_REASON_DEPENDENCY_FAILED:
      return absl::StatusCode::kAborted;
    case v1::ERROR_REASON_REPEATED_REQUEST:
      return absl::StatusCode::kAlreadyExists;
    case v1::ERROR_REASON_SHUTTING_DOWN:
    case v1::ERROR_REASON_DEVICE_FAILED:
    case v1::ERROR_REASON_STREAM_EXPIRED:
      return absl::StatusCode::kUnavailable;
    case v1::ERROR_REASON_BAD_CREDENTIALS:
      return absl::StatusCode::kUnauthenticated;
    case v1::ERROR_REASON_NOT_AN_OPERATOR:
      return absl::StatusCode::kPermissionDenied;
    default:
      return absl::StatusCode::kInternal;
  }
}

}  // namespace

double TestServer::Metric(std::string_view name, const std::vector<std::string>& labels) const {
  const absl::StatusOr<double> value = process_->Metric(name, labels);
  if (!value.ok()) throw std::runtime_error(value.status().ToString());
  return *value;
}

std::string TestServer::InUse() const {
  std::string text;
  for (const char* gauge : {"gemmd_queued_requests", "gemmd_queued_bytes", "gemmd_buffers",
                            "gemmd_resident_bytes", "gemmd_shared_bytes"}) {
    if (const double value = Metric(gauge); value != 0) {
      absl::StrAppend(&text, gauge, "=", static_cast<int64_t>(value), " ");
    }
  }
  return text;
}

void TestServer::DeleteAllBuffers() const {
  for (bool more = true; more;) {
    const v1::ListBuffersResponse page = Call(v1::ListBuffersRequest());
    for (const v1::Buffer& buffer : page.buffers()) {
      // It may be on its way out already, with its lease or its client.
      Try(Parse<v1::DeleteBufferRequest>(absl::Substitute("buffer {id: '$0'}", buffer.id())));
    }
    more = !page.next_page_token().empty();
  }
}

bool TestServer::AwaitQueued(int count) const {
  return Eventually([&] { return Metric("gemmd_queued_requests") == count; });
}

void ServerTest::SetUp() {
  std::unique_ptr<TestServer>& shared = SharedServers()[GetParam()];
  if (shared && shared->running()) return;
  auto process = ServerProcess::Start(GetParam());
  const char* require_gpu = std::getenv("GEMMD_REQUIRE_GPU");
  if (ServerProcess::IsNoGpu(process.status()) &&
      (require_gpu == nullptr || std::string_view(require_gpu) != "1")) {
    GTEST_SKIP() << "no GPU";
  }
  ASSERT_TRUE(process.ok()) << process.status();
  ASSERT_EQ((*process)->backend(), GetParam());
  shared = std::make_unique<TestServer>(*std::move(process));
}

void ServerTest::TearDown() {
  for (const TestServer* used : used_) {
    // A server that has just failed takes a moment to exit.
    ASSERT_FALSE(used->process().Wait(absl::Milliseconds(HasFailure() ? 300 : 0)))
        << "the server died:\n"
        << used->process().Log();
    used->DeleteAllBuffers();
    EXPECT_TRUE(Eventually([&] { return used->InUse().empty(); })) << "leaked " << used->InUse();
  }
}

const TestServer& ServerTest::server(const std::vector<std::string>& flags) {
  std::unique_ptr<TestServer>& shared =
      SharedServers()[absl::StrCat(GetParam(), absl::StrJoin(flags, ""))];
  if (std::ranges::count(used_, shared.get()) == 0) {
    if (!shared || !shared->running()) shared = StartServer(flags);
    used_.push_back(shared.get());
  }
  return *shared;
}

const TestServer& ServerTest::holding_server() {
  return server({absl::StrCat("--max_batch_delay=", absl::FormatDuration(kHold))});
}

std::unique_ptr<TestServer> ServerTest::StartServer(const std::vector<std::string>& flags,
                                                    const ClientSetup& setup,
                                                    const std::vector<std::string>& command) const {
  auto process = ServerProcess::Start(GetParam(), flags, command);
  if (!process.ok()) throw std::runtime_error(process.status().ToString());
  auto started = std::make_unique<TestServer>(*std::move(process), setup);
  started->Call(v1::GetServerInfoRequest());  // Connects, so that no timed call has to.
  return started;
}

std::string ServerTest::StartFailure(const std::vector<std::string>& flags) const {
  const auto process = ServerProcess::Start(GetParam(), flags);
  return process.ok() ? "it started" : std::string(process.status().message());
}

void ServerTest::Case(std::string_view name, const std::function<void()>& body) {
  if (failed_cases_ >= kMaxFailedCases) return;
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int failures_before = result.total_part_count();
  SCOPED_TRACE(name);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  if (result.total_part_count() > failures_before) ++failed_cases_;
}

void ServerTest::Check(const GemmCase& gemm) {
  Case("product", [&] { EXPECT_TRUE(Right(Product(server(), gemm, rng_).Run())); });
}

void ServerTest::CheckArray(const std::vector<GemmCase>& gemms) {
  Case("list of products", [&] {
    std::vector<Product> products;
    products.reserve(gemms.size());
    for (const GemmCase& gemm : gemms) products.emplace_back(server(), gemm, rng_);
    EXPECT_TRUE(Right(RunArray(server(), products)));
  });
}

testing::AssertionResult Refused(const Outcome& outcome, v1::ErrorReason reason,
                                 std::string_view field, const std::vector<std::string>& words) {
  const auto said = [&](const std::string& word) {
    return absl::StrContains(outcome.message, word);
  };
  if (outcome.code == CodeFor(reason) && outcome.reason == reason &&
      outcome.message.starts_with(field) && std::ranges::all_of(words, said)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "got " << outcome.ToString() << "; want " << v1::ErrorReason_Name(reason)
         << " starting with \"" << field << "\" and holding [" << absl::StrJoin(words, ", ") << "]";
}

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Seconds(10);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

}  // namespace gemmd::test
