// The writes that failed on one stream, which later programs on it must not build on.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "server/decode/arguments.h"
#include "server/scheduler/job.h"

namespace gemmd::server {

// Not thread-safe.
class FailedWrites {
 public:
  struct Write {
    std::shared_ptr<const Memory> memory;
    int64_t begin;
    int64_t end;
  };

  // What a valid program would have written.
  static std::vector<Write> Of(const Job& job);
  // The same for a request that may be invalid: each buffer that an output names, from its offset
  // on.
  static std::vector<Write> Of(const Arguments& arguments);

  // `sequence` counts the stream's programs, and `failure` its failed results, both from 0.
  void Add(const std::vector<Write>& writes, uint64_t sequence, uint64_t failure);

  // Whether a program touches a failed write that came before it and that its client had not seen.
  bool Blocks(const Job& job, uint64_t sequence, uint64_t failures_seen) const;

 private:
  struct Failure {
    int64_t begin;
    int64_t end;
    uint64_t sequence;
    uint64_t number;
  };
  struct History {
    std::weak_ptr<const Memory> memory;
    std::vector<Failure> failures;
  };

  absl::flat_hash_map<const Memory*, History> histories_;
  size_t prune_at_ = 0;
};

}  // namespace gemmd::server
