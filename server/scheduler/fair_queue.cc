#include "server/scheduler/fair_queue.h"

#include <algorithm>

#include "server/batching/merger.h"

namespace gemmd::server {
namespace {

// Beyond these a batch gains nothing, and other lanes could be copying their share of it.
constexpr int64_t kBatchBytes = 4 << 20;
constexpr double kBatchSeconds = 2e-3;
// How many jobs a lane looks at for some to merge.
constexpr int kMergeHorizon = 1024;
// Estimates leave out what any job costs a lane.
constexpr double kLeastSeconds = 5e-6;

// Adds jobs to a batch of one while they match it and fit.
class Gatherer {
 public:
  Gatherer(FairQueue::Batch& batch, Merging merging)
      : batch_(batch),
        first_(*batch.entries.front()),
        merging_(merging),
        bytes_left_(kBatchBytes - first_.job.cost.upload_bytes - first_.job.cost.reply_bytes),
        seconds_left_(std::max(kBatchSeconds, first_.job.cost.seconds) -
                      first_.job.cost.own_seconds) {}

  void LookThrough(const TenantQueue& line) {
    for (const EntryPtr& entry : line.ready) {
      if (unseen_-- <= 0 || bytes_left_ < 0 || seconds_left_ < 0) return;
      const Job& job = entry->job;
      if (entry.get() == &first_ || !CanMerge(merging_, *first_.job.program, first_.job.bindings,
                                              *job.program, job.bindings)) {
        continue;
      }
      const Cost& cost = job.cost;
      bytes_left_ -= cost.upload_bytes + cost.reply_bytes;
      seconds_left_ -= merging_ == Merging::kJoinLists ? cost.seconds : cost.own_seconds;
      if (bytes_left_ >= 0 && seconds_left_ >= 0) batch_.entries.push_back(entry);
    }
  }

 private:
  FairQueue::Batch& batch_;
  const Entry& first_;
  const Merging merging_;
  int64_t bytes_left_;
  double seconds_left_;
  int unseen_ = kMergeHorizon;
};

}  // namespace

double FairQueue::Batch::seconds() const {
  double sum = 0;
  for (const Charge& charge : charges) sum += charge.seconds;
  return sum;
}

void FairQueue::Push(const EntryPtr& entry) {
  TenantQueue& line = *entry->line;
  if (line.ready.empty()) {
    line.served_seconds = std::max(line.served_seconds, level_);
    active_.push_back(&line);
  }
  entry->place = line.ready.insert(line.ready.end(), entry);
}

void FairQueue::Erase(Entry& entry) {
  TenantQueue& line = *entry.line;
  line.ready.erase(entry.place);
  if (line.ready.empty()) std::erase(active_, &line);
}

TenantQueue* FairQueue::Next() const {
  TenantQueue* next = nullptr;
  for (TenantQueue* line : active_) {
    const Entry& first = *line->ready.front();
    if (!first.ripe || (first.is_marathon() && line->marathons >= most_marathons_)) continue;
    if (next == nullptr || line->served_seconds < next->served_seconds) next = line;
  }
  return next;
}

FairQueue::Batch FairQueue::Gather(TenantQueue& line) {
  const Entry& first = *line.ready.front();
  Batch batch = {.entries = {line.ready.front()}, .is_marathon = first.is_marathon()};
  for (const Merging merging : kMergings) {
    if (batch.entries.size() > 1 || !first.job.program->merge_key(merging)) continue;
    batch.merging = merging;
    Gatherer gatherer(batch, merging);
    gatherer.LookThrough(line);
    for (const TenantQueue* other : active_) {
      if (other != &line) gatherer.LookThrough(*other);
    }
  }

  ChargeFor(batch);
  return batch;
}

FairQueue::Batch FairQueue::Alone(const EntryPtr& entry) {
  entry->line->served_seconds = std::max(entry->line->served_seconds, level_);
  Batch batch = {.entries = {entry}, .is_marathon = entry->is_marathon()};
  ChargeFor(batch);
  return batch;
}

void FairQueue::ChargeFor(Batch& batch) {
  TenantQueue& line = *batch.entries.front()->line;
  level_ = std::max(level_, line.served_seconds);
  line.marathons += batch.is_marathon;
  for (const EntryPtr& entry : batch.entries) {
    if (batch.charges.empty() || batch.charges.back().line != entry->line) {
      batch.charges.push_back({entry->line, 0});
    }
    const double seconds = entry->job.cost.seconds + kLeastSeconds;
    batch.charges.back().seconds += seconds;
    entry->line->served_seconds += seconds;
  }
}

void FairQueue::Settle(const Batch& batch, double seconds) {
  batch.charges.front().line->marathons -= batch.is_marathon;
  const double error = seconds / batch.seconds() - 1;
  for (const Charge& charge : batch.charges) charge.line->served_seconds += error * charge.seconds;
}

double FairQueue::SecondsAhead(const TenantQueue& line) const {
  double seconds = line.waiting_seconds;
  for (const TenantQueue* other : active_) {
    if (other != &line) seconds += std::min(other->waiting_seconds, line.waiting_seconds);
  }
  return seconds;
}

}  // namespace gemmd::server
