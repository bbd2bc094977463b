// What the server needs from a device.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status_macros.h>
#include <absl/status/statusor.h>

#include "server/base/limits.h"
#include "server/base/lru_cache.h"
#include "server/base/memory.h"
#include "server/program/cost.h"
#include "server/program/executable.h"

namespace gemmd::server {

struct DeviceInfo {
  std::string backend;
  std::string name;
  std::string compute_capability;
  std::string blas_library;
  int64_t memory_bytes = 0;
  int64_t buffer_bytes = 0;  // How much of it buffers may have by default; programs need the rest.
  Speeds speeds{};
};

struct DeviceCounters {
  int64_t pinned_bytes = 0;
  int64_t plan_cache_hits = 0;
  int64_t plan_cache_misses = 0;
  CacheUsage graphs;
  int64_t pool_bytes = 0;
};

struct RunReport {
  double copy_in_seconds = 0;
  double compute_seconds = 0;
  double copy_out_seconds = 0;
};

// Called by a lane before each step, with the estimated seconds of the work that it will have
// started when it next calls or returns. An error ends the run.
using Checkpoint = absl::FunctionRef<absl::Status(double seconds)>;

// One stream of work on a device, with the handles and scratch memory that belong to it. Used by
// one thread at a time.
class Lane {
 public:
  virtual ~Lane() = default;

  // Runs an executable of this lane's backend, and sets the results in `bindings`. Returns, with or
  // without an error, only once the device has let go of all their memory. An error whose reason is
  // kOutOfMemory means that nothing has run, and kDeviceFailed that nothing will again.
  virtual absl::StatusOr<RunReport> Run(const Executable& executable, Bindings& bindings,
                                        Checkpoint checkpoint) = 0;
};

// Compiles and runs work that nobody watches or repeats.
inline absl::Status RunOnce(Compiler& compiler, Lane& lane, Dataflow flow, Bindings& bindings) {
  ABSL_ASSIGN_OR_RETURN(const auto executable, compiler.Compile(std::move(flow), NeverInterrupt));
  return lane.Run(*executable, bindings, [](double) { return absl::OkStatus(); }).status();
}

// Thread-safe. Outlives its lanes and its memory.
class Backend : public Compiler {
 public:
  // Call it at most once, before any lane is made.
  virtual void SetLimits(const Limits& limits) = 0;

  virtual const DeviceInfo& info() const = 0;
  virtual DeviceCounters counters() const { return {}; }

  // Zeroed memory on the device, which any lane can use at once.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes) = 0;
  // Makes pages of the host quick for lanes to reach, until the result is destroyed.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Pin(void* pages, int64_t bytes) = 0;

  // Gives memory that has gone unused for a while back to the system. Call it regularly.
  virtual void ReleaseIdleMemory() {}

  // A lane that is warmed up. The work of an urgent lane goes ahead of the others' where the device
  // has such a notion.
  virtual absl::StatusOr<std::unique_ptr<Lane>> NewLane(bool urgent) = 0;
};

}  // namespace gemmd::server
