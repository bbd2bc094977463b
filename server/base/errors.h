// Statuses that carry one of the API's error reasons.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>
#include <absl/time/time.h>

namespace gemmd::server {

// The numbers are those of the API's ErrorReason, which says what each means.
enum class Reason : char {
  kNone,
  kInvalidField,
  kOutOfBounds,
  kBufferNotFound,
  kWrongInstance,
  kLeaseExpired,
  kBufferSealed,
  kBufferBusy,
  kLimitExceeded,
  kReplyTooLarge,
  kOverloaded,
  kOutOfMemory,
  kDeviceCheck,
  kExecutionFailed,
  kDependencyFailed,
  kRepeatedRequest,
  kShuttingDown,
  kFeatureDisabled,
  kBadCredentials,
  kNotAnOperator,
  kDeviceFailed,
  kStreamExpired,
  kProgramNotFound,
};

absl::Status WithReason(absl::Status status, Reason reason);
Reason ReasonOf(const absl::Status& status);
absl::StatusCode CodeOf(Reason reason);

// A status with the reason's canonical code, and a message that joins `parts`.
template <typename... Parts>
[[gnu::cold, gnu::noinline]] absl::Status Error(Reason reason, const Parts&... parts) {
  return WithReason({CodeOf(reason), absl::StrCat(parts...)}, reason);
}

// How long the caller should wait before it sends a refused call again.
absl::Status WithRetryDelay(absl::Status status, absl::Duration delay);
std::optional<absl::Duration> RetryDelayOf(const absl::Status& status);

// A client's text, made safe and short enough for a message or a log line.
std::string Quoted(std::string_view text);

}  // namespace gemmd::server
