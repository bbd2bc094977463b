// A program: a dataflow that no longer changes, with all that can be worked out from it once.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "server/program/bindings.h"
#include "server/program/cost.h"
#include "server/program/executable.h"
#include "server/program/footprint.h"
#include "server/program/merge_key.h"

namespace gemmd::server {

// Any number of calls can share one. Thread-safe.
class Program {
 public:
  Program(Dataflow flow, const Speeds& speeds);

  const Dataflow& flow() const { return flow_; }
  const Cost& cost() const { return cost_; }
  // The operations in its products, by the type of their left operand.
  std::span<const std::pair<DataType, double>> flops() const { return flops_; }
  std::span<const BufferRange> ranges() const { return ranges_; }
  bool writes_buffers() const { return writes_buffers_; }
  // Whether it reads and writes some byte of a buffer, so that it cannot start again.
  bool updates_in_place() const { return updates_in_place_; }
  const MergeKey& merge_key(Merging merging) const { return keys_[static_cast<int>(merging)]; }
  // The best way to run several of its own calls as one, if they can be stacked.
  std::optional<Merging> stacking() const;
  // The slots that have an input or a result, ascending.
  std::span<const int> transfers() const { return transfers_; }

  int64_t host_bytes() const { return host_bytes_; }
  // The same with the largest executable that it would keep.
  int64_t most_host_bytes() const { return host_bytes_ + executable_allowance(); }

  // Compiles it, unless that has been done before. A plan that is far larger than the program is
  // not kept, since whoever keeps the program has not counted it.
  absl::StatusOr<std::shared_ptr<const Executable>> Compiled(Compiler& compiler,
                                                             Interrupt interrupt) const;
  bool is_compiled() const { return compiled_; }

  // The error of the first device check that failed in a run.
  absl::Status CheckResults(const Bindings& bindings) const;

 private:
  int64_t executable_allowance() const { return 4 * host_bytes_ + (16 << 10); }

  const Dataflow flow_;
  const Cost cost_;
  const std::vector<BufferRange> ranges_;
  const bool writes_buffers_;
  const bool updates_in_place_;
  int64_t host_bytes_;
  std::vector<std::pair<DataType, double>> flops_;
  std::vector<int> transfers_;
  std::array<MergeKey, kMergings.size()> keys_;

  mutable absl::Mutex mutex_;  // Orders the lanes that compile it at the same time.
  mutable std::atomic<bool> compiled_ = false;
  mutable std::shared_ptr<const Executable> executable_;  // Set once, before `compiled_`.
};

}  // namespace gemmd::server
