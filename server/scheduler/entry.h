// A job, as the scheduler keeps it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <memory>

#include "server/scheduler/hazards.h"
#include "server/scheduler/job.h"

namespace gemmd::server {

struct Entry;
using EntryPtr = std::shared_ptr<Entry>;

// One tenant's part of a FairQueue. All times are estimates.
struct TenantQueue {
  std::list<EntryPtr> ready;
  double waiting_seconds = 0;  // Of its jobs that have not started, ready or not.
  double served_seconds = 0;   // The line with the least goes next.
  int64_t jobs = 0;            // Admitted and not done.
  int marathons = 0;           // Those of its running jobs that keep a lane for long.
};

struct Entry : Hazards::Node {
  enum class State : uint8_t {
    kRefused,
    kBlocked,
    kReady,
    kWithdrawn,  // Running, or being failed.
    kOver,       // Done; kept only as a link in a chain of hazards.
  };

  Job job;
  Outcome outcome;
  absl::Time admitted;
  uint64_t serial = 0;
  State state = State::kRefused;
  bool ripe = true;  // Has waited out the batch delay.
  std::atomic<bool> cancelled = false;
  TenantQueue* line = nullptr;
  std::list<EntryPtr>::iterator place;

  bool waiting() const { return state == State::kBlocked || state == State::kReady; }
  bool is_long() const { return job.cost.seconds > kShortJobSeconds; }
  // Whether it is worth stopping halfway, and could then run again from the start.
  bool stoppable() const { return is_long() && !job.program->updates_in_place(); }
  bool is_marathon() const { return job.cost.seconds > 50e-3; }
};

}  // namespace gemmd::server
