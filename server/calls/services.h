// The parts of the server that calls are served with.
#pragma once

#include <string>

#include "server/backend/backend.h"
#include "server/base/limits.h"
#include "server/buffers/buffer_store.h"
#include "server/buffers/shared_memory.h"
#include "server/calls/accounts.h"
#include "server/metrics/metrics.h"
#include "server/scheduler/scheduler.h"

namespace gemmd::server {

// All of them outlive every call.
struct Services {
  Backend& backend;
  BufferStore& store;
  SharedMemory* shared_memory;  // Null when it is off.
  Scheduler& scheduler;
  Accounts& accounts;
  Metrics& metrics;
  Limits limits;
  std::string instance_id;
  std::string direct_address;
  int lanes;
  bool many_tenants;  // Whether each must leave room for others.
};

}  // namespace gemmd::server
