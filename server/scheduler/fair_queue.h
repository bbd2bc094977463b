// Ready jobs, served so that busy tenants get equal time.
#pragma once

#include <vector>

#include <absl/container/inlined_vector.h>
#include <absl/container/node_hash_map.h>

#include "server/scheduler/entry.h"

namespace gemmd::server {

// Each tenant's jobs leave in the order in which they became ready. The tenant that has been served
// least goes next, and an idle one saves up no credit. Not thread-safe.
class FairQueue {
 public:
  // What a batch took from one line, and was charged for in advance.
  struct Charge {
    TenantQueue* line;
    double seconds;
  };
  struct Batch {
    absl::InlinedVector<EntryPtr, 1> entries;
    Merging merging{};
    absl::InlinedVector<Charge, 2> charges;  // The first is the first entry's.
    bool is_marathon = false;

    double seconds() const;
  };

  // One tenant may run up to `most_marathons` at once.
  explicit FairQueue(int most_marathons) : most_marathons_(most_marathons) {}

  // It lives as long as the queue.
  TenantQueue& LineOf(std::string_view tenant) { return lines_[tenant]; }

  void Push(const EntryPtr& entry);
  void Erase(Entry& entry);

  bool empty() const { return active_.empty(); }
  // Any ready job, or null.
  EntryPtr Any() const { return active_.empty() ? nullptr : active_.front()->ready.front(); }
  // The line whose first job should run now, if any may.
  TenantQueue* Next() const;
  // The first job of Next(), and the ready jobs of any tenant that merge with it. They are still
  // to be erased.
  Batch Gather(TenantQueue& line);
  // A job that runs without having waited.
  Batch Alone(const EntryPtr& entry);
  // Corrects the charges of a batch that has run.
  static void Settle(const Batch& batch, double seconds);

  // The estimated seconds of waiting work that would run before a job that joined `line` now.
  double SecondsAhead(const TenantQueue& line) const;

 private:
  void ChargeFor(Batch& batch);

  const int most_marathons_;
  absl::node_hash_map<Tenant, TenantQueue> lines_;
  std::vector<TenantQueue*> active_;  // Those with ready jobs.
  double level_ = 0;                  // How far the lines that went lately had been served.
};

}  // namespace gemmd::server
