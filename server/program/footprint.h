// The bytes of buffers that a program touches, which decide what its calls must wait for.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/program/bindings.h"
#include "server/program/dataflow.h"

namespace gemmd::server {

struct BufferRange {
  int buffer;
  int64_t begin;
  int64_t end;
  bool writes;
};

// Each view counts with its whole span, gaps included. Frozen slots are left out. Ranges of one
// buffer and one kind of access do not overlap.
std::vector<BufferRange> RangesOf(const Dataflow& flow);

// Whether some byte is both read and written.
bool UpdatesInPlace(std::vector<BufferRange> ranges);

// A range in the memory that one call has bound.
struct Extent {
  const Memory* memory;
  int64_t begin;
  int64_t end;
  bool writes;
};
using Footprint = std::vector<Extent>;

Footprint FootprintOf(std::span<const BufferRange> ranges, const Bindings& bindings);

}  // namespace gemmd::server
