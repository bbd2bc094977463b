#include "server/metrics/metrics.h"

#include <array>
#include <atomic>
#include <deque>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

namespace gemmd::server {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;

const Histogram::BucketBoundaries kSeconds = {10e-6,  25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3,
                                              2.5e-3, 5e-3,  10e-3, 25e-3,  50e-3,  0.1,    0.25,
                                              0.5,    1,     2.5,   5,      10,     30,     60};
const Histogram::BucketBoundaries kSizes = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024};

constexpr int kStatusCodes = 17;

class PrometheusRpcMetrics final : public RpcMetrics {
 public:
  PrometheusRpcMetrics(const std::string& name, Family<Counter>& requests,
                       Family<Histogram>& durations)
      : name_(name), requests_(requests), duration_(durations.Add({{"rpc", name}}, kSeconds)) {
    CounterFor(absl::StatusCode::kOk);
  }

  void Record(absl::StatusCode code, absl::Duration duration, int calls) override {
    CounterFor(code).Increment(calls);
    for (int i = 0; i < calls; ++i) duration_.Observe(absl::ToDoubleSeconds(duration));
  }

 private:
  // A series appears when its code first does. Adding one twice gives the same counter.
  Counter& CounterFor(absl::StatusCode code) {
    std::atomic<Counter*>& counter = counters_.at(static_cast<int>(code));
    if (counter == nullptr)
      counter = &requests_.Add({{"rpc", name_}, {"code", absl::StatusCodeToString(code)}});
    return *counter;
  }

  std::string name_;
  Family<Counter>& requests_;
  Histogram& duration_;
  std::array<std::atomic<Counter*>, kStatusCodes> counters_ = {};
};

prometheus::MetricFamily Snapshot(const char* name, const char* help, double value) {
  prometheus::ClientMetric metric;
  metric.gauge.value = value;
  return {name, help, prometheus::MetricType::Gauge, {metric}};
}

prometheus::MetricFamily PlanCacheLookups(const DeviceCounters& device) {
  prometheus::MetricFamily family = {"gemmd_plan_cache_lookups_total",
                                     "Searches for a cached cuBLASLt algorithm.",
                                     prometheus::MetricType::Counter};
  for (const auto& [result, count] :
       {std::pair("hit", device.plan_cache_hits), std::pair("miss", device.plan_cache_misses)}) {
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = {{"result", result}};
    metric.counter.value = static_cast<double>(count);
  }
  return family;
}

void AddCaches(const Usage& usage, std::vector<prometheus::MetricFamily>& families) {
  using prometheus::MetricType;
  prometheus::MetricFamily entries = {"gemmd_cache_entries", "Programs or graphs that are kept.",
                                      MetricType::Gauge};
  prometheus::MetricFamily bytes = {"gemmd_cache_bytes", "Their estimated size.",
                                    MetricType::Gauge};
  prometheus::MetricFamily lookups = {"gemmd_cache_lookups_total",
                                      "Searches for a program or a graph.", MetricType::Counter};
  prometheus::MetricFamily evictions = {"gemmd_cache_evictions_total",
                                        "Programs or graphs dropped to make room for others.",
                                        MetricType::Counter};
  for (const auto& [name, cache] :
       {std::pair("prepared", usage.prepared_programs),
        std::pair("compiled", usage.compiled_programs), std::pair("graphs", usage.device.graphs)}) {
    auto add = [&](prometheus::MetricFamily& family, int64_t value) -> auto& {
      const auto number = static_cast<double>(value);
      return family.metric.emplace_back(prometheus::ClientMetric{
          .label = {{"cache", name}}, .counter = {number}, .gauge = {number}});
    };
    add(entries, cache.entries);
    add(bytes, cache.bytes);
    add(evictions, cache.evictions);
    add(lookups, cache.hits).label.push_back({"result", "hit"});
    add(lookups, cache.misses).label.push_back({"result", "miss"});
  }
  families.insert(families.end(), {entries, bytes, lookups, evictions});
}

prometheus::MetricFamily ReloadFailing(const Usage& usage) {
  prometheus::MetricFamily family = {
      "gemmd_reload_failing", "1 while changed files are refused and the old ones stay in force.",
      prometheus::MetricType::Gauge};
  for (const auto& [source, failing] :
       {std::pair("tls", usage.tls_failing), std::pair("tokens", usage.tokens_failing),
        std::pair("preload", usage.preload_failing)}) {
    family.metric.push_back({.label = {{"source", source}}, .gauge = {failing ? 1.0 : 0.0}});
  }
  return family;
}

}  // namespace

struct Metrics::State {
  Family<Counter>& Counters(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }
  Family<Histogram>& Histograms(const char* name, const char* help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
  }

