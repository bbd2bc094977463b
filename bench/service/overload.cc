// service/overload: how many calls finish in time when three times too many are offered.
#include <algorithm>
#include <cstdio>
#include <future>

#include "bench/service/cases.h"
#include "bench/service/timing.h"
#include "client/cpp/transport/channel.h"
#include "client/load/products.h"
#include "gemmd/v1/service.grpc.pb.h"

namespace gemmd::bench {
namespace {

using load::Measurement;
using load::Mode;
using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kDeadline(100);
constexpr Seconds kRound(2);
constexpr int kRounds = 2;
constexpr int kClients = 4;
// Writes to one buffer are ordered, so results take turns over several.
constexpr int kResults = 8;

// Makes unary calls with the plain stub. Our clients would send refused calls again, and so offer
// more than the schedule says.
class OnceCaller final : public load::Caller {
 public:
  OnceCaller(const std::string& address, std::vector<v1::GemmRequest> requests)
      : stub_(client::Dial(address)), requests_(std::move(requests)) {}

  load::Verdict Call(int64_t call) override {
    std::promise<load::Verdict> verdict;
    Start(call, [&](const load::Verdict& ended) { verdict.set_value(ended); });
    return verdict.get_future().get();
  }

  void Start(int64_t call, std::function<void(const load::Verdict&)> done) override {
    const auto state = std::make_shared<std::pair<grpc::ClientContext, v1::GemmResponse>>();
    state->first.set_deadline(std::chrono::system_clock::now() + kDeadline);
    stub_.async()->Gemm(
        &state->first, &requests_[call % requests_.size()], &state->second,
        [state, done = std::move(done)](const grpc::Status& status) {
          if (status.ok()) return done({});
          done({Error(static_cast<ErrorCode>(status.error_code()), status.error_message())});
        });
  }

 private:
  v1::GemmService::Stub stub_;
  const std::vector<v1::GemmRequest> requests_;
};

double InTimePerSecond(Measurement measured) {
  const auto in_time = std::ranges::upper_bound(measured.latencies, Seconds(kDeadline).count()) -
                       measured.latencies.begin();
  const int64_t refused = measured.failures[ErrorCode::kResourceExhausted];
  const int64_t expired = measured.failures[ErrorCode::kDeadlineExceeded];
  Require(measured.failures.size() == 2, "some calls failed for another reason than overload");
  Require(measured.skipped == 0, "the load fell behind its schedule");
  std::fprintf(stderr, "  %td in time, %ld refused, %ld expired; median %.1f ms\n", in_time,
               refused, expired, measured.Latency(0.5) * 1e3);
  return static_cast<double>(in_time) / measured.seconds;
}

}  // namespace

void Overload(BenchFixture& fixture, const Reporter& report) {
  const load::Workload& workload = fixture.workload("large");
  Client client(fixture.options());
  const Buffer a = client.Put(workload.a(0));
  const Buffer b = client.Put(workload.b());
  std::vector<Buffer> results;
  std::vector<v1::GemmRequest> requests(kResults);
  for (v1::GemmRequest& request : requests) {
    const Matrix shape = {DataType::kBF16, workload.shape().m, workload.shape().n};
    results.push_back(client.CreateBuffer({.description = shape}));
    request.mutable_a()->mutable_buffer()->set_id(a.ref.id);
    request.mutable_b()->mutable_buffer()->set_id(b.ref.id);
    request.mutable_output()->mutable_buffer()->set_id(results.back().ref.id);
  }
  load::Callers callers;
  for (int i = 0; i < kClients; ++i) {
    std::ranges::rotate(requests, requests.begin() + kResults / kClients);
    callers.push_back(std::make_unique<OnceCaller>(fixture.server().address(), requests));
    callers.back()->Call(0);  // Connects.
  }

  const load::ProductLoad closed_loop(workload, load::Residence::kAll, 2, fixture.options());
  const auto peak = [&] {
    const Measurement measured = closed_loop.Run({Mode::kPipelined, 16, 0, kRound});
    Require(measured.failures.empty(), measured.first_failure);
    return measured.per_second();
  };
  const load::Plan flood = {Mode::kFixedRate, 1 << 16, 3 * peak(), kRound};
  const Pair rate =
      Interleave(kRounds, [&] { return InTimePerSecond(Drive(callers, flood)); }, peak);

  for (const Buffer& result : results) {
    Require(workload.IsProduct(0, client.Fetch(result.matrix).bytes().As<std::byte>()),
            "a result is wrong");
  }
  report.HigherIsBetter({fixture.Label("large") + ", resident, at 3x the peak", "gemmd's own peak",
                         rate.ours, rate.baseline, "1/s", 0.9});
}

}  // namespace gemmd::bench
