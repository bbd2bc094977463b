// Which failures are tried again, and what makes that safe.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <random>
#include <string>
#include <thread>

#include "client/cpp/deadline.h"
#include "gemmd/error.h"

namespace gemmd::client {

// An id that no other request of any process has.
inline std::string NewRequestId() {
  static const std::string kProcess = [] {
    std::random_device random;
    std::string prefix;
    for (int i = 0; i < 3; ++i) prefix += std::to_string(random()) + "-";
    return prefix;
  }();
  static std::atomic<uint64_t> count = 0;
  return kProcess + std::to_string(count++);
}

inline bool IsTransient(const Error& error) {
  return error.code() == ErrorCode::kUnavailable || error.reason() == ErrorReason::kOverloaded ||
         (error.code() == ErrorCode::kAborted && error.reason() == ErrorReason::kRepeatedRequest);
}

// Calls `attempt` until it returns or fails for good. The pauses add up to about 1.3 seconds, which
// outlasts gRPC's wait between reconnections.
template <typename Attempt>
auto Retry(Deadline deadline, const Attempt& attempt) {
  constexpr std::chrono::milliseconds kLongestPause(640);
  for (std::chrono::milliseconds pause(10);; pause *= 2) {
    try {
      return attempt();
    } catch (const Error& error) {
      const bool time_left = !deadline || Clock::now() + pause < *deadline;
      if (!IsTransient(error) || pause > kLongestPause || !time_left) throw;
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace gemmd::client
