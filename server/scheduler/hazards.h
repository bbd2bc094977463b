// Orders jobs that touch the same bytes of a buffer, one of them writing.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>

#include "server/program/footprint.h"

namespace gemmd::server {

// A job waits directly for only the latest writer of each byte, and a writer also for the readers
// since; the rest follows by transitivity. So a job that is given up keeps its place in the order,
// and is released only once it is unblocked.
//
// Exact order can take work that grows as the product of two counts, such as readers and the ranges
// that cut across them. So each range brings a fixed allowance of work to its buffer. A job that
// would overdraw it is ordered as if it wrote the whole buffer, which leaves one segment.
// Not thread-safe.
class Hazards {
 public:
  class Node {
   public:
    bool blocked() const { return blockers_ > 0; }
    // Until it is released.
    int64_t extents() const { return std::ssize(footprint_); }

   private:
    friend class Hazards;
    Footprint footprint_;
    std::vector<std::shared_ptr<Node>> dependents_;
    int64_t blockers_ = 0;
    bool released_ = false;
  };

  // Puts `node` behind every unreleased node that it conflicts with.
  void Add(const std::shared_ptr<Node>& node, Footprint footprint);

  // Ends a node that is not blocked, and appends those that this unblocks.
  void Release(Node& node, std::vector<std::shared_ptr<Node>>& unblocked);

 private:
  struct Segment {
    std::shared_ptr<Node> writer;
    std::vector<std::shared_ptr<Node>> readers;
  };
  struct History {
    // Each segment reaches from its key to the next.
    absl::btree_map<int64_t, Segment> segments = {{0, {}}};
    int64_t live_extents = 0;
    size_t prune_at = 0;
    int64_t allowance = 0;  // In segments and readers.
  };

  // Returns how many segments and readers it visited.
  static int64_t AddExtent(History& history, const Extent& extent,
                           const std::shared_ptr<Node>& node);
  static void Prune(History& history);

  absl::flat_hash_map<const Memory*, History> histories_;
};

}  // namespace gemmd::server
