// Devices that fail, hang or are busy for long.
#include "tests/faulty/faults.h"

#include <csignal>

#include <gmock/gmock.h>

#include "absl/time/clock.h"
#include "tests/serving/counter.h"
#include "tests/serving/requests.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

constexpr v1::ErrorReason kDeviceFailed = v1::ERROR_REASON_DEVICE_FAILED;

class FaultTest : public ServerTest {
 protected:
  // With one lane, so that calls run in the order sent.
  void StartFaulty(std::vector<std::string> flags = {}) {
    flags.emplace_back("--lanes=1");
    own_ = StartServer(flags, {}, {ServerProcess::Path("gemmd-faulty")});
  }

  // Returns once the call is in the queue.
  Pending<v1::GemmResponse> Queue(int alpha) {
    auto call = own_->Start(OneByOne(alpha));
    EXPECT_TRUE(own_->AwaitQueued(++queued_));
    return call;
  }

  void ExpectToGiveUp(Stream& stream, const char* cause) {
    const absl::Time failed = absl::Now();
    EXPECT_TRUE(Eventually([&] { return HealthOf(*own_) == 2; }));
    EXPECT_LT(absl::Now() - failed, absl::Seconds(1));
    for (const char* path : {"/healthz", "/readyz"}) {
      EXPECT_EQ(own_->process().HttpGet(path).value_or(HttpResponse()).status, 503) << path;
    }
    EXPECT_TRUE(Refused(own_->Try(v1::GetServerInfoRequest()), kDeviceFailed));
    EXPECT_TRUE(Refused(EndOf(stream), kDeviceFailed));
    EXPECT_EQ(own_->process().Wait(absl::Seconds(10)), 1);
    EXPECT_THAT(own_->process().Log(), HasSubstr(cause));
  }

  // A second or more of products, and then `last`.
  v1::ExecuteRequest LongProgram(const Client& client, const v1::GemmRequest& last) const {
    const int64_t side = GetParam() == std::string_view("cuda") ? 4096 : 400;
    const std::string zeros =
        absl::Substitute("{type: DATA_TYPE_F32 rows: $0 cols: $0 buffer {id: '$1'}}", side,
                         client.Call(NewBuffer(4 * side * side)).buffer().id());
    v1::ExecuteRequest program;
    for (int i = 0; i < 700; ++i) {
      MergeText(absl::Substitute("gemm {a $0 b $0 output {name: '$1'}}", zeros, i),
                *program.add_ops());
    }
    *program.add_ops()->mutable_gemm() = last;
    return program;
  }

  std::unique_ptr<TestServer> own_;
  int queued_ = 0;
};
GEMMD_SERVER_SUITE(FaultTest);

TEST_P(FaultTest, AnIllegalAddressEndsTheServer) {
  StartFaulty();
  const auto stream = own_->OpenStream();
  ASSERT_TRUE(Works(*stream));
  auto before = Queue(kHoldForTwoSeconds);
  auto culprit = Queue(kIllegalAddress);
  auto waiting = Queue(1);
  EXPECT_TRUE(before.Wait().ok());
  EXPECT_TRUE(Refused(culprit.Wait(), kDeviceFailed));
  EXPECT_TRUE(Refused(waiting.Wait(), kDeviceFailed));
  ExpectToGiveUp(*stream, "illegal memory access");
}

TEST_P(FaultTest, AHungLaneEndsTheServer) {
  StartFaulty({"--hang_timeout=1s"});
  const auto stream = own_->OpenStream();
  ASSERT_TRUE(Works(*stream));
  auto culprit = Queue(kHang);
  EXPECT_TRUE(Refused(Queue(1).Wait(), kDeviceFailed));
  ExpectToGiveUp(*stream, "hang_timeout");
  EXPECT_EQ(culprit.Wait().code, StatusCode::kUnavailable);
}

