// Which programs can run as one.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "server/program/dataflow.h"

namespace gemmd::server {

// The ways to merge, best first.
enum class Merging : uint8_t {
  // The same ops on the same resident weights, for any number of rows each. The rows are stacked,
  // so the weights are read once.
  kStackRows,
  // The same ops on the same shapes. Each program becomes a member of a strided batch.
  kStackBatch,
  // One list op each, of small or equal-shaped products or of scale arrays. The lists are joined.
  kJoinLists,
};
inline constexpr std::array kMergings = {Merging::kStackRows, Merging::kStackBatch,
                                         Merging::kJoinLists};

// Programs can merge in some way if their keys for it match; to stack, their calls must also have
// the same buffers. A key holds everything that must be equal, not just a hash of it.
class MergeKey {
 public:
  MergeKey() = default;  // Matches nothing.
  explicit MergeKey(std::string bytes);

  explicit operator bool() const { return !bytes_.empty(); }
  bool Matches(const MergeKey& other) const {
    return *this && (this == &other || (hash_ == other.hash_ && bytes_ == other.bytes_));
  }
  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
  size_t hash_ = 0;
};

MergeKey KeyFor(Merging merging, const Dataflow& flow);

// The rows that a program adds to a stack: those of its first result.
int64_t StackedRows(const Dataflow& flow);

// A stride in elements for one in bytes.
inline int64_t ElementsIn(int64_t bytes, DataType type) { return bytes * 8 / BitsOf(type); }

}  // namespace gemmd::server