  prometheus::Registry registry;
  Family<Counter>& requests =
      Counters("gemmd_requests_total", "Calls answered; each program on a stream is one.");
  Family<Histogram>& durations = Histograms("gemmd_request_duration_seconds",
                                            "Time from a parsed request to its finished response.");
  Family<Histogram>& phases =
      Histograms("gemmd_phase_duration_seconds",
                 "Time that a request queued, and that a batch copied and computed.");
  Histogram& queue = phases.Add({{"phase", "queue"}}, kSeconds);
  Histogram& copy_in = phases.Add({{"phase", "copy_in"}}, kSeconds);
  Histogram& compute = phases.Add({{"phase", "compute"}}, kSeconds);
  Histogram& copy_out = phases.Add({{"phase", "copy_out"}}, kSeconds);
  Histogram& batch_size =
      Histograms("gemmd_batch_size", "Requests that ran as one program.").Add({}, kSizes);
  Family<Counter>& transferred = Counters("gemmd_transferred_bytes_total",
                                          "Bytes of operands received and of results returned.");
  Counter& bytes_in = transferred.Add({{"direction", "in"}});
  Counter& bytes_out = transferred.Add({{"direction", "out"}});
  Family<Counter>& flops =
      Counters("gemmd_flops_total", "Arithmetic operations in products, by operand type.");
  Family<Counter>& launches = Counters("gemmd_launches_total", "Launches, by kernel family.");
  Counter& busy = Counters("gemmd_lane_busy_seconds_total",
                           "Time that lanes spent on batches, summed over the lanes.")
                      .Add({});

  std::array<Counter*, std::size(kDataTypes)> flops_by_type = {};
  absl::Mutex mutex;
  absl::flat_hash_map<std::string_view, Counter*> launches_by_kernel;
  std::deque<PrometheusRpcMetrics> rpcs;
};

Metrics::Metrics(const DeviceInfo& device, int lanes) : state_(std::make_unique<State>()) {
  for (size_t i = 0; i < std::size(kDataTypes); ++i) {
    if (kDataTypes[i].type == DataType::kBool) continue;  // Products count it as U8.
    state_->flops_by_type[i] = &state_->flops.Add({{"type", std::string(kDataTypes[i].name)}});
  }
  auto gauges = [&](const char* name, const char* help) -> auto& {
    return prometheus::BuildGauge().Name(name).Help(help).Register(state_->registry);
  };
  gauges("gemmd_build_info", "Always 1; the labels describe the server.")
      .Add({{"version", GEMMD_VERSION}, {"backend", device.backend}, {"device", device.name}})
      .Set(1);
  gauges("gemmd_lanes", "Batches that can run at once.").Add({}).Set(lanes);
  gauges("gemmd_device_memory_bytes", "The size of the device's memory.")
      .Add({})
      .Set(static_cast<double>(device.memory_bytes));
}

Metrics::~Metrics() = default;

RpcMetrics& Metrics::Rpc(const std::string& name) {
  const absl::MutexLock lock(state_->mutex);
  return state_->rpcs.emplace_back(name, state_->requests, state_->durations);
}

void Metrics::RecordJob(int calls, absl::Duration queued, int64_t bytes_in, int64_t bytes_out) {
  for (int i = 0; i < calls; ++i) state_->queue.Observe(absl::ToDoubleSeconds(queued));
  state_->bytes_in.Increment(static_cast<double>(bytes_in));
  state_->bytes_out.Increment(static_cast<double>(bytes_out));
}

void Metrics::RecordFlops(DataType type, double flops) {
  state_->flops_by_type[static_cast<int>(type) - 1]->Increment(flops);
}

void Metrics::RecordRun(int calls, int64_t rounds, const Executable& executable,
                        const RunReport& report, absl::Duration busy) {
  state_->batch_size.Observe(calls);
  state_->copy_in.Observe(report.copy_in_seconds);
  state_->compute.Observe(report.compute_seconds);
  state_->copy_out.Observe(report.copy_out_seconds);
  state_->busy.Increment(absl::ToDoubleSeconds(busy));
  const absl::MutexLock lock(state_->mutex);
  for (const auto [kernel, launches] : executable.kernels()) {
    Counter*& counter = state_->launches_by_kernel[kernel];
    if (counter == nullptr) counter = &state_->launches.Add({{"kernel", std::string(kernel)}});
    counter->Increment(static_cast<double>(launches * rounds));
  }
}

std::string Metrics::Render(const Usage& usage) {
  std::vector<prometheus::MetricFamily> families = state_->registry.Collect();
  families.insert(
      families.end(),
      {Snapshot("gemmd_queued_requests", "Requests that are admitted and unfinished.",
                usage.queued_requests),
       Snapshot("gemmd_queued_bytes", "Host memory held by inline operands and unsent replies.",
                usage.queued_bytes),
       Snapshot("gemmd_buffers", "Buffers that hold memory.", usage.buffers),
       Snapshot("gemmd_resident_bytes", "Device memory held by buffers.", usage.resident_bytes),
       Snapshot("gemmd_shared_bytes", "Host memory held by shared-memory buffers.",
                usage.shared_bytes),
       Snapshot("gemmd_pinned_bytes", "Pinned host memory: staging and shared-memory buffers.",
                usage.device.pinned_bytes),
       Snapshot("gemmd_pool_bytes", "GPU memory held for buffers and temporaries, in use or not.",
                usage.device.pool_bytes),
       Snapshot("gemmd_preloaded_bytes", "The part of the resident bytes that was preloaded.",
                usage.preloaded_bytes),
       Snapshot("gemmd_max_queued_bytes", "The limit on queued bytes.", usage.max_queued_bytes),
       Snapshot("gemmd_max_resident_bytes", "The limit on resident bytes.",
                usage.max_resident_bytes),
       PlanCacheLookups(usage.device), ReloadFailing(usage)});
  AddCaches(usage, families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace gemmd::server
