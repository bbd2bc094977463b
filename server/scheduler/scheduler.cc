#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <chrono>

#include "server/program/errors.h"
#include "server/scheduler/batch_runner.h"

namespace gemmd::server {
namespace {

constexpr double kShortJobSeconds = 200e-6;
// Beyond these a batch gains nothing, and other lanes could be copying their share of it.
constexpr int64_t kBatchBytes = 4 << 20;
constexpr double kBatchSeconds = 2e-3;
// How far down a queue a lane looks for jobs to merge.
constexpr int kMergeHorizon = 1024;

absl::Status Expired() {
  return absl::DeadlineExceededError("the deadline passed before the call could start");
}
absl::Status Stopping() { return Error(Reason::kShuttingDown, "the server is stopping"); }

}  // namespace

struct Scheduler::Entry : Hazards::Node {
  enum class State : uint8_t {
    kRefused,
    kBlocked,
    kReady,
    kWithdrawn,  // Running, or being failed.
    kOver,       // Done; kept only as a link in a chain of hazards.
  };

  Job job;
  std::array<MergeKey, kMergings.size()> keys;
  Outcome outcome;
  absl::Time admitted;
  uint64_t serial = 0;
  State state = State::kRefused;
  bool ripe = true;  // Has waited out the batch delay.
  Queue::iterator place;

  bool waiting() const { return state == State::kBlocked || state == State::kReady; }
  bool is_long() const { return job.cost.seconds > kShortJobSeconds; }
};

Scheduler::Scheduler(std::vector<std::unique_ptr<Lane>> lanes, absl::Clock& clock, Options options)
    : clock_(clock), options_(std::move(options)), workers_(lanes.size()) {
  workers_.front().takes_long = lanes.size() == 1;
  for (size_t i = 0; i < lanes.size(); ++i) {
    workers_[i].lane = std::move(lanes[i]);
    workers_[i].thread = std::thread(&Scheduler::Work, this, std::ref(workers_[i]));
  }
  alarm_thread_ = std::thread(&Scheduler::RingAlarms, this);
}

Scheduler::~Scheduler() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    for (Worker& worker : workers_) {
      worker.signalled = true;
      worker.wake.Signal();
    }
    const absl::MutexLock alarm_lock(alarm_mutex_);
    alarms_changed_ = true;
  }
  alarm_thread_.join();
  for (Worker& worker : workers_) worker.thread.join();

  // Failing one job may unblock others, which then turn up in the queues.
  while (!short_jobs_.empty() || !long_jobs_.empty()) {
    const EntryPtr entry = (short_jobs_.empty() ? long_jobs_ : short_jobs_).front();
    Withdraw(*entry);
    entry->outcome.status = Stopping();
    Finish({&entry, 1});
  }
}

std::vector<Scheduler::Ticket> Scheduler::Submit(std::span<Job> jobs) {
  std::vector<EntryPtr> entries;
  std::vector<Footprint> footprints;
  for (Job& job : jobs) {
    auto entry = std::make_shared<Entry>();
    for (size_t i = 0; !job.reproducible && i < kMergings.size(); ++i) {
      entry->keys[i] = KeyFor(kMergings[i], job.program);
    }
    footprints.push_back(FootprintOf(job.program));
    entry->job = std::move(job);
    entries.push_back(std::move(entry));
  }
  std::vector<Ticket> tickets(entries.begin(), entries.end());

  std::vector<EntryPtr> failed;
  const absl::Time now = clock_.TimeNow();
  {
    const absl::MutexLock lock(mutex_);
    for (size_t i = 0; i < entries.size(); ++i) {
      entries[i]->outcome.status = Admit(entries[i], std::move(footprints[i]), now);
      if (!entries[i]->outcome.status.ok()) failed.push_back(entries[i]);
    }
    WakeWorker();
  }
  if (!failed.empty()) Finish(failed);
  return tickets;
}

// A refused job takes its place among the hazards too, so that jobs submitted along with it cannot
// start before its listener knows.
absl::Status Scheduler::Admit(const EntryPtr& entry, Footprint footprint, absl::Time now) {
  hazards_.Add(entry, std::move(footprint));
  if (stopping_) return Stopping();
  if (entry->job.deadline <= now) return Expired();
  if (jobs_ >= options_.max_jobs) {
    return Error(Reason::kOverloaded, "the queue holds its limit of ", options_.max_jobs,
                 " requests (max_queued_requests); try again later");
  }
  ++jobs_;
  entry->admitted = now;
  entry->serial = admitted_++;
  entry->state = Entry::State::kBlocked;
  entry->ripe = options_.batch_delay <= absl::ZeroDuration();
  if (!entry->ripe) SetAlarm(entry, now + options_.batch_delay, Alarm::kRipe);
  if (entry->job.deadline != absl::InfiniteFuture()) {
    SetAlarm(entry, entry->job.deadline, Alarm::kDeadline);
  }
  if (!entry->blocked()) Enqueue(entry);
  return absl::OkStatus();
}

