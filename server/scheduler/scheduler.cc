#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <chrono>

#include "server/base/errors.h"
#include "server/base/fair_share.h"

namespace gemmd::server {
namespace {

// Estimates are rough, so a job is admitted only if it should end within this part of its time.
constexpr double kDeadlineMargin = 0.75;
// Each takes about a kilobyte, and no other limit counts jobs that have ended.
constexpr int64_t kMostLinks = 1 << 16;

// The estimate of the longest job that may keep a caller's thread.
constexpr double kMostBorrowedSeconds = 2e-3;

// Half the queue should have left by then, so the lanes are still busy when the caller is back.
absl::Duration DelayFor(absl::Duration wait) {
  return std::clamp(wait / 2, absl::Milliseconds(5), absl::Seconds(5));
}

// With several lanes for long jobs, one stays free for another tenant.
int MostMarathons(int lanes, bool many_tenants) {
  return many_tenants ? std::max(lanes - 2, 1) : lanes;
}

EntryPtr EntryFor(Job job) {
  auto entry = std::make_shared<Entry>();
  entry->job = std::move(job);
  return entry;
}

Footprint FootprintOf(const Job& job) { return FootprintOf(job.program->ranges(), job.bindings); }

absl::Status NotStarted() {
  return absl::CancelledError("the call was cancelled before it started");
}

absl::Status Expired() {
  return absl::DeadlineExceededError("the deadline passed before the call could start");
}

}  // namespace

Scheduler::Scheduler(Compiler& compiler, const Speeds& speeds,
                     std::vector<std::unique_ptr<Lane>> lanes, absl::Clock& clock, Options options)
    : clock_(clock),
      options_(std::move(options)),
      watchdog_(lanes.size(), options_.hang_timeout),
      short_jobs_(0),
      long_jobs_(MostMarathons(static_cast<int>(lanes.size()), options_.many_tenants)),
      workers_(lanes.size()) {
  workers_.front().takes_long = lanes.size() == 1;
  for (size_t i = 0; i < lanes.size(); ++i) {
    workers_[i].index = i;
    workers_[i].runner.emplace(compiler, speeds, std::move(lanes[i]));
    workers_[i].thread = std::thread(&Scheduler::Work, this, std::ref(workers_[i]));
  }
  alarm_thread_ = std::thread(&Scheduler::RingAlarms, this);
}

Scheduler::~Scheduler() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    closed_.Update(Error(Reason::kShuttingDown, "the server is stopping"));
    for (Worker& worker : workers_) {
      worker.signalled = true;
      worker.wake.Signal();
    }
    const absl::MutexLock alarm_lock(alarm_mutex_);
    alarms_changed_ = true;
  }
  alarm_thread_.join();
  for (Worker& worker : workers_) worker.thread.join();

  FailWaitingJobs();
}

void Scheduler::FailWaitingJobs() {
  // Failing one job may unblock others, which then turn up in the queues.
  while (true) {
    EntryPtr entry;
    {
      const absl::MutexLock lock(mutex_);
      entry = short_jobs_.Any();
      if (!entry) entry = long_jobs_.Any();
      if (!entry) return;
      Withdraw(*entry);
      entry->outcome.status = closed_;
    }
    Finish({&entry, 1});
  }
}

void Scheduler::Fail(const absl::Status& why) {
  {
    const absl::MutexLock lock(mutex_);
    closed_.Update(why);
    failed_ = true;
  }
  FailWaitingJobs();
}

absl::Status Scheduler::Health() {
  if (!failed_) {
    const std::optional<size_t> lane = watchdog_.FindHung(clock_.TimeNow());
    if (!lane) return absl::OkStatus();
    Fail(Error(Reason::kDeviceFailed, "lane ", *lane, " has made no progress for over ",
               options_.hang_timeout, " (hang_timeout)"));
  }
  const absl::MutexLock lock(mutex_);
  return closed_;
}

int64_t Scheduler::JobsOf(std::string_view tenant) {
  const absl::MutexLock lock(mutex_);
  return short_jobs_.LineOf(tenant).jobs + long_jobs_.LineOf(tenant).jobs;
}

absl::Duration Scheduler::RetryDelay(std::string_view tenant) {
  const absl::MutexLock lock(mutex_);
  return DelayFor(WaitOf(tenant));
}

