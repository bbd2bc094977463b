// A clock that moves only when a test moves it. Abseil's packages leave their own out.
#pragma once

#include <atomic>
#include <cstdint>
#include <set>

#include <absl/synchronization/mutex.h>
#include <absl/time/clock_interface.h>

namespace gemmd::test {

class ManualClock final : public absl::Clock {
 public:
  // Every mutex that has been waited on must still exist.
  void AdvanceTime(absl::Duration duration) {
    nanoseconds_ += absl::ToInt64Nanoseconds(duration);
    mutex_.lock();
    const std::set<absl::Mutex*> waited_on = waited_on_;
    mutex_.unlock();
    // Unlocking a mutex makes its waiters look at their conditions again.
    for (absl::Mutex* mutex : waited_on) {
      const absl::MutexLock lock(*mutex);
    }
  }

  absl::Time TimeNow() override { return absl::FromUnixNanos(nanoseconds_); }
  void Sleep(absl::Duration duration) override { AdvanceTime(duration); }
  void SleepUntil(absl::Time time) override { Sleep(time - TimeNow()); }

  bool AwaitWithDeadline(absl::Mutex* mutex, const absl::Condition& condition,
                         absl::Time deadline) override {
    mutex_.lock();
    waited_on_.insert(mutex);
    mutex_.unlock();
    const auto over = [&] { return condition.Eval() || TimeNow() >= deadline; };
    mutex->Await(absl::Condition(&over));
    return condition.Eval();
  }

 private:
  std::atomic<int64_t> nanoseconds_ = 0;
  absl::Mutex mutex_;
  std::set<absl::Mutex*> waited_on_;
};

}  // namespace gemmd::test
