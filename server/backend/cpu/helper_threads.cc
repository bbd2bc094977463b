#include "server/backend/cpu/helper_threads.h"

#include <sched.h>

#include <algorithm>
#include <future>
#include <semaphore>
#include <vector>

#include <absl/cleanup/cleanup.h>

namespace gemmd::server::cpu {
namespace {

// OpenBLAS has room for a few hundred callers at once, and ends the process beyond that.
constexpr int kMostHelpers = 63;

int HelpersForAllLanes() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return 0;
  return std::min(CPU_COUNT(&cores) - 1, kMostHelpers);
}

}  // namespace

void RunOnThreads(int64_t threads, absl::FunctionRef<void()> worker) {
  static std::counting_semaphore<kMostHelpers> spare(HelpersForAllLanes());
  int taken = 0;
  while (taken + 1 < threads && spare.try_acquire()) ++taken;
  const absl::Cleanup give_back = [taken] {
    if (taken > 0) spare.release(taken);
  };
  std::vector<std::future<void>> helpers(taken);
  for (auto& helper : helpers) helper = std::async(worker);
  worker();
  for (auto& helper : helpers) helper.get();
}

}  // namespace gemmd::server::cpu
