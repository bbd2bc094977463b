// How ops::TopK ranks elements, shared by the kernel and the CPU backend.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include "common/tensor/elements.h"

namespace gemmd {

// Keys that sort as their values do, with NaN lowest and both zeros equal.
GEMMD_INLINE uint64_t SortKey(uint64_t integer) { return integer ^ uint64_t{1} << 63; }
template <std::floating_point Real>
GEMMD_INLINE auto SortKey(Real x) {
  using Key = RawOf<8 * sizeof(Real)>;
  constexpr Key kSign = ~(~Key{0} >> 1);
  const auto bits = std::bit_cast<Key>(x + 0);
  return x != x ? 0 : bits & kSign ? ~bits : bits | kSign;
}

// The other way round.
template <typename Acc, typename Key>
GEMMD_INLINE Acc ValueOfKey(Key key) {
  constexpr Key kSign = ~(~Key{0} >> 1);
  return std::bit_cast<Acc>(std::is_integral_v<Acc> || key & kSign ? key ^ kSign : ~key);
}

// The element as it is ranked and reported.
template <typename Acc>
GEMMD_INLINE Acc ScoreOf(const ops::TopK<Tensor>& op, int64_t b, int64_t i, int64_t j) {
  if (op.mask && Load<uint32_t, kBooleans>(op.mask, b, i, j) == 0)
    return Load<Acc>(op.hidden, b, i, j);
  const Acc x = Load<Acc>(op.input, b, i, j);
  return op.scale ? x * Load<Acc>(op.scale, b, i, j) : x;
}

// Calls `f.template operator()<Acc>()` with a type that holds every element of `type`. Host only.
template <typename F>
decltype(auto) WithScoreType(DataType type, F&& f) {
  if (IsInteger(type)) return f.template operator()<uint64_t>();
  if (type == DataType::kF64) return f.template operator()<double>();
  return f.template operator()<float>();
}

}  // namespace gemmd