TEST_P(FaultTest, SlowPlanningIsNoHangAndCanBeCancelled) {
  StartFaulty({"--hang_timeout=500ms"});
  const absl::Time start = absl::Now();
  Queue(kPlanSlowly).cancel();
  ASSERT_TRUE(own_->AwaitQueued(0));
  EXPECT_LT(absl::Now() - start, absl::Seconds(3)) << "it was planned to the end";
  EXPECT_EQ(own_->Call(OneByOne(kPlanSlowly)).d().values(0), 6 * kPlanSlowly);
  EXPECT_EQ(HealthOf(*own_), 1);
}

TEST_P(FaultTest, ACallThatWaitsOrIsRefusedHasMadeNoBuffer) {
  StartFaulty({"--max_queued_requests=2", "--max_buffers=1"});
  v1::GemmRequest keeping = OneByOne();
  keeping.mutable_output()->mutable_new_buffer();
  auto holder = Queue(kHoldForTwoSeconds);
  auto waiting = own_->Start(keeping);
  ASSERT_TRUE(own_->AwaitQueued(2));
  EXPECT_TRUE(Refused(own_->Try(keeping), v1::ERROR_REASON_OVERLOADED));
  EXPECT_EQ(own_->Metric("gemmd_buffers"), 0);
  EXPECT_TRUE(waiting.Get().d().has_buffer());
}

TEST_P(FaultTest, RunningOutOfMemoryFailsOneCall) {
  StartFaulty();
  EXPECT_TRUE(Refused(own_->Try(OneByOne(kNoMemory)), v1::ERROR_REASON_OUT_OF_MEMORY));
  EXPECT_EQ(own_->Call(OneByOne()).d().values(0), 6);
  EXPECT_EQ(HealthOf(*own_), 1);
  EXPECT_EQ(own_->process().Stop(), 0);
}

TEST_P(FaultTest, CallsThatExpireBehindABusyLaneMakeRoomAndNeverRun) {
  StartFaulty({"--max_queued_requests=5"});
  const Counter counter(*own_);
  auto holder = Queue(kHoldForTwoSeconds);
  std::vector<Pending<v1::GemmResponse>> calls(4);
  for (auto& call : calls) call = own_->Start(counter.Add(1), absl::Milliseconds(50));
  for (auto& call : calls) EXPECT_EQ(call.Wait().code, StatusCode::kDeadlineExceeded);
  absl::SleepFor(absl::Milliseconds(150));
  own_->Call(counter.Add(100));
  holder.Get();
  EXPECT_EQ(counter.Value(), 100);
}

TEST_P(FaultTest, AStuckLaneDoesNotOutlastTheDrainTime) {
  StartFaulty({"--drain_timeout=0"});
  auto stuck = Queue(kHang);
  own_->process().Signal(SIGTERM);
  EXPECT_FALSE(stuck.Wait().ok());
  EXPECT_EQ(own_->process().Wait(absl::Seconds(10)), 0);
}

TEST_P(FaultTest, LongWorkStopsWhenCancelledAndCanBeSentAgain) {
  own_ = StartServer({"--hang_timeout=200ms"});
  const Counter counter(*own_);
  v1::ExecuteRequest program = LongProgram(*own_, counter.Add(7, /*factor=*/0));
  program.mutable_ops()->rbegin()->mutable_gemm()->clear_c();
  program.mutable_options()->set_request_id("once");
  const auto call = own_->Start(program);
  ASSERT_TRUE(own_->AwaitQueued(1));
  absl::SleepFor(absl::Milliseconds(100));
  call.cancel();
  ASSERT_TRUE(own_->AwaitQueued(0));
  EXPECT_EQ(counter.Value(), 0);

  own_->Call(program);  // Far longer than the hang timeout.
  EXPECT_EQ(counter.Value(), 7);
}

TEST_P(FaultTest, AnUpdateInPlaceIsNeverLeftHalfDone) {
  const Counter counter(server());
  v1::ExecuteRequest program = LongProgram(server(), counter.Add(1));
  *program.mutable_ops(0)->mutable_gemm() = counter.Add(10);
  const auto call = server().Start(program);
  ASSERT_TRUE(server().AwaitQueued(1));
  absl::SleepFor(absl::Milliseconds(100));
  call.cancel();
  EXPECT_EQ(counter.Value(), 11);
}

}  // namespace
}  // namespace gemmd::test
