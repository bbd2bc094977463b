// Runs the calls of several clients as one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "server/base/lru_cache.h"
#include "server/program/program.h"

namespace gemmd::server {

// One call of a program.
struct Invocation {
  const Program* program;
  Bindings* bindings;
};

// Whether the two can be members of one merged call.
bool CanMerge(Merging merging, const Program& a, const Bindings& a_bindings, const Program& b,
              const Bindings& b_bindings);

// What a stack of so many rows or members is padded to. It adds at most an eighth, and leaves few
// enough sizes that each is compiled once and then used often.
int64_t PaddedStackSize(int64_t size);

// Several calls as one. No value of one can reach another's results.
struct MergedCall {
  std::shared_ptr<const Program> program;
  Bindings bindings;
};

// It keeps the stacked programs that it has made. Used by one thread at a time.
class Merger {
 public:
  explicit Merger(const Speeds& speeds) : speeds_(speeds) {}

  // All of `members` can merge, and none writes what another touches. They are left as they are, so
  // they can still run alone.
  MergedCall Merge(Merging merging, std::span<const Invocation> members);

  // After `merged` has run: gives each member its results.
  static void Distribute(Merging merging, const MergedCall& merged,
                         std::span<const Invocation> members);

 private:
  MergedCall Stack(Merging merging, std::span<const Invocation> members);
  MergedCall JoinLists(std::span<const Invocation> members) const;

  const Speeds speeds_;
  LruCache<const Program> stacks_{/*most_entries=*/1024, /*most_bytes=*/64 << 20};
  std::string key_;
};

}  // namespace gemmd::server