void Scheduler::Cancel(const Ticket& ticket) {
  const EntryPtr entry = ticket.lock();
  if (!entry) return;
  {
    const absl::MutexLock lock(mutex_);
    if (!entry->waiting()) return;
    Withdraw(*entry);
  }
  entry->outcome.status = absl::CancelledError("the call was cancelled before it started");
  Finish({&entry, 1});
}

void Scheduler::Enqueue(const EntryPtr& entry) {
  Queue& queue = entry->is_long() ? long_jobs_ : short_jobs_;
  entry->place = queue.insert(queue.end(), entry);
  entry->state = Entry::State::kReady;
}

// The caller holds a reference to `entry`, and goes on to finish it.
void Scheduler::Withdraw(Entry& entry) {
  if (entry.state == Entry::State::kReady)
    (entry.is_long() ? long_jobs_ : short_jobs_).erase(entry.place);
  entry.state = Entry::State::kWithdrawn;
  if (!entry.ripe)
    alarms_.erase({entry.admitted + options_.batch_delay, entry.serial, Alarm::kRipe});
  if (entry.job.deadline != absl::InfiniteFuture()) {
    alarms_.erase({entry.job.deadline, entry.serial, Alarm::kDeadline});
  }
}

// Lets the jobs behind `entry` go: now, or once those before it have ended.
void Scheduler::Release(Entry& entry) {
  entry.state = Entry::State::kOver;
  if (entry.blocked()) return;
  std::vector<std::shared_ptr<Hazards::Node>> unblocked;
  hazards_.Release(entry, unblocked);
  for (size_t i = 0; i < unblocked.size(); ++i) {
    const EntryPtr next = std::static_pointer_cast<Entry>(unblocked[i]);
    if (next->state == Entry::State::kBlocked) Enqueue(next);
    if (next->state == Entry::State::kOver) hazards_.Release(*next, unblocked);
  }
}

// Tells the listeners of withdrawn or refused jobs their outcomes.
void Scheduler::Finish(std::span<const EntryPtr> entries) {
  auto release = [&](bool successes) {
    auto concerned = [&](const EntryPtr& entry) { return entry->outcome.status.ok() == successes; };
    if (std::ranges::none_of(entries, concerned)) return;
    const absl::MutexLock lock(mutex_);
    for (const EntryPtr& entry : entries) {
      if (concerned(entry)) Release(*entry);
    }
    WakeWorker();
  };
  jobs_ -= std::ranges::count_if(
      entries, [](const EntryPtr& entry) { return entry->state == Entry::State::kWithdrawn; });
  release(/*successes=*/true);
  for (const EntryPtr& entry : entries)
    entry->job.listener->Done(entry->outcome, entry->job.program);
  release(/*successes=*/false);
  // Memory goes back before the replies leave, so that a caller sees its own share returned.
  for (const EntryPtr& entry : entries) entry->job.program = {};
  for (const EntryPtr& entry : entries) std::exchange(entry->job.listener, nullptr)->Flush();
}

Scheduler::Queue* Scheduler::QueueFor(const Worker& worker) {
  auto ripe = [](const Queue& queue) { return !queue.empty() && queue.front()->ripe; };
  if (worker.takes_long && ripe(long_jobs_)) return &long_jobs_;
  // Beside a long job, only the urgent lane's kernels get onto the device promptly.
  const bool leave_to_urgent_lane = worker.takes_long && long_runs_ > 0;
  return ripe(short_jobs_) && !leave_to_urgent_lane ? &short_jobs_ : nullptr;
}

// Wakes one worker that would find work. Each worker calls this again once it has taken its batch.
void Scheduler::WakeWorker() {
  if (spinner_ != nullptr && QueueFor(*spinner_) != nullptr) {
    spinner_->signalled = true;
    return;
  }
  for (Worker& worker : workers_) {
    if (!worker.asleep || QueueFor(worker) == nullptr) continue;
    if (!worker.signalled.exchange(true)) worker.wake.Signal();
    return;
  }
}

