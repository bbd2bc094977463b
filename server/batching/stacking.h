// What the merge keys and the merge itself must agree on.
#pragma once

#include <cstdint>

#include "server/program/program.h"

namespace gemmd::server {

// Stacked members of a batch start at multiples of this, which suits every type and cuBLAS.
inline constexpr int64_t kMemberAlignment = 16;

// The rows that a program adds to a stack: those of its first result.
inline int64_t StackedRows(const Program& program) {
  int64_t rows = 0;
  ForEachView(program.steps.front().op, [&](const View& view, Access access) {
    if (rows == 0 && ops::Writes(access)) rows = view.rows;
  });
  return rows;
}

// A stride in elements for one in bytes.
inline int64_t ElementsIn(int64_t bytes, DataType type) { return bytes * 8 / BitsOf(type); }

}  // namespace gemmd::server
