// How the time that runs take compares with their estimates.
#pragma once

#include <absl/time/time.h>

namespace gemmd::server {

// Runs that overlap share the device, so they divide the time that passes between them. Not
// thread-safe.
class RunTimeCalibration {
 public:
  int running() const { return running_; }

  // Returns what End needs.
  double Begin(absl::Time now) {
    Advance(now);
    ++running_;
    return shared_seconds_;
  }

  // Returns the run's part of the time since it began.
  double End(double begun, double estimate, absl::Time now) {
    Advance(now);
    --running_;
    const double seconds = shared_seconds_ - begun;
    taken_ = taken_ * kMemory + seconds;
    estimated_ = estimated_ * kMemory + estimate;
    return seconds;
  }

  // How long work with this estimate would take, going by the last few dozen runs.
  absl::Duration TimeFor(double estimate) const {
    return absl::Seconds(estimated_ > 0 ? estimate * taken_ / estimated_ : estimate);
  }

 private:
  static constexpr double kMemory = 0.95;

  void Advance(absl::Time now) {
    if (running_ > 0 && now > last_)
      shared_seconds_ += absl::ToDoubleSeconds(now - last_) / running_;
    last_ = now;
  }

  int running_ = 0;
  absl::Time last_;
  double shared_seconds_ = 0;  // What a run would have had, had it always been there.
  double taken_ = 0;
  double estimated_ = 0;
};

}  // namespace gemmd::server
