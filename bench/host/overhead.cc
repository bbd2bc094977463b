// What a repeated small Gemm costs the server outside gRPC and CUDA, from the bytes of its request
// to its finished response.
#include <chrono>
#include <cstdlib>
#include <stdexcept>

#include <grpcpp/support/proto_buffer_reader.h>

#include "bench/host/cases.h"
#include "server/backend/cuda/cuda_backend.h"
#include "server/calls/call.h"
#include "server/transport/grpc_wire.h"

namespace {
thread_local int64_t allocations = 0;
}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads)
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  if (void* block = std::malloc(bytes)) return block;
  throw std::bad_alloc();
}
void* operator new[](size_t bytes) { return operator new(bytes); }
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t) noexcept { std::free(block); }
void operator delete[](void* block) noexcept { operator delete(block); }
void operator delete[](void* block, size_t) noexcept { operator delete(block); }
// NOLINTEND(misc-new-delete-overloads)

namespace gemmd::bench {
namespace {

using server::Call;

constexpr int kSide = 64;
constexpr int kPayloadBytes = 2 * kSide * kSide;
// The first calls are planned, tuned and recorded.
constexpr int kWarmUpCalls = 3000;
constexpr int kCalls = 10'000;

template <typename T>
T Checked(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(std::string(result.status().message()));
  return *std::move(result);
}

// What the transport keeps for a call, in one allocation as there.
struct Exchange {
  server::SmallArena<2048> arena;
  v1::GemmResponse& response = *google::protobuf::Arena::Create<v1::GemmResponse>(arena.get());
  absl::Status status;
  std::atomic<bool> done = false;
};

class LocalCall final : public Call {
 public:
  LocalCall(server::Services& services, server::RpcMetrics& metrics, server::Account& account,
            Exchange& exchange)
      : Call(services, metrics, account, exchange.response, absl::Now() + absl::Minutes(1)),
        exchange_(exchange) {}
  void Flush() override { exchange_.done = true; }

 private:
  void Respond(Ending ending) override { exchange_.status = std::move(ending.status); }
  bool WhileBusy() override { return true; }

  Exchange& exchange_;
};

std::string Bf16s(uint16_t bits) {
  const std::vector<uint16_t> elements(kSide * kSide, bits);
  return {reinterpret_cast<const char*>(elements.data()), kPayloadBytes};
}

// gRPC's reader wraps each payload in a Cord.
int64_t AllocationsOfGrpc(const grpc::Slice& request) {
  grpc::ByteBuffer bytes(&request, 1);
  grpc::ProtoBufferReader reader(&bytes);
  std::array<absl::Cord, 2> payloads;
  const int64_t before = allocations;
  for (absl::Cord& payload : payloads) std::ignore = reader.ReadCord(&payload, kPayloadBytes);
  return allocations - before;
}

}  // namespace

void MeasureOverhead(const Reporter& reporter) {
  constexpr int64_t kPlenty = 1 << 28;
  const server::Limits limits = {.max_message_bytes = kPlenty,
                                 .max_list_entries = 1 << 18,
                                 .max_run_time = absl::Minutes(1),
                                 .max_queued_bytes = kPlenty,
                                 .max_tenant_programs = 16,
                                 .max_tenant_program_bytes = kPlenty,
                                 .max_tenant_graphs = 16,
                                 .max_tenant_graph_bytes = kPlenty};
  const std::unique_ptr<server::Backend> backend = Checked(server::NewCudaBackend(0));
  backend->SetLimits(limits);
  std::vector<std::unique_ptr<server::Lane>> lanes;
  lanes.push_back(Checked(backend->NewLane(/*urgent=*/true)));
  server::Metrics metrics(backend->info(), 1);
  server::Accounts accounts(limits, {});
  server::BufferStore store("bench", {}, {}, absl::Clock::GetRealClock());
  server::Scheduler scheduler(*backend, backend->info().speeds, std::move(lanes),
                              absl::Clock::GetRealClock(),
                              {.on_run = std::bind_front(&server::Metrics::RecordRun, &metrics)});
  server::Services services = {*backend, store, nullptr, scheduler, accounts, metrics, limits};
  server::RpcMetrics& rpc = metrics.Rpc("Gemm");
  server::Account& account = accounts.Of("default");

  v1::GemmRequest sent;
  for (v1::Matrix* matrix : {sent.mutable_a(), sent.mutable_b()}) {
    matrix->set_type(v1::DATA_TYPE_BF16);
    matrix->set_rows(kSide);
    matrix->set_cols(kSide);
    matrix->set_data(Bf16s(0x3F80));  // 1
  }
  const std::string expected = Bf16s(0x4280);  // 64
  const grpc::Slice slice(sent.SerializeAsString());

  std::vector<double> microseconds;
  std::vector<double> counts;
  for (int i = 0; i < kWarmUpCalls + kCalls; ++i) {
    grpc::ByteBuffer bytes(&slice, 1);
    const int64_t before = allocations;
    const auto start = std::chrono::steady_clock::now();
    const auto exchange = std::make_unique<Exchange>();
    {
      server::SmallArena<4096> arena;
      auto& request = *google::protobuf::Arena::Create<v1::GemmRequest>(arena.get());
      server::Parse(bytes, limits, request).IgnoreError();
      auto job = Call::Start(std::make_unique<LocalCall>(services, rpc, account, *exchange),
                             request, request.options());
      if (job) scheduler.RunOrSubmit(*std::move(job));
    }
    while (!exchange->done) {
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    const int64_t made = allocations - before;
    if (exchange->response.d().data() != expected)
      throw std::runtime_error("a product is wrong: " + exchange->status.ToString());
    if (i < kWarmUpCalls) continue;
    // The call stays on this thread, and its statistics cover the time in CUDA.
    const v1::CallStats& stats = exchange->response.stats();
    microseconds.push_back(1e6 * (taken.count() - stats.copy_in_seconds() -
                                  stats.compute_seconds() - stats.copy_out_seconds()));
    counts.push_back(static_cast<double>(made - AllocationsOfGrpc(slice)));
  }
  reporter.LowerIsBetter({"tiny 64x64x64, time", "the limit", Median(microseconds), 25, "us", 1});
  reporter.LowerIsBetter({"tiny 64x64x64, allocations", "the limit", Median(counts), 8, "each", 1});
}

}  // namespace gemmd::bench
