// Matrices in interleaved and CuTe layouts, which ops reach through a strided copy.
#pragma once

#include <cstdint>
#include <optional>

#include "gemmd/layout_ops.h"
#include "server/program/view.h"

namespace gemmd::server {

// Says what the elements of a view stand for. That view is then only the array that holds them: it
// is row-major, and has the matrix's type and batch but not its shape.
struct NestedStorage {
  // The numbers are those of the API's Order.
  enum class Kind : uint8_t { kRowsInterleaved = 3, kColumnsInterleaved, kCute };

  Kind kind = Kind::kCute;
  int64_t rows = 0;
  int64_t cols = 0;
  NestedLayout layout;

  bool operator==(const NestedStorage&) const = default;
};

// The strided copy of a packed `array`, contiguous along the same axis as far as that goes. One
// matrix that serves a whole batch stays one.
Layout StridedLayout(const NestedStorage& packing, const Layout& array);

// Whether E2M1 elements that are neighbours in the strided copy also share a byte when packed.
bool KeepsPairs(const NestedStorage& packing);

// The op that fills `copy` from `array` or, if it `packs`, the reverse.
ops::Rearrange<View> Rearrangement(const NestedStorage& packing, View copy, View array, bool packs);

// Whether a layout gives each element a place of its own. Where modes interlock that takes a
// search, whose length is deducted from `steps_left`; there is no answer if too few are left.
std::optional<bool> IsInjective(const NestedLayout& layout, int64_t& steps_left);

}  // namespace gemmd::server
