// Admits jobs, orders them, and hands them to lanes in batches. Knows no device and no op.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock_interface.h>

#include "server/backend/backend.h"
#include "server/batching/batching.h"
#include "server/scheduler/hazards.h"
#include "server/scheduler/job.h"

namespace gemmd::server {

// Each lane has a thread. A free lane takes the oldest job that is ready and whatever waiting jobs
// merge with it, so a lone job never waits. With two or more lanes, the first takes only short
// jobs, and the others take long ones first.
class Scheduler {
 public:
  struct Options {
    int64_t max_jobs = 65536;
    // How long the oldest job is held so that others can join it.
    absl::Duration batch_delay = absl::ZeroDuration();
    // How long one idle lane polls for work before it sleeps. Waking a thread takes longer than a
    // small product does.
    absl::Duration spin = absl::Milliseconds(2);
    // Told of each successful run, from a lane's thread, before its jobs are done.
    std::function<void(int jobs, const RunReport&, absl::Duration busy)> on_run;
  };

  struct Entry;
  // Refers to a job without keeping it alive.
  using Ticket = std::weak_ptr<Entry>;

  Scheduler(std::vector<std::unique_ptr<Lane>> lanes, absl::Clock& clock, Options options);
  // Waits for the running jobs, and fails the others.
  ~Scheduler();

  // Admits the jobs in order, and returns a ticket for each. Every job's listener is told its
  // outcome, perhaps before this returns: a refusal is an outcome too.
  std::vector<Ticket> Submit(std::span<Job> jobs);

  // Ends the job at once, unless it has started.
  void Cancel(const Ticket& ticket);

  // Jobs that are admitted and not yet done.
  int64_t jobs() const { return jobs_; }

 private:
  using EntryPtr = std::shared_ptr<Entry>;
  using Queue = std::list<EntryPtr>;
  struct Batch {
    std::vector<EntryPtr> entries;
    Merging merging{};
    bool is_long = false;
  };
  struct Worker {
    std::unique_ptr<Lane> lane;
    bool takes_long = true;
    bool asleep = false;
    std::atomic<bool> signalled = false;
    absl::CondVar wake;
    std::thread thread;
  };
  enum class Alarm : uint8_t { kDeadline, kRipe };
  using AlarmKey = std::tuple<absl::Time, uint64_t, Alarm>;

  // These need `mutex_`.
  absl::Status Admit(const EntryPtr& entry, Footprint footprint, absl::Time now);
  void Enqueue(const EntryPtr& entry);
  void Withdraw(Entry& entry);
  void Release(Entry& entry);
  Queue* QueueFor(const Worker& worker);
  void WakeWorker();
  void WaitForWork(Worker& worker);
  Batch TakeBatch(Queue& queue);
  void SetAlarm(const EntryPtr& entry, absl::Time time, Alarm alarm);

  // These need it not to be held.
  void Work(Worker& worker);
  void RunOn(Lane& lane, Batch& batch);
  void Finish(std::span<const EntryPtr> entries);
  void RingAlarms();

  absl::Clock& clock_;
  const Options options_;
  std::atomic<int64_t> jobs_ = 0;

  absl::Mutex mutex_;
  Hazards hazards_;
  Queue short_jobs_;
  Queue long_jobs_;
  absl::btree_map<AlarmKey, EntryPtr> alarms_;
  absl::Time next_alarm_ = absl::InfiniteFuture();
  uint64_t admitted_ = 0;
  int long_runs_ = 0;
  Worker* spinner_ = nullptr;
  bool stopping_ = false;
  std::vector<Worker> workers_;

  // The alarm thread waits on a mutex of its own, so that `mutex_` has no condition to evaluate.
  absl::Mutex alarm_mutex_;
  bool alarms_changed_ = false;
  std::thread alarm_thread_;
};

}  // namespace gemmd::server