void Scheduler::WaitForWork(Worker& worker) {
  worker.signalled = false;
  if (spinner_ == nullptr) {
    spinner_ = &worker;
    mutex_.unlock();
    const auto until = std::chrono::steady_clock::now() + absl::ToChronoNanoseconds(options_.spin);
    while (!worker.signalled && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    mutex_.lock();
    spinner_ = nullptr;
  }
  worker.asleep = true;
  while (!worker.signalled) worker.wake.Wait(&mutex_);
  worker.asleep = false;
}

Scheduler::Batch Scheduler::TakeBatch(Queue& queue) {
  const Entry& first = *queue.front();
  Batch batch = {.entries = {queue.front()}, .is_long = first.is_long()};
  for (size_t way = 0; way < kMergings.size() && batch.entries.size() == 1; ++way) {
    if (!first.keys[way]) continue;
    batch.merging = kMergings[way];
    int64_t bytes_left = kBatchBytes - first.job.cost.upload_bytes - first.job.cost.reply_bytes;
    double seconds_left =
        std::max(kBatchSeconds, first.job.cost.seconds) - first.job.cost.own_seconds;
    auto it = std::next(queue.begin());
    for (int seen = 0; it != queue.end() && seen < kMergeHorizon; ++it, ++seen) {
      if (!(*it)->keys[way].Matches(first.keys[way])) continue;
      const Cost& cost = (*it)->job.cost;
      bytes_left -= cost.upload_bytes + cost.reply_bytes;
      seconds_left -= batch.merging == Merging::kJoinLists ? cost.seconds : cost.own_seconds;
      if (bytes_left < 0 || seconds_left < 0) break;
      batch.entries.push_back(*it);
    }
  }
  for (const EntryPtr& entry : batch.entries) Withdraw(*entry);
  return batch;
}

void Scheduler::Work(Worker& worker) {
  const absl::MutexLock lock(mutex_);
  while (!stopping_) {
    Queue* queue = QueueFor(worker);
    if (queue == nullptr) {
      WakeWorker();  // The signal may have been for work that only another lane can take.
      WaitForWork(worker);
      continue;
    }
    Batch batch = TakeBatch(*queue);
    const bool is_long = batch.is_long;
    long_runs_ += is_long;
    WakeWorker();
    mutex_.unlock();
    RunOn(*worker.lane, batch);
    batch = {};
    mutex_.lock();
    long_runs_ -= is_long;
  }
}

void Scheduler::RunOn(Lane& lane, Batch& batch) {
  const absl::Time start = clock_.TimeNow();
  std::vector<Entry*> entries;
  std::vector<Job*> jobs;
  for (const EntryPtr& entry : batch.entries) {
    entry->outcome.status =
        entry->job.deadline <= start ? Expired() : entry->job.listener->MayRun(entry->job.program);
    if (!entry->outcome.status.ok()) continue;
    entries.push_back(entry.get());
    jobs.push_back(&entry->job);
  }

  const std::vector<Run> runs = RunBatch(lane, batch.merging, jobs);
  const absl::Duration busy = clock_.TimeNow() - start;
  auto entry = entries.begin();
  for (const auto& [members, report] : runs) {
    const int size = static_cast<int>(members.size());
    if (report.ok() && options_.on_run) options_.on_run(size, *report, busy / runs.size());
    for (const Job* job : members) {
      Outcome& outcome = (*entry)->outcome;
      outcome = {report.status(), start - (*entry++)->admitted, size};
      if (!report.ok()) continue;
      outcome.status = CheckResults(job->program);
      outcome.report = &*report;
    }
  }
  Finish(batch.entries);
}

void Scheduler::SetAlarm(const EntryPtr& entry, absl::Time time, Alarm alarm) {
  alarms_.emplace(AlarmKey(time, entry->serial, alarm), entry);
  if (time >= next_alarm_) return;
  next_alarm_ = time;
  const absl::MutexLock lock(alarm_mutex_);
  alarms_changed_ = true;
}

void Scheduler::RingAlarms() {
  while (true) {
    std::vector<EntryPtr> expired;
    absl::Time next;
    {
      const absl::MutexLock lock(mutex_);
      if (stopping_) return;
      const absl::Time now = clock_.TimeNow();
      while (!alarms_.empty() && std::get<absl::Time>(alarms_.begin()->first) <= now) {
        const auto alarm = alarms_.extract(alarms_.begin());
        const EntryPtr& entry = alarm.mapped();
        if (std::get<Alarm>(alarm.key()) == Alarm::kRipe) {
          entry->ripe = true;
        } else {
          Withdraw(*entry);
          entry->outcome.status = Expired();
          expired.push_back(entry);
        }
      }
      WakeWorker();
      next =
          alarms_.empty() ? absl::InfiniteFuture() : std::get<absl::Time>(alarms_.begin()->first);
      next_alarm_ = next;
    }
    Finish(expired);
    expired.clear();

    const absl::MutexLock lock(alarm_mutex_);
    clock_.AwaitWithDeadline(&alarm_mutex_, absl::Condition(&alarms_changed_), next);
    alarms_changed_ = false;
  }
}

}  // namespace gemmd::server
