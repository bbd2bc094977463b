// What a server says about itself. See gemmd/v1/service.proto.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace gemmd {

// The tag is part of the symbol of every function that passes these two, so a program that was
// built when they had fewer fields still gets the structs that it knows.
struct [[gnu::abi_tag("v2")]] ServerLimits {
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
  int64_t max_tenant_resident_bytes = 0;
  int64_t max_tenant_shared_bytes = 0;
  int64_t max_tenant_buffers = 0;
  int64_t max_connections = 0;
  int64_t max_connection_calls = 0;
  int64_t max_transport_bytes = 0;
  std::chrono::milliseconds max_connection_age{};  // 0: for ever.
  int64_t max_tenant_programs = 0;
  int64_t max_tenant_program_bytes = 0;
  int64_t max_tenant_graphs = 0;
  int64_t max_tenant_graph_bytes = 0;
};

struct [[gnu::abi_tag("v2")]] ServerInfo {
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
  std::string tenant{};        // The caller's.
  std::string blas_library{};  // Such as "cuBLAS 13.1.0".
};

struct TenantUsage {
  std::string name{};
  int64_t buffers = 0;
  int64_t resident_bytes = 0;
  int64_t shared_bytes = 0;
  int64_t queued_requests = 0;
  int64_t queued_bytes = 0;
};

// Who holds memory.
struct Tenants {
  std::vector<TenantUsage> tenants{};  // In order of name.
  int64_t preloaded_buffers = 0;
  int64_t preloaded_bytes = 0;
};

}  // namespace gemmd
