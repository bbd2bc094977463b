// When a call must be over.
#pragma once

#include <chrono>
#include <optional>

#include "gemmd/error.h"

namespace gemmd::client {

using Clock = std::chrono::steady_clock;
using Deadline = std::optional<Clock::time_point>;

inline Deadline DeadlineAfter(std::optional<std::chrono::nanoseconds> timeout) {
  // Longer ones, such as nanoseconds::max(), would overflow the clock.
  if (!timeout || *timeout > std::chrono::years(10)) return std::nullopt;
  return Clock::now() + *timeout;
}

inline Error TimedOut() { return {ErrorCode::kDeadlineExceeded, "the call's timeout has passed"}; }

// gRPC takes deadlines on the wall clock.
inline std::chrono::system_clock::time_point OnWallClock(Clock::time_point time) {
  return std::chrono::system_clock::now() + (time - Clock::now());
}

}  // namespace gemmd::client
