// The server's Prometheus metrics. Every label comes from a fixed set, never from a client.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "gemmd/data_type.h"
#include "server/backend/backend.h"

namespace gemmd::server {

// The metrics of one RPC. Thread-safe.
class RpcMetrics {
 public:
  virtual ~RpcMetrics() = default;
  virtual void Record(absl::StatusCode code, absl::Duration duration, int calls) = 0;
};

// What is in use at one moment.
struct Usage {
  int64_t queued_requests = 0;
  int64_t queued_bytes = 0;
  int64_t buffers = 0;
  int64_t resident_bytes = 0;
  int64_t shared_bytes = 0;
  int64_t preloaded_bytes = 0;
  int64_t max_queued_bytes = 0;
  int64_t max_resident_bytes = 0;
  CacheUsage prepared_programs;
  CacheUsage compiled_programs;
  DeviceCounters device;
  // Whether the latest changes to these files were refused.
  bool tls_failing = false;
  bool tokens_failing = false;
  bool preload_failing = false;
};

// Thread-safe.
class Metrics {
 public:
  Metrics(const DeviceInfo& device, int lanes);
  ~Metrics();

  // For use at start-up. The result lives as long as this does.
  RpcMetrics& Rpc(const std::string& name);

  // A job that succeeded, and the products in it by the type of their left operand.
  void RecordJob(int calls, absl::Duration queued, int64_t bytes_in, int64_t bytes_out);
  void RecordFlops(DataType type, double flops);
  // One run of a lane, whose steps ran `rounds` times.
  void RecordRun(int calls, int64_t rounds, const Executable& executable, const RunReport& report,
                 absl::Duration busy);

  // The text that /metrics serves.
  std::string Render(const Usage& usage);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gemmd::server
