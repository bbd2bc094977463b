// Rough costs of a program, for admission, the choice of lane and the size of batches.
#pragma once

#include <cstdint>
#include <optional>

#include "server/program/dataflow.h"

namespace gemmd::server {

// A device's rates. Being right within a factor of two or three is enough.
struct Speeds {
  double narrow_flops;  // Both operands of 16 bits or fewer.
  double f32_flops;
  double f64_flops;
  double integer_flops;  // Integers wider than a byte.
  double memory_bytes;   // Per second, on the device.
  double link_bytes;     // Per second, between a request and the device.
};

// Sums of bytes stop here, so that a long list cannot overflow them.
inline constexpr int64_t kBeyondAnyLimit = int64_t{1} << 60;

struct Cost {
  double seconds = 0;
  // Leaves out what the members of a batch share: launches, and reading resident operands.
  double own_seconds = 0;
  int64_t upload_bytes = 0;
  int64_t reply_bytes = 0;
};

Cost CostOf(const Dataflow& flow, const Speeds& speeds);
// One of its steps.
double SecondsOf(const Step& step, const Dataflow& flow, const Speeds& speeds);

}  // namespace gemmd::server
