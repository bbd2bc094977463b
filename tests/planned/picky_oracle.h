// A stand-in for cuBLASLt on Hopper that refuses what the library is known to refuse.
#pragma once

#include "server/backend/cuda/plan/planner.h"

namespace gemmd::server {

inline const GpuTraits kHopper = {90, 132, DefectsOf(90, 130100)};
inline const GpuTraits kAmpere = {80, 108, DefectsOf(80, 130100)};

class PickyOracle final : public LtOracle {
 public:
  std::optional<LtAlgorithm> Find(const LtShape& s) override {
    bool accepts = true;
    if (BitsOf(s.a.data_type()) == 8) {
      accepts = s.turn_a == LtShape::Turn::kTranspose && s.turn_b == LtShape::Turn::kNone &&
                s.k % 16 == 0 && s.m % 4 == 0;
    }
    if (HasBlocks(s.recipe_a)) {
      accepts &= s.n % 4 == 0 && s.batch == 1 &&
                 (s.recipe_a == Recipe::kBlock1d || s.recipe_b == Recipe::kBlock1d);
    }
    return accepts ? std::optional(LtAlgorithm{}) : std::nullopt;
  }
};

}  // namespace gemmd::server
