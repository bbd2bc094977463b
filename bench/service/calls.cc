// The cases that make many calls, through the load engine.
#include <algorithm>
#include <cstdio>
#include <future>
#include <thread>

#include <grpcpp/create_channel.h>

#include "bench/service/cases.h"
#include "bench/service/in_process.h"
#include "bench/service/timing.h"
#include "client/load/products.h"
#include "gemmd/v1/service.grpc.pb.h"
#include "tests/serving/certificates.h"
#include "tests/serving/scratch_folder.h"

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
constexpr Plan kOneCaller = {Mode::kBlocking, 1, 0, kRound / 2};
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
      : Ours(fixture, name, clients, plan, fixture.options()) {}
  Ours(BenchFixture& fixture, const std::string& name, int clients, const Plan& plan,
       const ClientOptions& options)
      : plan_(plan), load_(fixture.workload(name), ResidenceOf(name), clients, options) {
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
    if (name == "huge" || name == "giant") return Residence::kAll;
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

// Blocking calls from a generated stub on a channel with gRPC's default settings.
class StubCaller final : public load::Caller {
 public:
  // With an id, B is that buffer.
  StubCaller(const std::string& address, const load::Workload& workload, const std::string& b_id)
      : workload_(workload),
        stub_(grpc::CreateChannel(address, grpc::InsecureChannelCredentials())) {
    if (b_id.empty()) {
      Fill(workload.b(), *request_.mutable_b());
    } else {
      request_.mutable_b()->mutable_buffer()->set_id(b_id);
    }
    Fill(workload.a(0), *request_.mutable_a());
  }

  load::Verdict Call(int64_t /*call*/) override {
    grpc::ClientContext context;
    v1::GemmResponse response;
    const grpc::Status status = stub_.Gemm(&context, request_, &response);
    if (!status.ok())
      return {Error(static_cast<ErrorCode>(status.error_code()), status.error_message())};
    const std::string d(response.d().data());
    return {.wrong = !workload_.IsProduct(0, std::as_bytes(std::span(d)))};
  }
  void Start(int64_t call, std::function<void(const load::Verdict&)> done) override {
    done(Call(call));
  }

 private:
  static void Fill(const Matrix& from, v1::Matrix& to) {
    to.set_type(v1::DATA_TYPE_BF16);
    to.set_rows(from.rows);
    to.set_cols(from.cols);
    const std::span<const char> bytes = from.bytes().As<char>();
    to.set_data(std::string_view(bytes.data(), bytes.size()));
  }

  const load::Workload& workload_;
  v1::GemmService::Stub stub_;
  v1::GemmRequest request_;
};

}  // namespace

void Latency(BenchFixture& fixture, const Reporter& report) {
  for (const std::string name : {"tiny", "rows"}) {
    Ours ours(fixture, name, 1, kOneCaller);
    const Echoes echoes(fixture, name, 1, kOneCaller);
    const Pair median = Interleave(
        2 * kRounds, [&] { return ours.Run().Latency(0.5); },
        [&] { return echoes.Run().Latency(0.5); });
    report.LowerIsBetter(
        {fixture.Label(name), "echo", median.ours * 1e6, median.baseline * 1e6, "us", 3});
  }
}

void StubLatency(BenchFixture& fixture, const Reporter& report) {
  Client client(fixture.options());
  for (const std::string name : {"tiny", "rows"}) {
    const load::Workload& workload = fixture.workload(name);
    const Buffer weights = name == "rows" ? client.Put(workload.b()) : Buffer{};
    load::Callers stub;
    stub.push_back(
        std::make_unique<StubCaller>(fixture.server().address(), workload, weights.ref.id));
    Checked(Drive(stub, WarmUp(kOneCaller)));
    const Echoes echoes(fixture, name, 1, kOneCaller);
    const Pair median = Interleave(
        2 * kRounds, [&] { return Checked(Drive(stub, kOneCaller)).Latency(0.5); },
        [&] { return echoes.Run().Latency(0.5); });
    report.LowerIsBetter(
        {fixture.Label(name), "echo", median.ours * 1e6, median.baseline * 1e6, "us", 1.2});
  }
}

// This has no target. It says what encryption costs.
void Tls(BenchFixture& fixture, const Reporter& report) {
  const test::ScratchFolder folder;
  const test::Identity authority = test::NewAuthority("bench");
  const test::Identity identity = test::Issue(authority, "server", "IP:127.0.0.1");
  const auto server = test::ServerProcess::Start(
      "auto", {"--tls_cert=" + folder.Write("cert", identity.certificate),
               "--tls_key=" + folder.Write("key", identity.key)});
  Require(server.ok(), server.status().ToString());
  const ClientOptions options = {.address = (*server)->address(),
                                 .tls_ca = folder.Write("ca", authority.certificate)};
  for (const std::string name : {"tiny", "large"}) {
    Ours encrypted(fixture, name, 1, kOneCaller, options);
    Ours plain(fixture, name, 1, kOneCaller);
    const Pair median = Interleave(
        2 * kRounds, [&] { return encrypted.Run().Latency(0.5); },
        [&] { return plain.Run().Latency(0.5); });
    report.LowerIsBetter(
        {fixture.Label(name), "gemmd without TLS", median.ours * 1e6, median.baseline * 1e6, "us"});
  }
}

void Neighbour(BenchFixture& fixture, const Reporter& report) {
  constexpr Seconds kTogether(2);
  Ours small(fixture, "tiny", 1, {Mode::kBlocking, 1, 0, kTogether});
  Ours large(fixture, "giant", 1, {Mode::kPipelined, 4, 0, kTogether});
  std::vector<double> tails;
  const auto beside = [&] {
    auto tail = std::async(std::launch::async, [&] { return small.Run().Latency(0.99); });
    const double rate = large.Run().per_second();
    tails.push_back(tail.get());
    return rate;
  };
  const auto alone = [&] {
    std::this_thread::sleep_for(Seconds(1.1));  // Until the server has given up its reserve.
    return large.Run().per_second();
  };
  const Pair rate = Interleave(2, beside, alone);
  Require(large.load().CountWrongResidentResults() == 0, "a resident result is wrong");
  report.LowerIsBetter(
      {fixture.Label("tiny") + ", p99", "the limit", Median(tails) * 1e3, 1, "ms", 1});
  report.HigherIsBetter({fixture.Label("giant") + ", beside it", "the same, alone", rate.ours,
                         rate.baseline, "1/s", 0.9});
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
