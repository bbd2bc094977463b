// What a server says about itself. See gemmd/v1/service.proto.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace gemmd {

struct ServerLimits {
  int64_t max_message_bytes = 0;
  int64_t max_list_entries = 0;
  int64_t max_ops = 0;
  std::chrono::milliseconds max_run_time{};
  int64_t max_queued_requests = 0;
  int64_t max_queued_bytes = 0;
  int64_t max_resident_bytes = 0;
  int64_t max_shared_bytes = 0;  // 0 when shared memory is off.
  int64_t max_buffers = 0;
  int64_t stream_window_bytes = 0;
  int64_t request_id_window = 0;
};

struct ServerInfo {
  std::string version{};
  std::string instance_id{};
  std::string direct_address{};
  std::string backend{};  // "cuda" or "cpu".
  std::string device{};
  std::string compute_capability{};
  int64_t memory_bytes = 0;
  int64_t resident_bytes = 0;
  int32_t lanes = 0;
  ServerLimits limits{};
};

}  // namespace gemmd
