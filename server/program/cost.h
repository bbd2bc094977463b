// Rough costs of a program, for admission, the choice of lane and the size of batches.
#pragma once

#include <cstdint>
#include <optional>

#include "server/program/program.h"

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

struct Cost {
  double seconds = 0;
  // Leaves out the reading of resident operands, which the members of a batch may share.
  double own_seconds = 0;
  int64_t upload_bytes = 0;
  int64_t reply_bytes = 0;
};

Cost CostOf(const Program& program, const Speeds& speeds);
// One step of the program.
double SecondsOf(const Step& step, const Program& program, const Speeds& speeds);

// The products of one op.
struct GemmWork {
  DataType a;
  DataType b;
  DataType accumulator;
  double flops;  // Real floating-point or integer operations.
};
std::optional<GemmWork> GemmWorkOf(const Op& op);

}  // namespace gemmd::server
