// The CPU backend's memory.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "server/base/memory.h"

namespace gemmd::server {

// Zeros. The pages of a large block cost nothing until they are touched, and go back to the system
// with it.
absl::StatusOr<std::unique_ptr<Memory>> AllocateOnHost(int64_t bytes);

}  // namespace gemmd::server
