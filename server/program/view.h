// Matrices that have a place in a program but no address yet.
#pragma once

#include <cstdint>

#include "gemmd/layout.h"
#include "gemmd/tensor.h"

namespace gemmd::server {

struct View : Layout {
  int slot = -1;       // In Dataflow::slots; negative for an optional matrix that is absent.
  int64_t offset = 0;  // In bytes.

  explicit operator bool() const { return slot >= 0; }
  bool operator==(const View&) const = default;
};

using Operand = Scaled<View>;

struct Range {
  int64_t first = 0;
  int64_t count = 0;
};

// Whether both put the same elements at the same places; the strides of axes of length 1 aside.
bool SameElements(const View& a, const View& b);

// Whether the elements fill their span, with no gap and no repeat.
bool IsDense(const Layout& layout);

// Whether that is so, and they lie in order of member, row and column.
bool IsPackedRowMajor(const Layout& layout);

// Some rows and columns. An absent view stays absent.
View Slice(const View& view, Range rows, Range cols);
// The same with the scales that belong to them. The ranges start on block boundaries; with swizzled
// scales they take whole lines, starting at a multiple of 128.
Operand Slice(const Operand& operand, Range rows, Range cols);

// One member of the batch.
View Member(const View& view, int64_t index);

// Some members of the batch.
View Members(const View& view, Range members);

// Repeats the axes of length 1 to the given lengths; the others have them already.
View Broadcast(const View& view, int64_t batch, int64_t rows, int64_t cols);
Operand BroadcastBatch(const Operand& operand, int64_t batch);

}  // namespace gemmd::server
