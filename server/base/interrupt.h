// How long work on the host learns that nobody wants its result any more.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

namespace gemmd::server {

// Asked at short intervals. The work ends with the error, if there is one.
using Interrupt = absl::FunctionRef<absl::Status()>;

inline absl::Status NeverInterrupt() { return absl::OkStatus(); }

}  // namespace gemmd::server
