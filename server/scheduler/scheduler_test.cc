#include "server/scheduler/scheduler.h"

#include <map>
#include <string>

#include <gtest/gtest.h>

#include "server/base/errors.h"
#include "tests/support/manual_clock.h"

namespace gemmd::server {
namespace {

using absl::StatusCode;

constexpr Speeds kSpeeds = {1, 1, 1, 1, 1, 1};

Job JobFor(Dataflow flow) { return {std::make_shared<Program>(std::move(flow), kSpeeds)}; }

// Jobs are single letters. Lanes hold each run until the test opens the gate.
class SchedulerTest : public testing::Test {
 protected:
  ~SchedulerTest() override {
    OpenGate();
    scheduler_.reset();
  }

  void Start(int lanes, Scheduler::Options options = {}) {
    std::vector<std::unique_ptr<Lane>> all(lanes);
    for (auto& lane : all) lane = std::make_unique<GatedLane>(*this);
    options.spin = absl::ZeroDuration();
    scheduler_.emplace(compiler_, kSpeeds, std::move(all), clock_, std::move(options));
  }

  // A short job that merges with others like it.
  static Job Mergeable(bool reproducible = false) {
    Dataflow flow = {.reproducible = reproducible};
    const Layout layout = Layout::RowMajor(DataType::kF32, 2, 2);
    const View from = flow.AddTemporary(layout);
    flow.steps.push_back({ops::Convert<View>{{from}, flow.AddTemporary(layout)}});
    return JobFor(std::move(flow));
  }

  static Slot Range(bool writes, int64_t base = 0) {
    return {.bytes = 8,
            .buffer = 0,
            .base = base,
            .input = writes ? 0 : Slot::kNone,
            .result = writes ? Slot::kNone : 0};
  }
  Job Touching(std::vector<Slot> ranges) const {
    Job job = JobFor({std::move(ranges)});
    job.bindings.buffers = {memory_};
    return job;
  }
  Job Touching(bool writes) const { return Touching(std::vector{Range(writes)}); }

  Job Named(char name, Job job) {
    if (!job.program) job.program = JobFor({}).program;
    job.listener = std::make_unique<Listener>(*this, name);
    return job;
  }
  Scheduler::Ticket Submit(char name, Job job) {
    job = Named(name, std::move(job));
    return scheduler_->Submit({&job, 1}).front();
  }

  // Keeps a lane busy until the gate opens.
  Scheduler::Ticket Occupy(char name, Job job = {}) {
    const int before = Holds();
    Scheduler::Ticket ticket = Submit(name, std::move(job));
    Await([&] { return holds_ > before; });
    return ticket;
  }

  // Lets the one run that is held end, after `time`, and waits until the next is held.
  void Pass(absl::Duration time) {
    clock_.AdvanceTime(time);
    const int before = Holds();
    {
      const absl::MutexLock lock(mutex_);
      passed_ = before;
    }
    Await([&] { return holds_ > before; });
  }

  // Moves the clock as a server would see it, with a look at the lanes each second.
  absl::Status HealthAfter(int seconds) {
    for (int i = 0; i < seconds; ++i) {
      scheduler_->Health().IgnoreError();
      clock_.AdvanceTime(absl::Seconds(1));
    }
    return scheduler_->Health();
  }

  static Job Of(const char* tenant, double seconds) {
    return {.bindings = {.tenant = tenant}, .cost = {.seconds = seconds}};
  }

  void OpenGate() {
    const absl::MutexLock lock(mutex_);
    open_ = true;
  }

  Outcome OutcomeOf(char name) {
    Await([&] { return outcomes_.contains(name); });
    const absl::MutexLock lock(mutex_);
    return outcomes_[name];
  }

  // The jobs that have started, in order.
  std::string Started() {
    const absl::MutexLock lock(mutex_);
    return started_;
  }

  test::ManualClock clock_;
  int64_t most_members_ = 100;           // A larger batch runs out of memory.
  double step_seconds_ = 0;              // What lanes announce before they are held.
  absl::Status device_;                  // What runs end with.
  std::atomic<std::thread::id> thread_;  // Of the latest run.
  std::optional<Scheduler> scheduler_;

 private:
  struct PlainCompiler final : Compiler {
    absl::StatusOr<std::shared_ptr<const Executable>> Compile(Dataflow flow, Interrupt) override {
      return std::make_shared<Executable>(std::move(flow), [](const Step&, size_t) { return ""; });
    }
  };

