// Where cuBLASLt gives wrong answers, or does worse, instead of refusing.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "server/backend/cuda/plan/lt_shape.h"

namespace gemmd::server {

// What the defects look at in one of the library's algorithms.
struct LtAlgorithmTraits {
  int id = -1;     // Negative while none has been chosen.
  int splits = 1;  // Into how many parts it divides k.
};

struct LibraryDefect {
  std::string_view name;
  // The compute capabilities that have it, as in 90 for 9.0.
  int first_capability;
  int last_capability;
  // The first version without it, as in 130800 for 13.8.0; 0 if none is known.
  int fixed_in;
  bool (*strikes)(const LtShape& shape, const LtAlgorithmTraits& algorithm);
};

using LibraryDefects = std::vector<const LibraryDefect*>;

LibraryDefects DefectsOf(int capability, int cublas_version);

// Without an algorithm: whether one strikes whichever is chosen.
bool AnyStrikes(const LibraryDefects& defects, const LtShape& shape,
                const LtAlgorithmTraits& algorithm = {});

}  // namespace gemmd::server
