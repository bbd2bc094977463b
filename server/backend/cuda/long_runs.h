// The runs that have launches long enough to be in the way of others.
#pragma once

#include <cstdint>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace gemmd::server {

// Thread-safe.
class LongRuns {
 public:
  // Waits while something runs alone.
  void Begin() {
    const absl::MutexLock lock(mutex_, absl::Condition(&open_));
    ++count_;
    ++begun_;
  }
  void End() {
    const absl::MutexLock lock(mutex_);
    --count_;
  }
  bool any() const {
    const absl::MutexLock lock(mutex_);
    return count_ > 0;
  }

  // Calls `f`, and returns whether no other long run was under way meanwhile.
  bool Watch(absl::FunctionRef<void()> f) const {
    const auto look = [this] {
      const absl::MutexLock lock(mutex_);
      return std::pair(count_, begun_);
    };
    const auto before = look();
    f();
    return before.first == 0 && look() == before;
  }

  // The same for a caller that is in a long run. It keeps new ones from beginning, and first waits
  // up to `patience` for the others to end.
  bool RunAlone(absl::Duration patience, absl::FunctionRef<void()> f) {
    absl::ReleasableMutexLock lock(mutex_);
    --count_;  // Another caller may be waiting for this one.
    mutex_.Await(absl::Condition(&open_));
    open_ = false;
    ++count_;
    const auto only_one = [this] { return count_ == 1; };
    const bool alone = mutex_.AwaitWithTimeout(absl::Condition(&only_one), patience);
    lock.Release();
    f();
    const absl::MutexLock again(mutex_);
    open_ = true;
    return alone;
  }

 private:
  mutable absl::Mutex mutex_;
  int count_ = 0;
  uint64_t begun_ = 0;
  bool open_ = true;
};

}  // namespace gemmd::server