  struct GatedLane final : Lane {
    explicit GatedLane(SchedulerTest& owner) : test(owner) {}
    absl::StatusOr<RunReport> Run(const Executable& executable, Bindings&,
                                  Checkpoint checkpoint) override {
      const Dataflow& program = executable.plan();
      test.thread_ = std::this_thread::get_id();
      ABSL_RETURN_IF_ERROR(checkpoint(test.step_seconds_));
      test.Hold();
      ABSL_RETURN_IF_ERROR(checkpoint(0));
      ABSL_RETURN_IF_ERROR(test.device_);
      if (!program.steps.empty() &&
          std::get<ops::Convert<View>>(program.steps[0].op).output.batch > test.most_members_) {
        return Error(Reason::kOutOfMemory, "no room");
      }
      return RunReport();
    }
    SchedulerTest& test;
  };

  struct Listener final : JobListener {
    Listener(SchedulerTest& owner, char job) : test(owner), name(job) {}
    absl::Status BeforeRun(Job&) override {
      const absl::MutexLock lock(test.mutex_);
      test.started_ += name;
      return absl::OkStatus();
    }
    void Done(const Outcome& outcome, Job&) override {
      const absl::MutexLock lock(test.mutex_);
      EXPECT_TRUE(test.outcomes_.emplace(name, outcome).second) << name << " ended twice";
    }
    SchedulerTest& test;
    char name;
  };

  // The timeout only turns a hang into a failure.
  template <typename F>
  void Await(const F& condition) {
    const absl::MutexLock lock(mutex_);
    EXPECT_TRUE(mutex_.AwaitWithTimeout(absl::Condition(&condition), absl::Seconds(20)));
  }

  void Hold() {
    mutex_.lock();
    const int number = ++holds_;
    mutex_.unlock();
    Await([&] { return open_ || passed_ >= number; });
  }

  int Holds() {
    const absl::MutexLock lock(mutex_);
    return holds_;
  }

