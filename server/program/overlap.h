// Finds writes that collide, exactly: blocks of one matrix that interleave without sharing a byte
// do not.
#pragma once

#include <span>

#include "server/program/view.h"

namespace gemmd::server {

struct Touch {
  View view;
  bool writes = false;
};

struct Overlap {
  enum class Kind {
    kNone,
    kFound,
    kUndecided,  // The views interleave in too many pieces to check in a short time.
  };
  Kind kind = Kind::kNone;
  // Indices of the touches concerned. They are equal if a view overlaps itself.
  size_t writer = 0;
  size_t other = 0;
};

// How many runs of bytes one request may have compared one by one: about half a second's worth.
inline constexpr int64_t kMostOverlapRuns = int64_t{1} << 23;

// Looks for a byte that one view writes and that it, or any other, also touches. Takes
// O(n log n) for views that lie apart or side by side in one matrix. Others are compared run by
// run, and each run is deducted from `runs_left`.
Overlap FindOverlap(std::span<const Touch> touches, int64_t& runs_left);

}  // namespace gemmd::server
