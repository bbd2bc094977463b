// The parts of the server that calls are served with.
#pragma once

#include <string>

#include "server/backend/backend.h"
#include "server/buffers/buffer_store.h"
#include "server/buffers/shared_memory.h"
#include "server/metrics/metrics.h"
#include "server/program/memory.h"
#include "server/rpc/limits.h"
#include "server/rpc/request_log.h"
#include "server/scheduler/scheduler.h"

namespace gemmd::server {

// All of them outlive every call.
struct Services {
  Backend& backend;
  BufferStore& store;
  SharedMemory* shared_memory;  // Null when it is off.
  Scheduler& scheduler;
  Budget& queued_bytes;
  RequestLog& requests;
  Metrics& metrics;
  Limits limits;
  std::string instance_id;
  std::string direct_address;
  int lanes;
};

// The tenant of a caller that is not authenticated.
inline constexpr char kDefaultTenant[] = "default";

}  // namespace gemmd::server
