// The memory that the sweep's problems live in. Each part is a slot of their programs, and the
// buffer of the same index.
#pragma once

#include <cstdint>
#include <iterator>
#include <span>

#include "gemmd/data_type.h"
#include "gemmd/recipe.h"

namespace gemmd::test {

// BOOL, the last type, reaches no kernel.
inline constexpr auto kNumberTypes = std::span(kDataTypes).first<std::size(kDataTypes) - 1>();
static_assert(kDataTypes[kNumberTypes.size()].type == DataType::kBool);

// For each type there is a pool of numbers that never change, and any view of it is an operand.
// They are 1 and -1, or 1 and 2 if the type has no sign. The pools of scales hold 1 and 2.
inline constexpr int64_t kPoolBytes = 160 << 20;
constexpr int PoolOf(DataType type) { return static_cast<int>(type) - 1; }
inline constexpr int kF32ScalePool = kNumberTypes.size();
inline constexpr int kE4m3ScalePool = kF32ScalePool + 1;
inline constexpr int kPools = kE4m3ScalePool + 1;
constexpr int ScalePoolOf(Recipe recipe) {
  if (recipe == Recipe::kNvfp4) return kE4m3ScalePool;
  return HasByteScales(recipe) ? PoolOf(DataType::kF8E8M0) : kF32ScalePool;
}

// All results of a problem lie here, among bytes of 0xFF.
inline constexpr int kResults = kPools;
inline constexpr int64_t kResultBytes = 192 << 20;

// What the checker has room for in one problem.
inline constexpr int64_t kMostOperandElements = 1 << 26;  // With k rounded up to 16.
inline constexpr int64_t kMostResultElements = 1 << 23;

}  // namespace gemmd::test
