// The buffers that a call touches, and roughly how many bytes it moves.
#pragma once

#include <cstdint>
#include <variant>

#include <absl/container/inlined_vector.h>

#include "gemmd/matrix.h"

namespace gemmd::client {

using BufferRefs = absl::InlinedVector<const BufferRef*, 2>;

// It points into the call's arguments.
struct Footprint {
  // Counts the elements of an operand, but not its scales.
  void AddOperand(const Matrix& matrix) {
    if (const auto* bytes = std::get_if<Bytes>(&matrix.source)) {
      operand_bytes += bytes->size();
    } else if (const auto* buffer = std::get_if<BufferRef>(&matrix.source)) {
      (buffer->id.empty() ? named : reads).push_back(buffer);
    }
  }

  BufferRefs reads;   // Those that it has by id.
  BufferRefs writes;  // By id or by name.
  BufferRefs named;   // Those that it has by name, to read or to write.
  int64_t operand_bytes = 0;
  double guessed_result_bytes = 0;
  bool creates_buffers = false;
  bool keeps_results = false;  // Whether some of those are for the caller.
};

}  // namespace gemmd::client