absl::Duration Scheduler::WaitOf(std::string_view tenant) {
  return std::max(calibration_.TimeFor(long_jobs_.SecondsAhead(long_jobs_.LineOf(tenant))),
                  absl::Seconds(short_jobs_.SecondsAhead(short_jobs_.LineOf(tenant))));
}

std::vector<Scheduler::Ticket> Scheduler::Submit(std::span<Job> jobs) {
  std::vector<EntryPtr> entries;
  std::vector<Footprint> footprints;
  for (Job& job : jobs) {
    footprints.push_back(FootprintOf(job));
    entries.push_back(EntryFor(std::move(job)));
  }
  std::vector<Ticket> tickets(entries.begin(), entries.end());

  std::vector<EntryPtr> failed;
  const absl::Time now = clock_.TimeNow();
  {
    const absl::MutexLock lock(mutex_);
    for (size_t i = 0; i < entries.size(); ++i) {
      entries[i]->outcome.status = Admit(entries[i], std::move(footprints[i]), now);
      entries[i]->outcome.status.ok() ? Queue(entries[i]) : failed.push_back(entries[i]);
    }
    WakeWorker();
  }
  if (!failed.empty()) Finish(failed);
  return tickets;
}

Scheduler::Ticket Scheduler::RunOrSubmit(Job job) {
  Footprint footprint = FootprintOf(job);
  const EntryPtr entry = EntryFor(std::move(job));
  const absl::Time now = clock_.TimeNow();
  {
    const absl::MutexLock lock(mutex_);
    entry->outcome.status = Admit(entry, std::move(footprint), now);
    if (entry->outcome.status.ok()) {
      if (Worker* worker = LaneToBorrow(*entry)) {
        FairQueue::Batch batch = QueueOf(*entry).Alone(entry);
        RunUnlocked(*worker, QueueOf(*entry), batch);
      } else {
        Queue(entry);
      }
      WakeWorker();
      return entry;
    }
  }
  Finish({&entry, 1});
  return entry;
}

// Beside a long job even a short one may wait for the device, which the caller's thread must not.
Scheduler::Worker* Scheduler::LaneToBorrow(const Entry& entry) {
  if (entry.job.cost.seconds > kMostBorrowedSeconds || entry.blocked() || !entry.ripe ||
      !entry.job.program->is_compiled() || calibration_.running() > 0 || !short_jobs_.empty() ||
      !long_jobs_.empty()) {
    return nullptr;
  }
  const auto free = std::ranges::find_if(workers_, [&](const Worker& worker) {
    return !worker.busy && (worker.takes_long || !entry.is_long());
  });
  return free != workers_.end() ? &*free : nullptr;
}

// A refused job takes its place among the hazards too, so that jobs submitted along with it cannot
// start before its listener knows. That is needless when all of them are refused.
absl::Status Scheduler::Admit(const EntryPtr& entry, Footprint footprint, absl::Time now) {
  if (LeftTooManyLinks(entry->job.tenant())) {
    return WithRetryDelay(
        Error(Reason::kOverloaded,
              "too many of the tenant's calls have been refused or given up behind one that is "
              "still unfinished; try again later"),
        DelayFor(WaitOf(entry->job.tenant())));
  }
  hazards_.Add(entry, std::move(footprint));
  if (!closed_.ok()) return closed_;
  if (entry->job.deadline <= now) return Expired();
  entry->line = &QueueOf(*entry).LineOf(entry->job.tenant());
  if (absl::Status room = CheckRoom(*entry, now); !room.ok()) {
    return WithRetryDelay(std::move(room), DelayFor(WaitOf(entry->job.tenant())));
  }
  ++jobs_;
  ++entry->line->jobs;
  entry->line->waiting_seconds += entry->job.cost.seconds;
  entry->admitted = now;
  entry->serial = admitted_++;
  entry->state = Entry::State::kBlocked;
  entry->ripe = options_.batch_delay <= absl::ZeroDuration();
  return absl::OkStatus();
}

// Makes an admitted job wait for its turn.
void Scheduler::Queue(const EntryPtr& entry) {
  if (!entry->ripe) SetAlarm(entry, entry->admitted + options_.batch_delay, Alarm::kRipe);
  if (entry->job.deadline != absl::InfiniteFuture()) {
    SetAlarm(entry, entry->job.deadline, Alarm::kDeadline);
  }
  if (!entry->blocked()) Enqueue(entry);
}

