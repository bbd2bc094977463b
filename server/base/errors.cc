#include "server/base/errors.h"

#include <absl/strings/cord.h>
#include <absl/strings/escaping.h>

namespace gemmd::server {
namespace {

constexpr std::string_view kReasonKey = "gemmd/reason";
constexpr std::string_view kRetryDelayKey = "gemmd/retry_delay";

}  // namespace

absl::Status WithReason(absl::Status status, Reason reason) {
  status.SetPayload(kReasonKey, absl::Cord(std::string(1, static_cast<char>(reason))));
  return status;
}

Reason ReasonOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kReasonKey);
  return payload ? static_cast<Reason>((*payload)[0]) : Reason::kNone;
}

absl::StatusCode CodeOf(Reason reason) {
  using enum Reason;
  switch (reason) {
    case kInvalidField:
      return absl::StatusCode::kInvalidArgument;
    case kOutOfBounds:
    case kDeviceCheck:
      return absl::StatusCode::kOutOfRange;
    case kBufferNotFound:
    case kWrongInstance:
    case kLeaseExpired:
    case kProgramNotFound:
      return absl::StatusCode::kNotFound;
    case kBufferSealed:
    case kBufferBusy:
    case kFeatureDisabled:
      return absl::StatusCode::kFailedPrecondition;
    case kLimitExceeded:
    case kReplyTooLarge:
    case kOverloaded:
    case kOutOfMemory:
      return absl::StatusCode::kResourceExhausted;
    case kDependencyFailed:
    case kRepeatedRequest:
      return absl::StatusCode::kAborted;
    case kShuttingDown:
    case kDeviceFailed:
    case kStreamExpired:
      return absl::StatusCode::kUnavailable;
    case kBadCredentials:
      return absl::StatusCode::kUnauthenticated;
    case kNotAnOperator:
      return absl::StatusCode::kPermissionDenied;
    case kNone:
    case kExecutionFailed:
      break;
  }
  return absl::StatusCode::kInternal;
}

absl::Status WithRetryDelay(absl::Status status, absl::Duration delay) {
  status.SetPayload(kRetryDelayKey, absl::Cord(absl::FormatDuration(delay)));
  return status;
}

std::optional<absl::Duration> RetryDelayOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kRetryDelayKey);
  absl::Duration delay;
  if (!payload || !absl::ParseDuration(std::string(*payload), &delay)) return std::nullopt;
  return delay;
}

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 255;
  if (text.size() <= kLongest) return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text), "\"");
  // The cut may split a character, so every byte beyond ASCII is escaped.
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kLongest)), "\"...");
}

}  // namespace gemmd::server