  const std::shared_ptr<Memory> memory_ = std::make_shared<Memory>(nullptr, 8, false);
  PlainCompiler compiler_;
  absl::Mutex mutex_;
  bool open_ = false;
  int holds_ = 0;
  int passed_ = 0;
  std::string started_;
  std::map<char, Outcome> outcomes_;
};

TEST_F(SchedulerTest, MergesWhatWaitsExceptReproducibleJobs) {
  Start(1);
  Occupy('x');
  Submit('a', Mergeable());
  Submit('r', Mergeable(/*reproducible=*/true));
  Submit('b', Mergeable());
  OpenGate();
  EXPECT_EQ(OutcomeOf('a').batch_size, 2);
  EXPECT_EQ(OutcomeOf('r').batch_size, 1);
  EXPECT_EQ(Started(), "xabr");
}

TEST_F(SchedulerTest, ExpiredAndCancelledJobsLeaveAtOnceAndTheirBatchMatesRun) {
  Start(1);
  Occupy('x');
  Job late = Mergeable();
  late.deadline = clock_.TimeNow() + absl::Seconds(1);
  Submit('l', std::move(late));
  Submit('a', Mergeable());
  scheduler_->Cancel(Submit('c', Mergeable()));
  clock_.AdvanceTime(absl::Seconds(1));
  EXPECT_EQ(OutcomeOf('l').status.code(), StatusCode::kDeadlineExceeded);
  EXPECT_EQ(OutcomeOf('c').status.code(), StatusCode::kCancelled);
  OpenGate();
  EXPECT_EQ(OutcomeOf('a').queued, absl::Seconds(1));
  EXPECT_EQ(Started(), "xa");
}

TEST_F(SchedulerTest, HoldsTheOldestJobForTheBatchDelay) {
  Start(1, {.batch_delay = absl::Seconds(3)});
  OpenGate();
  Submit('a', Mergeable());
  clock_.AdvanceTime(absl::Seconds(2));
  Submit('b', Mergeable());
  clock_.AdvanceTime(absl::Seconds(1));
  EXPECT_EQ(OutcomeOf('a').queued, absl::Seconds(3));
  EXPECT_EQ(OutcomeOf('b').batch_size, 2);
}

TEST_F(SchedulerTest, RefusesWhatTheQueueCannotHold) {
  Start(1, {.max_jobs = 2});
  Occupy('x');
  const Scheduler::Ticket waiting = Submit('a', {});
  Submit('b', {});
  EXPECT_EQ(ReasonOf(OutcomeOf('b').status), Reason::kOverloaded);
  scheduler_->Cancel(waiting);
  Submit('c', {});
  OpenGate();
  EXPECT_TRUE(OutcomeOf('c').status.ok());
}

TEST_F(SchedulerTest, RetriesABatchThatRunsOutOfMemorySingly) {
  most_members_ = 1;
  Start(1);
  Occupy('x');
  Submit('a', Mergeable());
  Submit('b', Mergeable());
  OpenGate();
  for (const char name : {'a', 'b'}) {
    EXPECT_TRUE(OutcomeOf(name).status.ok());
    EXPECT_EQ(OutcomeOf(name).batch_size, 1);
  }
}

TEST_F(SchedulerTest, RunsAShortCompiledJobOnItsCallersThreadIfNothingIsInItsWay) {
  Start(2);
  const auto program = Touching(/*writes=*/true).program;
  const auto runs_here = [&](char name, double seconds = 0) {
    Job job = Touching(/*writes=*/true);
    job.program = program;
    job.cost.seconds = seconds;
    scheduler_->RunOrSubmit(Named(name, std::move(job)));
    OpenGate();
    EXPECT_TRUE(OutcomeOf(name).status.ok());
    return thread_ == std::this_thread::get_id();
  };
  EXPECT_FALSE(runs_here('a'));
  EXPECT_TRUE(runs_here('b'));
  EXPECT_FALSE(runs_here('L', 1));
}

TEST_F(SchedulerTest, KeepsALaneForShortJobs) {
  Start(2);
  Occupy('L', {.cost = {.seconds = 1}});
  Submit('M', {.cost = {.seconds = 1}});
  Occupy('s');
  EXPECT_EQ(Started(), "Ls");
}

TEST_F(SchedulerTest, ACancelledWriterStillSeparatesTheJobsAroundIt) {
  Start(3);
  Occupy('w', Touching(/*writes=*/true));
  const Scheduler::Ticket middle = Submit('c', Touching(/*writes=*/true));
  Submit('r', Touching(/*writes=*/false));
  scheduler_->Cancel(middle);
  Occupy('u');  // It was admitted after the reader, which would have started first if it could.
  EXPECT_EQ(Started(), "wu");
  OpenGate();
  EXPECT_TRUE(OutcomeOf('r').status.ok());
}

TEST_F(SchedulerTest, JobsThatAreGivenUpBehindALongOneDoNotPileUp) {
  Start(1);
  Occupy('w', Touching(/*writes=*/true));
  const auto give_up = [&](char name, int extents) {
    std::vector<Slot> ranges(extents);
    for (int i = 0; i < extents; ++i) ranges[i] = Range(/*writes=*/false, int64_t{16} * i);
    const Scheduler::Ticket ticket = Submit(name, Touching(std::move(ranges)));
    scheduler_->Cancel(ticket);
    return ticket;
  };
  give_up('a', 65'535);
  EXPECT_FALSE(give_up('b', 1).expired());
  EXPECT_EQ(OutcomeOf('b').status.code(), StatusCode::kCancelled);
  EXPECT_TRUE(give_up('c', 1).expired());
  EXPECT_EQ(ReasonOf(OutcomeOf('c').status), Reason::kOverloaded);

  Submit('o', Of("other", 0));
  OpenGate();
  EXPECT_TRUE(OutcomeOf('o').status.ok());
  Submit('d', Touching(/*writes=*/false));
  EXPECT_TRUE(OutcomeOf('d').status.ok());
}

TEST_F(SchedulerTest, TenantsGetEqualTimeHoweverMuchTheyQueue) {
  Start(1);
  Occupy('x', Of("cyd", 1));
  for (const char name : std::string("ABCD")) Submit(name, Of("ann", 2.9));
  for (const char name : std::string("abcdef")) Submit(name, Of("bob", 1));
  Pass(absl::Seconds(1));
  for (int run = 0; run < 8; ++run) Pass(absl::Seconds(Started().back() < 'a' ? 2.9 : 1));
  EXPECT_EQ(Started(), "xAabcBdefC");
}

TEST_F(SchedulerTest, ATenantPaysForTheTimeThatItReallyTook) {
  Start(1);
  Occupy('A', Of("ann", 1));
  Submit('B', Of("ann", 1));
  for (const char name : std::string("abcd")) Submit(name, Of("bob", 1));
  Pass(absl::Seconds(2.5));
  for (int run = 0; run < 3; ++run) Pass(absl::Seconds(1));
  EXPECT_EQ(Started(), "AabcB");
}

TEST_F(SchedulerTest, AnIdleTenantSavesUpNoCredit) {
  Start(1);
  Occupy('A', Of("ann", 1));
  for (const char name : std::string("BCDEF")) Submit(name, Of("ann", 1));
  for (int run = 0; run < 3; ++run) Pass(absl::Seconds(1));
  for (const char name : std::string("abc")) Submit(name, Of("bob", 1.1));
  Pass(absl::Seconds(1));
  Pass(absl::Seconds(1.1));
  EXPECT_EQ(Started(), "ABCDaE");
}

TEST_F(SchedulerTest, MergesTheJobsOfDifferentTenants) {
  Start(1);
  Occupy('x');
  Job bobs = Mergeable();
  bobs.bindings.tenant = "bob";
  Submit('a', Mergeable());
  Submit('b', std::move(bobs));
  OpenGate();
  EXPECT_EQ(OutcomeOf('b').batch_size, 2);
}

TEST_F(SchedulerTest, OneTenantsMarathonsLeaveALaneForAnother) {
  Start(4, {.many_tenants = true});
  Occupy('A', Of("ann", 10));
  Occupy('B', Of("ann", 10));
  Submit('C', Of("ann", 10));
  Occupy('b', Of("bob", 10));
  EXPECT_EQ(Started(), "ABb");
  OpenGate();
  EXPECT_TRUE(OutcomeOf('C').status.ok());
}

TEST_F(SchedulerTest, RefusesAJobThatWouldWaitOutItsDeadline) {
  Start(1);
  Occupy('x', Of("ann", 1));
  for (const char name : std::string("yab")) Submit(name, Of("ann", 1));
  Pass(absl::Seconds(2));  // So these take twice their estimate, and a third would end in 6 s.
  const auto submit = [&](char name, const char* tenant, double seconds) {
    Job job = Of(tenant, 1);
    job.deadline = clock_.TimeNow() + absl::Seconds(seconds);
    Submit(name, std::move(job));
  };
  submit('r', "ann", 7.9);
  submit('c', "ann", 8.1);
  submit('d', "bob", 1);  // It is first in its own line.
  const absl::Status refusal = OutcomeOf('r').status;
  EXPECT_EQ(ReasonOf(refusal), Reason::kOverloaded);
  EXPECT_LT(absl::AbsDuration(RetryDelayOf(refusal).value() - absl::Seconds(2)),
            absl::Milliseconds(1));
  OpenGate();
  EXPECT_TRUE(OutcomeOf('c').status.ok());
  EXPECT_TRUE(OutcomeOf('d').status.ok());
}

TEST_F(SchedulerTest, CancellingStopsALongRunUnlessItUpdatesInPlace) {
  Start(3);
  Job update = Touching(std::vector{Range(/*writes=*/true), Range(/*writes=*/false)});
  update.cost.seconds = 1;
  scheduler_->Cancel(Occupy('u', std::move(update)));
  scheduler_->Cancel(Occupy('c', Of("ann", 1)));
  OpenGate();
  EXPECT_TRUE(OutcomeOf('u').status.ok());
  EXPECT_EQ(OutcomeOf('c').status.code(), StatusCode::kCancelled);
}

TEST_F(SchedulerTest, ADeadDeviceFailsWaitingAndLaterJobs) {
  device_ = Error(Reason::kDeviceFailed, "an illegal address");
  Start(1);
  Occupy('x', Touching(/*writes=*/true));
  Submit('w', {});
  Submit('b', Touching(/*writes=*/true));
  OpenGate();
  for (const char name : std::string("xwb")) EXPECT_EQ(OutcomeOf(name).status, device_);
  Submit('l', {});
  EXPECT_EQ(OutcomeOf('l').status, device_);
  EXPECT_EQ(scheduler_->Health(), device_);
  EXPECT_EQ(Started(), "x");
}

TEST_F(SchedulerTest, ALaneHangsOnceItIsSilentForTheTimeout) {
  Start(1, {.hang_timeout = absl::Seconds(10)});
  EXPECT_TRUE(HealthAfter(100).ok());
  Occupy('x');
  Submit('w', {});
  EXPECT_TRUE(HealthAfter(10).ok());
  EXPECT_EQ(ReasonOf(HealthAfter(1)), Reason::kDeviceFailed);
  EXPECT_EQ(OutcomeOf('w').status.code(), StatusCode::kUnavailable);
}

TEST_F(SchedulerTest, ALongStepIsNoHangForItsLaneOrForThoseBehindIt) {
  Start(2, {.hang_timeout = absl::Seconds(10)});
  step_seconds_ = 0.5;
  Occupy('L', Of("ann", 0.5));  // First, or the short job could take its lane.
  step_seconds_ = 0;
  Occupy('s');
  EXPECT_TRUE(HealthAfter(110).ok());
  EXPECT_FALSE(HealthAfter(1).ok());
}

TEST_F(SchedulerTest, AJumpOfTheClockIsNoHang) {
  Start(1, {.hang_timeout = absl::Seconds(10)});
  Occupy('x');
  EXPECT_TRUE(HealthAfter(1).ok());
  clock_.AdvanceTime(absl::Hours(1));
  EXPECT_TRUE(HealthAfter(10).ok());
}

}  // namespace
}  // namespace gemmd::server
