// Several calls of a prepared program that travel on a stream as one entry, and their results.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "gemmd/v1/program.pb.h"

namespace gemmd::server {

// Turns an entry into each of its calls in turn. An ordinary entry has one.
class PackedCalls {
 public:
  explicit PackedCalls(v1::TaggedProgram& entry);

  uint32_t taken() const { return taken_; }
  bool done() const { return taken_ == calls_; }

  // Leaves only the next call's inputs in the entry. An error is that call's outcome.
  absl::Status Next();

 private:
  absl::Status Check() const;

  v1::TaggedProgram& entry_;
  const absl::Status valid_ = Check();
  uint32_t calls_ = 1;
  uint32_t taken_ = 0;
  std::vector<absl::Cord> payloads_;  // Of all calls, for each input.
};

// Adds `next` to `run`, if it has the tag after run's last. Both are successes of one entry, and
// differ only in their payloads.
bool JoinResults(const v1::TaggedResult& next, v1::TaggedResult& run);

}  // namespace gemmd::server
