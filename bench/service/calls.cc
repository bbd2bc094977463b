// The cases that make many calls, through the load engine.
#include <algorithm>
#include <cstdio>
#include <future>

#include "bench/service/cases.h"
#include "bench/service/in_process.h"
#include "bench/service/timing.h"
#include "client/load/products.h"

namespace gemmd::bench {
namespace {

using load::Measurement;
using load::Mode;
using load::Plan;
using load::ProductLoad;
using load::Residence;
using Seconds = std::chrono::duration<double>;

constexpr int kRounds = 4;
constexpr Seconds kRound(0.3);
constexpr Seconds kWarmUp(0.15);
constexpr int kClients = 8;
// The client fills a message with this many tiny products, or rows.
constexpr int kPerMessage = 16;
constexpr int kMessagesInFlight = 8;
constexpr Plan kPipelined = {Mode::kPipelined, kPerMessage* kMessagesInFlight, 0, kRound};

Measurement Checked(Measurement measured) {
  Require(measured.failures.empty(), measured.first_failure);
  Require(measured.wrong == 0, "some answers were wrong");
  return measured;
}

Plan WarmUp(Plan plan) {
  plan.duration = kWarmUp;
  return plan;
}

// A workload against gemmd, warmed up. It says where the server's time went when it is done.
class Ours {
 public:
  Ours(BenchFixture& fixture, const std::string& name, int clients, const Plan& plan)
      : plan_(plan), load_(fixture.workload(name), ResidenceOf(name), clients, fixture.options()) {
    last_ = Checked(load_.Run(WarmUp(plan)));
  }
  ~Ours() {
    const auto calls = static_cast<double>(last_.latencies.size());
    std::fprintf(stderr,
                 "  server: %.0f us queued, %.0f in, %.0f computing, %.0f out; batches of %.1f\n",
                 last_.queue_seconds / calls * 1e6, last_.copy_in_seconds / calls * 1e6,
                 last_.compute_seconds / calls * 1e6, last_.copy_out_seconds / calls * 1e6,
                 last_.batch_sizes / calls);
  }

  const Measurement& Run() { return last_ = Checked(load_.Run(plan_)); }
  const ProductLoad& load() const { return load_; }

 private:
  static Residence ResidenceOf(const std::string& name) {
    if (name == "huge") return Residence::kAll;
    return name == "rows" ? Residence::kWeights : Residence::kNone;
  }

  const Plan plan_;
  const ProductLoad load_;
  Measurement last_;
};

// Calls that move the bytes of a workload's, warmed up.
class Echoes {
 public:
  Echoes(BenchFixture& fixture, const std::string& name, int clients, const Plan& plan)
      : plan_(plan) {
    const load::Workload& workload = fixture.workload(name);
    const int64_t b_bytes = name == "rows" ? 0 : workload.b().bytes().size();
    callers_ = fixture.echo().Connect(
        clients, {workload.a(0).bytes().size() + b_bytes, workload.result_bytes(), kPerMessage});
    Checked(Drive(callers_, WarmUp(plan)));
  }

  Measurement Run() const { return Checked(Drive(callers_, plan_)); }