bool Scheduler::LeftTooManyLinks(std::string_view tenant) const {
  const auto links = links_.find(tenant);
  return links != links_.end() && links->second >= kMostLinks;
}

absl::Status Scheduler::CheckRoom(const Entry& entry, absl::Time now) {
  const Job& job = entry.job;
  if (jobs_ >= options_.max_jobs) {
    return Error(Reason::kOverloaded, "the queue holds its limit of ", options_.max_jobs,
                 " requests (max_queued_requests); try again later");
  }
  // Below half of the limit, every tenant is within its share.
  if (options_.many_tenants && 2 * (jobs_ + 1) > options_.max_jobs) {
    const int64_t own =
        short_jobs_.LineOf(job.tenant()).jobs + long_jobs_.LineOf(job.tenant()).jobs;
    if (!WithinFairShare(1, own, jobs_, options_.max_jobs)) {
      return Error(Reason::kOverloaded, "the queue holds ", own,
                   " requests of the tenant, its share of ", options_.max_jobs,
                   " (max_queued_requests); try again later");
    }
  }
  // Otherwise, under overload, every job would start just before its deadline and end after it.
  // Short jobs merge, so their estimates do not add up to a wait.
  if (!entry.is_long() || job.deadline == absl::InfiniteFuture()) return absl::OkStatus();
  const double ahead = long_jobs_.SecondsAhead(*entry.line);
  const absl::Duration needed = calibration_.TimeFor(ahead + job.cost.seconds);
  if (ahead < job.cost.seconds / 2 || needed <= (job.deadline - now) * kDeadlineMargin) {
    return absl::OkStatus();
  }
  return Error(Reason::kOverloaded, "behind the calls that are waiting, this one would take about ",
               absl::Ceil(needed, absl::Milliseconds(1)),
               ", too near its deadline; try again later");
}

void Scheduler::Cancel(const Ticket& ticket) {
  const EntryPtr entry = ticket.lock();
  if (!entry) return;
  {
    const absl::MutexLock lock(mutex_);
    entry->cancelled = true;
    if (!entry->waiting()) return;
    Withdraw(*entry);
  }
  entry->outcome.status = NotStarted();
  Finish({&entry, 1});
}

void Scheduler::Enqueue(const EntryPtr& entry) {
  QueueOf(*entry).Push(entry);
  entry->state = Entry::State::kReady;
}

// The caller holds a reference to `entry`, and goes on to finish it.
void Scheduler::Withdraw(Entry& entry) {
  if (entry.state == Entry::State::kReady) QueueOf(entry).Erase(entry);
  entry.line->waiting_seconds -= entry.job.cost.seconds;
  entry.state = Entry::State::kWithdrawn;
  if (!entry.ripe)
    alarms_.erase({entry.admitted + options_.batch_delay, entry.serial, Alarm::kRipe});
  if (entry.job.deadline != absl::InfiniteFuture()) {
    alarms_.erase({entry.job.deadline, entry.serial, Alarm::kDeadline});
  }
}

