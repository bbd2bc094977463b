// Spreads one op over the cores. The op fixes its parts, so its bits do not depend on how many
// threads happen to be free.
#pragma once

#include <cstdint>

#include <absl/functional/function_ref.h>

namespace gemmd::server::cpu {

// Calls `worker` on this thread and on up to `threads - 1` new ones, and waits for them all. The
// workers share out the parts among themselves. Passes on an exception.
void RunOnThreads(int64_t threads, absl::FunctionRef<void()> worker);

}  // namespace gemmd::server::cpu
