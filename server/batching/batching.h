// Which programs can run as one, and as what. Pure functions.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/program/program.h"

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

// Programs can merge in some way if their keys for it match. A key holds everything that must be
// equal, not just a hash of it.
class MergeKey {
 public:
  MergeKey() = default;  // Matches nothing.
  explicit MergeKey(std::string bytes);

  explicit operator bool() const { return !bytes_.empty(); }
  bool Matches(const MergeKey& other) const {
    return hash_ == other.hash_ && *this && bytes_ == other.bytes_;
  }

 private:
  std::string bytes_;
  size_t hash_ = 0;
};

MergeKey KeyFor(Merging merging, const Program& program);

// Several programs as one. No value of one can reach another's results.
class MergedProgram {
 public:
  // The keys of `members` for `merging` match, and none writes what another touches. They are left
  // as they are, so they can still run alone, and must outlive this.
  MergedProgram(Merging merging, std::span<Program* const> members);

  Program& program() { return program_; }

  // After program() has run: fills the members' reply slots.
  void DistributeReplies();

 private:
  // Where one reply slot of one member lies.
  struct Share {
    Slot* member_slot;
    int slot;
    int64_t offset;
  };

  void ConcatenateSlots(std::span<Program* const> members, int64_t alignment);
  void StackRows(std::span<Program* const> members);
  void StackBatch(std::span<Program* const> members);
  void JoinLists(std::span<Program* const> members);

  Program program_;
  std::vector<Share> shares_;
};

}  // namespace gemmd::server
