// What the server refuses to exceed. The API's Limits message says what each one bounds.
#pragma once

#include <cstdint>

#include <absl/time/time.h>

namespace gemmd::server {

struct Limits {
  int64_t max_message_bytes = 0;
  int64_t max_list_entries = 0;
  int64_t max_ops = 0;
  absl::Duration max_run_time;
  int64_t max_queued_requests = 0;
  int64_t max_queued_bytes = 0;
  int64_t max_resident_bytes = 0;
  int64_t max_shared_bytes = 0;
  int64_t max_buffers = 0;
  int64_t stream_window_bytes = 0;
  int64_t request_id_window = 0;
  int64_t max_tenant_resident_bytes = 0;
  int64_t max_tenant_shared_bytes = 0;
  int64_t max_tenant_buffers = 0;
  int64_t max_connections = 0;
  int64_t max_connection_calls = 0;
  int64_t max_transport_bytes = 0;
  absl::Duration max_connection_age;  // Zero: for ever.
  int64_t max_tenant_programs = 0;
  int64_t max_tenant_program_bytes = 0;
  int64_t max_tenant_graphs = 0;  // Zero: no graphs are made.
  int64_t max_tenant_graph_bytes = 0;
};

}  // namespace gemmd::server