// Lets the jobs behind `entry` go: now, or once those before it have ended.
void Scheduler::Release(Entry& entry) {
  // Sums of estimates drift, so an empty line starts anew.
  if (entry.state == Entry::State::kWithdrawn && --entry.line->jobs == 0)
    entry.line->waiting_seconds = 0;
  entry.state = Entry::State::kOver;
  if (entry.blocked()) {
    links_[entry.job.tenant()] += entry.extents();
    return;
  }
  std::vector<std::shared_ptr<Hazards::Node>> unblocked;
  hazards_.Release(entry, unblocked);
  for (size_t i = 0; i < unblocked.size(); ++i) {
    const EntryPtr next = std::static_pointer_cast<Entry>(unblocked[i]);
    if (next->state == Entry::State::kBlocked) Enqueue(next);
    if (next->state != Entry::State::kOver) continue;
    int64_t& links = links_[next->job.tenant()];
    links -= next->extents();
    if (links == 0) links_.erase(next->job.tenant());
    hazards_.Release(*next, unblocked);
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
  for (const EntryPtr& entry : entries) entry->job.listener->Done(entry->outcome, entry->job);
  release(/*successes=*/false);
  // Memory goes back before the replies leave, so that a caller sees its own share returned.
  for (const EntryPtr& entry : entries) {
    entry->job.program = nullptr;
    entry->job.bindings = {.tenant = entry->job.tenant()};
  }
  for (const EntryPtr& entry : entries) std::exchange(entry->job.listener, nullptr)->Flush();
}

FairQueue* Scheduler::QueueFor(const Worker& worker) {
  if (worker.busy) return nullptr;
  if (worker.takes_long && long_jobs_.Next() != nullptr) return &long_jobs_;
  // Beside a long job, only the urgent lane's kernels get onto the device promptly.
  const bool leave_to_urgent_lane = worker.takes_long && calibration_.running() > 0;
  return short_jobs_.Next() != nullptr && !leave_to_urgent_lane ? &short_jobs_ : nullptr;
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

void Scheduler::Work(Worker& worker) {
  const absl::MutexLock lock(mutex_);
  while (!stopping_) {
    FairQueue* queue = QueueFor(worker);
    if (queue == nullptr) {
      WakeWorker();  // The signal may have been for work that only another lane can take.
      WaitForWork(worker);
      continue;
    }
    FairQueue::Batch batch = queue->Gather(*queue->Next());
    RunUnlocked(worker, *queue, batch);
  }
}

// Lets go of the mutex while the batch runs.
void Scheduler::RunUnlocked(Worker& worker, FairQueue& queue, FairQueue::Batch& batch) {
  for (const EntryPtr& entry : batch.entries) Withdraw(*entry);
  const bool is_long = &queue == &long_jobs_;
  const absl::Time start = clock_.TimeNow();
  const double begun = is_long ? calibration_.Begin(start) : 0;
  worker.busy = true;
  WakeWorker();
  mutex_.unlock();

  RunOn(worker, batch);
  batch.entries.clear();

  mutex_.lock();
  worker.busy = false;
  const absl::Time end = clock_.TimeNow();
  FairQueue::Settle(batch, is_long ? calibration_.End(begun, batch.seconds(), end)
                                   : absl::ToDoubleSeconds(end - start));
}

void Scheduler::RunOn(Worker& worker, const FairQueue::Batch& batch) {
  const absl::Time start = clock_.TimeNow();
  watchdog_.Beat(worker.index, start, batch.seconds());
  absl::InlinedVector<Entry*, 1> entries;
  absl::InlinedVector<Invocation, 1> calls;
  for (const EntryPtr& entry : batch.entries) {
    Job& job = entry->job;
    entry->outcome.status = failed_                 ? Health()
                            : job.deadline <= start ? Expired()
                                                    : job.listener->BeforeRun(job);
    if (!entry->outcome.status.ok()) continue;
    entries.push_back(entry.get());
    calls.push_back({job.program.get(), &job.bindings});
  }

  // Compiling is the host's work, so however long it takes, the device has not hung.
  auto while_compiling = [&] {
    watchdog_.Rest(worker.index);
    const absl::Time now = clock_.TimeNow();
    if (std::ranges::all_of(entries, [&](const Entry* e) { return e->job.deadline <= now; }))
      return Expired();
    return std::ranges::all_of(entries, [](const Entry* e) { return e->cancelled.load(); })
               ? NotStarted()
               : absl::OkStatus();
  };
  auto while_running = [&](double seconds) {
    watchdog_.Beat(worker.index, clock_.TimeNow(), seconds);
    return std::ranges::all_of(entries,
                               [](const Entry* e) { return e->cancelled && e->stoppable(); })
               ? absl::CancelledError("the call was cancelled; destinations may have been written")
               : absl::OkStatus();
  };
  const BatchRunner::Runs runs =
      worker.runner->Run(batch.merging, calls, while_compiling, while_running);
  watchdog_.Rest(worker.index);

  const absl::Duration busy = clock_.TimeNow() - start;
  auto next = entries.begin();
  for (const auto& [size, executable, report] : runs) {
    if (!report.ok() && ReasonOf(report.status()) == Reason::kDeviceFailed) Fail(report.status());
    const std::span served(std::exchange(next, next + size), size);
    int batch_size = 0;
    for (const Entry* entry : served) batch_size += entry->job.bindings.calls;
    if (report.ok() && options_.on_run) {
      options_.on_run(batch_size, served[0]->job.bindings.repeat, *executable, *report,
                      busy / runs.size());
    }
    for (Entry* entry : served) {
      entry->outcome = {report.status(), start - entry->admitted, batch_size};
      if (!report.ok()) continue;
      entry->outcome.status = entry->job.program->CheckResults(entry->job.bindings);
      entry->outcome.report = &*report;
      entry->outcome.executable = executable.get();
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
