// How calls fail.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

namespace gemmd {

// gRPC's canonical status codes, with their numbers.
enum class ErrorCode : uint8_t {
  kCancelled = 1,
  kUnknown,
  kInvalidArgument,
  kDeadlineExceeded,
  kNotFound,
  kAlreadyExists,
  kPermissionDenied,
  kResourceExhausted,
  kFailedPrecondition,
  kAborted,
  kOutOfRange,
  kUnimplemented,
  kInternal,
  kUnavailable,
  kDataLoss,
  kUnauthenticated,
};

// The API's ErrorReason, with its numbers. A newer server may send others.
enum class ErrorReason : uint8_t {
  kUnspecified,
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

// "INVALID_ARGUMENT", "NOT_FOUND", ...
std::string_view NameOf(ErrorCode code);

// What the library throws. what() is the message, which names the field at fault.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, ErrorReason reason = ErrorReason::kUnspecified,
        std::optional<std::chrono::nanoseconds> retry_delay = {})
      : std::runtime_error(message), code_(code), reason_(reason), retry_delay_(retry_delay) {}

  ErrorCode code() const { return code_; }
  ErrorReason reason() const { return reason_; }
  // How long an overloaded server asks the caller to wait.
  std::optional<std::chrono::nanoseconds> retry_delay() const { return retry_delay_; }

 private:
  ErrorCode code_;
  ErrorReason reason_;
  std::optional<std::chrono::nanoseconds> retry_delay_;
};

// What a callback receives: a value, or the reason that there is none.
template <typename T>
class Outcome {
 public:
  explicit Outcome(T&& value) : state_(std::move(value)) {}
  explicit Outcome(const Error& error) : state_(error) {}

  bool ok() const { return state_.index() == 0; }
  // Requires !ok().
  const Error& error() const { return std::get<Error>(state_); }
  // Throws the error if there is one.
  T& value() {
    if (!ok()) throw Error(error());
    return std::get<T>(state_);
  }

 private:
  std::variant<T, Error> state_;
};

}  // namespace gemmd
