// The forms in which the tensor cores can take a pair of operands without changing their values.
#pragma once

#include <cstdint>

#include <absl/container/inlined_vector.h>

#include "server/backend/cuda/plan/planner.h"

namespace gemmd::server {

struct LtMethod {
  // What becomes of an operand's scales.
  enum class Scaling : uint8_t {
    kAfter,   // None of them varies along k, so they multiply the finished sums.
    kNative,  // cuBLASLt applies them; the multiplier comes after.
    kBefore,  // They are decoded into the elements; the multiplier comes after.
  };
  struct Side {
    DataType type;
    Scaling scaling;
  };

  Side a;
  Side b;
  DataType accumulator;
  Precision precision = Precision::kFull;
  // Narrow types run only when both operands are contiguous along k and aligned to 16 bytes.
  bool narrow = false;
};

// The methods for `a` (m x k) and `b` (as n x k), fastest first.
absl::InlinedVector<LtMethod, 3> MethodsFor(const ops::Arithmetic<View>& arithmetic,
                                            const Operand& a, const Operand& b,
                                            const GpuTraits& gpu);

}  // namespace gemmd::server
