// Several calls of a prepared program that travel on a stream as one entry.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "gemmd/v1/program.pb.h"

namespace gemmd::server {

// Turns an entry into each of its calls in turn. An ordinary entry has one.
class PackedCalls {
 public:
  explicit PackedCalls(v1::TaggedProgram& entry);

  int taken() const { return taken_; }
  int left() const { return calls_ - taken_; }

  // Leaves only the next call's inputs in the entry. An error is that call's outcome.
  absl::Status Next();
  // The `data` of one of the entry's matrices, for that call and the `more` after it, end to end.
  absl::Cord DataOf(const v1::Matrix& matrix, int more) const;
  // Passes over calls that have joined that one.
  void Skip(int more) { taken_ += more; }

 private:
  absl::Status Check() const;

  v1::TaggedProgram& entry_;
  const absl::Status valid_ = Check();
  int calls_ = 1;
  int taken_ = 0;
  absl::flat_hash_map<const v1::Matrix*, absl::Cord> payloads_;  // Of all calls, for each input.
};

// `count` copies of `bytes`, which share its memory.
absl::Cord Repeated(const absl::Cord& bytes, int count);

}  // namespace gemmd::server
