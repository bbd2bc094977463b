// Keeps calls that touch one buffer in order while some of them are not yet the server's to order.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/inlined_vector.h>

#include "client/cpp/wire/footprint.h"

namespace gemmd::client {

// The name by which other calls may reach the buffer, or "".
std::string AliasOf(const BufferRef& buffer);

// A call's place in an Ordering.
class Turn {
 public:
  bool entered() const { return !keys_.empty(); }
  bool blocked() const { return blockers_ > 0; }
  // Whether an earlier write that it needs has failed.
  bool missed_write() const { return missed_write_; }

 private:
  friend class Ordering;

  struct Follower {
    std::shared_ptr<Turn> turn;
    bool needs_write;
  };

  absl::InlinedVector<std::string, 2> keys_;  // The ids and names of its buffers.
  std::vector<Follower> followers_;
  int blockers_ = 0;
  bool missed_write_ = false;
};

// Coarser than the server's rule: it knows buffers, not their byte ranges. Not thread-safe.
class Ordering {
 public:
  bool empty() const { return buffers_.empty(); }

  // Blocks `turn` until the earlier ones that share a buffer with it, either of them writing, have
  // left. Requires that it has a buffer, and lives until it leaves.
  void Enter(const std::shared_ptr<Turn>& turn, const Footprint& footprint);
  // Requires that it has entered and is not blocked. Returns those that it was the last to block.
  std::vector<std::shared_ptr<Turn>> Leave(Turn& turn, bool failed);

 private:
  struct Users {
    Turn* writer = nullptr;              // The latest.
    absl::flat_hash_set<Turn*> readers;  // Those after it.
  };

  absl::flat_hash_map<std::string, Users> buffers_;  // By id, and by name.
};

}  // namespace gemmd::client
