// What one call brings to a program, and takes away from it.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include <absl/container/inlined_vector.h>
#include <absl/strings/cord.h>

#include "server/base/memory.h"

namespace gemmd::server {

// Slots refer to these by index. A small call needs no allocation for them.
struct Bindings {
  // One that is shorter than its slot leaves the rest unspecified.
  absl::InlinedVector<absl::Cord, 4> inputs;
  absl::InlinedVector<std::shared_ptr<Memory>, 4> buffers;
  absl::InlinedVector<absl::Cord, 2> results;  // Set by the run.
  int64_t repeat = 1;                          // How many times the steps run.
  // Above 1, these stand for a pack of calls of a program that stacks: each input and result has
  // that many equal parts. Only the merger takes such bindings.
  int calls = 1;
  std::string_view tenant;  // Who pays for what the device keeps for later runs.
};

}  // namespace gemmd::server
