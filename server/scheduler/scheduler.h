// Admits jobs, orders them, and hands them to lanes in batches. Knows no device and no op.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock_interface.h>

#include "server/backend/backend.h"
#include "server/scheduler/batch_runner.h"
#include "server/scheduler/fair_queue.h"
#include "server/scheduler/hazards.h"
#include "server/scheduler/job.h"
#include "server/scheduler/run_time_calibration.h"
#include "server/scheduler/watchdog.h"

namespace gemmd::server {

// Each lane has a thread. A free lane takes the oldest ready job of the tenant whose turn it is,
// and whatever waiting jobs merge with it, so a lone job never waits. With two or more lanes, the
// first takes only short jobs, and the others take long ones first.
class Scheduler {
 public:
  struct Options {
    int64_t max_jobs = 65536;
    // Whether a tenant must leave others room in the queue and on the lanes before they turn up.
    bool many_tenants = false;
    absl::Duration hang_timeout = absl::InfiniteDuration();
    // How long the oldest job is held so that others can join it.
    absl::Duration batch_delay = absl::ZeroDuration();
    // How long one idle lane polls for work before it sleeps. Waking a thread takes longer than a
    // small product does.
    absl::Duration spin = absl::Milliseconds(2);
    // Told of each successful run, from a lane's thread, before its jobs are done.
    std::function<void(int calls, int64_t rounds, const Executable&, const RunReport&,
                       absl::Duration busy)>
        on_run;
  };

  // Refers to a job without keeping it alive.
  using Ticket = std::weak_ptr<Entry>;

  Scheduler(Compiler& compiler, const Speeds& speeds, std::vector<std::unique_ptr<Lane>> lanes,
            absl::Clock& clock, Options options);
  // Waits for the running jobs, and fails the others.
  ~Scheduler();

  // Admits the jobs in order, and returns a ticket for each. Every job's listener is told its
  // outcome, perhaps before this returns: a refusal is an outcome too.
  std::vector<Ticket> Submit(std::span<Job> jobs);
  // The same for one job, which runs on the calling thread if it is short and compiled, a lane is
  // free and nothing else waits. Handing it to another thread would take longer than running it.
  Ticket RunOrSubmit(Job job);

  // Ends a waiting job at once, and a long running one before its next step. A job that overwrites
  // its own operands runs to its end: half an update could be neither used nor repeated.
  void Cancel(const Ticket& ticket);

  // Jobs that are admitted and not yet done.
  int64_t jobs() const { return jobs_; }
  int64_t JobsOf(std::string_view tenant);

  // When the tenant should send a job again that there was no room for.
  absl::Duration RetryDelay(std::string_view tenant);

  // Gives the device up for good: waiting jobs, and all later ones, end with `why`. The scheduler
  // calls this itself when a lane reports kDeviceFailed.
  void Fail(const absl::Status& why);
  bool failed() const { return failed_; }
  // Why it has failed, if it has. Only this notices a lane that hangs, so call it regularly.
  absl::Status Health();

 private:
  struct Worker {
    std::optional<BatchRunner> runner;
    size_t index = 0;
    bool takes_long = true;
    bool asleep = false;
    bool busy = false;  // Its lane is in use: by its own thread, or by one that has borrowed it.
    std::atomic<bool> signalled = false;
    absl::CondVar wake;
    std::thread thread;
  };
  enum class Alarm : uint8_t { kDeadline, kRipe };
  using AlarmKey = std::tuple<absl::Time, uint64_t, Alarm>;

  // These need `mutex_`.
  absl::Status Admit(const EntryPtr& entry, Footprint footprint, absl::Time now);
  void Queue(const EntryPtr& entry);
  Worker* LaneToBorrow(const Entry& entry);
  void RunUnlocked(Worker& worker, FairQueue& queue, FairQueue::Batch& batch);
  absl::Status CheckRoom(const Entry& entry, absl::Time now);
  bool LeftTooManyLinks(std::string_view tenant) const;
  absl::Duration WaitOf(std::string_view tenant);
  void Enqueue(const EntryPtr& entry);
  void Withdraw(Entry& entry);
  void Release(Entry& entry);
  FairQueue& QueueOf(const Entry& entry) { return entry.is_long() ? long_jobs_ : short_jobs_; }
  FairQueue* QueueFor(const Worker& worker);
  void WakeWorker();
  void WaitForWork(Worker& worker);
  void SetAlarm(const EntryPtr& entry, absl::Time time, Alarm alarm);

  // These need it not to be held.
  void Work(Worker& worker);
  void RunOn(Worker& worker, const FairQueue::Batch& batch);
  void FailWaitingJobs();
  void Finish(std::span<const EntryPtr> entries);
  void RingAlarms();

  absl::Clock& clock_;
  const Options options_;
  std::atomic<int64_t> jobs_ = 0;
  std::atomic<bool> failed_ = false;
  Watchdog watchdog_;

  absl::Mutex mutex_;
  Hazards hazards_;
  // The extents of each tenant's jobs that are done, but stay as links in a chain of hazards.
  absl::flat_hash_map<Tenant, int64_t> links_;
  FairQueue short_jobs_;
  FairQueue long_jobs_;
  RunTimeCalibration calibration_;  // Of long jobs.
  absl::Status closed_;             // Why no more jobs are taken.
  absl::btree_map<AlarmKey, EntryPtr> alarms_;
  absl::Time next_alarm_ = absl::InfiniteFuture();
  uint64_t admitted_ = 0;
  Worker* spinner_ = nullptr;
  bool stopping_ = false;
  std::vector<Worker> workers_;

  // The alarm thread waits on a mutex of its own, so that `mutex_` has no condition to evaluate.
  absl::Mutex alarm_mutex_;
  bool alarms_changed_ = false;
  std::thread alarm_thread_;
};

}  // namespace gemmd::server
