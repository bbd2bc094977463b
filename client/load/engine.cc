#include "client/load/engine.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace gemmd::load {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

Clock::time_point After(Clock::time_point start, Seconds time) {
  return start + std::chrono::duration_cast<Clock::duration>(time);
}

// Drives one caller. Each has its own lock, so that measuring does not couple them.
class Driver {
 public:
  Driver(Caller& caller, Clock::time_point end) : caller_(caller), end_(end) {}

  void CallInTurn() {
    for (bool go_on = true; go_on;) {
      const Clock::time_point start = Clock::now();
      go_on = Record(start, caller_.Call(calls_++));
    }
  }

  void KeepInFlight(int count) {
    in_flight_ = count;
    for (int i = 0; i < count; ++i) StartChain();
    AwaitCalls();
  }

  void StartOnSchedule(Clock::time_point first, Seconds interval, int most_in_flight) {
    for (int64_t i = 0; After(first, i * interval) < end_; ++i) {
      const Clock::time_point due = After(first, i * interval);
      std::this_thread::sleep_until(due);
      if (in_flight_ >= most_in_flight) {
        ++measured_.skipped;
        continue;
      }
      ++in_flight_;
      caller_.Start(calls_++, [this, due](const Verdict& verdict) {
        Record(due, verdict);
        Leave();
      });
    }
    AwaitCalls();
  }

  void AddTo(Measurement& total) const {
    total.latencies.insert(total.latencies.end(), measured_.latencies.begin(),
                           measured_.latencies.end());
    total.wrong += measured_.wrong;
    total.skipped += measured_.skipped;
    for (const auto& [code, count] : measured_.failures) total.failures[code] += count;
    if (total.first_failure.empty()) total.first_failure = measured_.first_failure;
    total.queue_seconds += measured_.queue_seconds;
    total.copy_in_seconds += measured_.copy_in_seconds;
    total.compute_seconds += measured_.compute_seconds;
    total.copy_out_seconds += measured_.copy_out_seconds;
    total.batch_sizes += measured_.batch_sizes;
  }

 private:
  void StartChain() {
    caller_.Start(calls_++, [this, start = Clock::now()](const Verdict& verdict) {
      if (Record(start, verdict)) return StartChain();
      Leave();
    });
  }

  // Returns whether another call should follow.
  bool Record(Clock::time_point start, const Verdict& verdict) {
    const Clock::time_point now = Clock::now();
    const std::lock_guard lock(mutex_);
    if (const std::optional<Error>& error = verdict.error) {
      ++measured_.failures[error->code()];
      if (measured_.first_failure.empty()) measured_.first_failure = error->what();
      return now < end_ && (error->code() == ErrorCode::kDeadlineExceeded ||
                            error->reason() == ErrorReason::kOverloaded);
    }
    if (verdict.wrong) {
      ++measured_.wrong;
      return now < end_;
    }
    measured_.latencies.push_back(Seconds(now - start).count());
    measured_.queue_seconds += verdict.stats.queue_seconds;
    measured_.copy_in_seconds += verdict.stats.copy_in_seconds;
    measured_.compute_seconds += verdict.stats.compute_seconds;
    measured_.copy_out_seconds += verdict.stats.copy_out_seconds;
    measured_.batch_sizes += verdict.stats.batch_size;
    return now < end_;
  }

  void Leave() {
    const std::lock_guard lock(mutex_);
    if (--in_flight_ == 0) idle_.notify_one();
  }

  void AwaitCalls() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [this] { return in_flight_ == 0; });
  }

  Caller& caller_;
  const Clock::time_point end_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<int> in_flight_ = 0;
  std::mutex mutex_;
  std::condition_variable idle_;
  Measurement measured_;
};

}  // namespace

double Measurement::Latency(double quantile) const {
  if (latencies.empty()) return 0;
  const auto rank = static_cast<size_t>(quantile * static_cast<double>(latencies.size()));
  return latencies[std::min(rank, latencies.size() - 1)];
}

Measurement Drive(const Callers& callers, const Plan& plan) {
  const Clock::time_point start = Clock::now();
  std::deque<Driver> drivers;
  std::vector<std::jthread> threads;
  for (const std::unique_ptr<Caller>& caller : callers) {
    Driver& driver = drivers.emplace_back(*caller, After(start, plan.duration));
    if (plan.mode == Mode::kBlocking) {
      for (int i = 0; i < plan.concurrency; ++i) threads.emplace_back(&Driver::CallInTurn, &driver);
    } else if (plan.mode == Mode::kPipelined) {
      threads.emplace_back(&Driver::KeepInFlight, &driver, plan.concurrency);
    } else {
      const Seconds gap(1 / plan.calls_per_second);
      threads.emplace_back(&Driver::StartOnSchedule, &driver,
                           After(start, gap * (drivers.size() - 1)), gap * callers.size(),
                           plan.concurrency);
    }
  }
  threads.clear();
  Measurement total = {.seconds = Seconds(Clock::now() - start).count()};
  if (plan.mode == Mode::kFixedRate) total.seconds = std::max(total.seconds, plan.duration.count());
  for (const Driver& driver : drivers) driver.AddTo(total);
  std::ranges::sort(total.latencies);
  return total;
}

}  // namespace gemmd::load