 private:
  const Plan plan_;
  load::Callers callers_;
};

}  // namespace

void Latency(BenchFixture& fixture, const Reporter& report) {
  const Plan plan = {Mode::kBlocking, 1, 0, kRound / 2};
  for (const std::string name : {"tiny", "rows"}) {
    Ours ours(fixture, name, 1, plan);
    const Echoes echoes(fixture, name, 1, plan);
    const Pair median = Interleave(
        2 * kRounds, [&] { return ours.Run().Latency(0.5); },
        [&] { return echoes.Run().Latency(0.5); });
    report.LowerIsBetter(
        {fixture.Label(name), "echo", median.ours * 1e6, median.baseline * 1e6, "us", 3});
  }
}

void Unary(BenchFixture& fixture, const Reporter& report) {
  const Plan plan = {Mode::kBlocking, 64 / kClients, 0, kRound};
  Ours ours(fixture, "tiny", kClients, plan);
  const Echoes echoes(fixture, "tiny", kClients, plan);
  const Pair rate = Interleave(
      kRounds, [&] { return ours.Run().per_second(); }, [&] { return echoes.Run().per_second(); });
  report.HigherIsBetter({fixture.Label("tiny"), "echo", rate.ours, rate.baseline, "1/s", 0.8});
}

void Streams(BenchFixture& fixture, const Reporter& report) {
  for (const std::string name : {"tiny", "rows"}) {
    Ours ours(fixture, name, kClients, kPipelined);
    const Echoes echoes(fixture, name, kClients, {Mode::kPipelined, kMessagesInFlight, 0, kRound});
    const Pair rate = Interleave(
        kRounds, [&] { return ours.Run().per_second(); },
        [&] { return echoes.Run().per_second() * kPerMessage; });
    report.HigherIsBetter({fixture.Label(name), "echo", rate.ours, rate.baseline, "1/s", 0.75});
  }
}

void Merging(BenchFixture& fixture, const Reporter& report) {
  fixture.RequireGpu();
  InProcess local(fixture.workload("rows"));
  Ours ours(fixture, "rows", kClients, kPipelined);
  const Pair rate = Interleave(
      kRounds, [&] { return ours.Run().per_second(); },
      [&] { return 1 / local.SecondsPerResidentProduct(2000); });
  report.HigherIsBetter({fixture.Label("rows"), "cuBLASLt in-process, a row at a time", rate.ours,
                         rate.baseline, "1/s", 7});
}

void Resident(BenchFixture& fixture, const Reporter& report) {
  fixture.RequireGpu();
  InProcess local(fixture.workload("huge"));
  Ours ours(fixture, "huge", 1, {Mode::kPipelined, 8, 0, Seconds(0.5)});
  // Both sides run for as long, because the GPU's clock falls as it heats.
  const auto count = static_cast<int>(ours.Run().latencies.size());
  const Pair rate = Interleave(
      kRounds, [&] { return ours.Run().per_second(); },
      [&] { return 1 / local.SecondsPerResidentProduct(count); });
  Require(ours.load().CountWrongResidentResults() == 0, "a resident result is wrong");
  const auto [m, n, k] = fixture.workload("huge").shape();
  const double teraflop = 2e-12 * static_cast<double>(m * n * k);
  report.HigherIsBetter({fixture.Label("huge"), "cuBLASLt in-process", rate.ours * teraflop,
                         rate.baseline * teraflop, "TFLOP/s", 0.97});
}

void HostMemory(BenchFixture& fixture, const Reporter& report) {
  // 1.5 MiB a call, and 6 GiB of them on offer at any time.
  const load::Workload workload({512, 512, 512});
  const ProductLoad flood(workload, Residence::kNone, kClients, fixture.options());
  const Plan plan = {Mode::kPipelined, static_cast<int>(512 / fixture.shrink()), 0, Seconds(1)};
  auto running = std::async(std::launch::async, [&] { return flood.Run(plan); });
  int64_t peak = 0;
  while (running.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout) {
    peak = std::max(peak, fixture.server().RssBytes());
  }
  Measurement measured = running.get();
  measured.failures.erase(ErrorCode::kResourceExhausted);  // Refusing is how it stays in bounds.
  Checked(measured);
  peak = std::max(peak, fixture.server().PeakRssBytes());
  Require(peak > 0, "the server's memory cannot be read here");

  const auto pinned = fixture.server().Metric("gemmd_pinned_bytes");
  Require(pinned.ok(), pinned.status().ToString());
  const ServerLimits limits = Client(fixture.options()).GetServerInfo().limits;
  const double bound = *pinned + static_cast<double>(limits.max_queued_bytes) + 0x1p30;
  report.LowerIsBetter({"peak resident set, flooded with 512x512x512",
                        "pinned pools + max_queued_bytes + 1 GiB",
                        static_cast<double>(peak) / 0x1p20, bound / 0x1p20, "MiB", 1});
}

}  // namespace gemmd::bench
