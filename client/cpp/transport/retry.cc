#include "client/cpp/transport/retry.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <random>
#include <thread>

namespace gemmd::client {
namespace {

constexpr Clock::duration kFirstPause = std::chrono::milliseconds(10);
constexpr int kMostRetries = 7;
constexpr Clock::duration kLongestHint = std::chrono::seconds(5);
// A call that kills its server must not go on to kill them all.
constexpr int kMostLosses = 2;

// Up to a quarter longer, so that clients that failed together do not return together.
Clock::duration Spread(Clock::duration pause) {
  thread_local std::minstd_rand random(std::random_device{}());
  return pause + Clock::duration(random() % (pause.count() / 4));
}

}  // namespace

std::string NewRequestId() {
  static const std::string kProcess = [] {
    std::random_device random;
    std::string prefix;
    for (int i = 0; i < 3; ++i) prefix += std::to_string(random()) + "-";
    return prefix;
  }();
  static std::atomic<uint64_t> count = 0;
  return kProcess + std::to_string(count++);
}

Failure Failure::Of(const Error& error) {
  const auto* failure = dynamic_cast<const Failure*>(&error);
  return failure != nullptr ? *failure : Failure(error);
}

bool Failure::is_transient() const {
  return code() == ErrorCode::kUnavailable || reason() == ErrorReason::kOverloaded ||
         (code() == ErrorCode::kAborted && reason() == ErrorReason::kRepeatedRequest);
}

bool Retries::Allow(const Failure& failure, bool roams, bool at_once) {
  if (roams && failure.lost) ++losses_;
  if (failures_ == kMostRetries || losses_ == kMostLosses) return false;
  const Clock::duration hint = std::min(failure.retry_delay().value_or(kFirstPause), kLongestHint);
  const Clock::duration pause = Spread(std::max(kFirstPause * (1 << failures_++), hint));
  // From the failure, so that the calls of a broken stream all wait together.
  due_ = at_once ? failure.time : failure.time + pause;
  return !deadline_ || std::max(due_, Clock::now()) < *deadline_;
}

void Retries::Wait() const { std::this_thread::sleep_until(due_); }

}  // namespace gemmd::client
