// What the descriptions of all ops share.
//
// An op is a structure of settings and matrices. `M` is the kind of matrix: Tensor for kernels,
// while the server uses the same structures with matrices that have no address yet. Unless a
// comment says otherwise, the matrices of one op have the same batch, and whatever is broadcast has
// the result's shape and strides of 0. Each op has these members:
//
//   name()      What statistics and metrics call its kernel.
//   Map(f)      The same op with every matrix `m`, present or absent, replaced by `f(m, access)`.
//               The server derives ordering, cost and memory layout from it.
//
// Calls of different clients are merged into one launch only if the op also has these two:
//
//   stacking()  In which ways that is safe.
//   settings()  A tuple of every member that is not a matrix. Only calls with equal ones merge.
//
// An op that touches only a part of a large matrix keeps that out of its estimated cost with:
//
//   most_visited()  How many elements of any one matrix it touches at most.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "gemmd/functions.h"
#include "gemmd/tensor.h"

namespace gemmd::ops {

enum class Access : uint8_t {
  kRead,         // Row i of the result depends on row i of this matrix.
  kReadInPlace,  // The same, and a result may be exactly this matrix.
  kReadWhole,    // Any row of the result may depend on any of it.
  kWrite,        // Every element is written.
  kUpdate,       // Some elements may keep, or add to, their old value.
};

constexpr bool Writes(Access access) { return access >= Access::kWrite; }

// How one launch can serve several calls of an op, with no value of one reaching another's results.
enum class Stacking : uint8_t {
  kNone,
  kBatch,  // Each call becomes a member of a batch.
  kRows,   // That, or their rows are put together: no row of a result depends on another row.
};

// Whether each row has scales of its own, if it has any.
template <typename M>
constexpr bool ScalesStayInRows(const Scaled<M>& m) {
  return !m.quantized() || (!m.columnwise && !m.swizzled && LineShift(m.recipe) == 0);
}

// How an op that decodes `m` row by row can stack.
template <typename M>
constexpr Stacking StackingOfInput(const Scaled<M>& m) {
  return ScalesStayInRows(m) || m.recipe == Recipe::kPerTensor ? Stacking::kRows : Stacking::kBatch;
}

template <typename M>
constexpr auto SettingsOf(const Scaled<M>& m) {
  return std::tuple(m.recipe, m.columnwise, m.swizzled);
}

template <typename M, typename F>
using Mapped = std::remove_cvref_t<std::invoke_result_t<F&, const M&, Access>>;

template <typename M, typename F>
constexpr Scaled<Mapped<M, F>> MapScaled(const Scaled<M>& m, Access access, F& f) {
  const Access whole = Writes(access) ? access : Access::kReadWhole;
  const bool by_row = !m.columnwise && !m.swizzled && LineShift(m.recipe) == 0;
  return {f(m.elements, access),
          m.recipe,
          m.columnwise,
          m.swizzled,
          f(m.scales, by_row ? access : whole),
          f(m.multiplier, whole)};
}

// The type to compute in so as to hold all of `types`: I32, I64, F32, F64, C64 or C128.
constexpr DataType AccumulatorFor(std::initializer_list<DataType> types) {
  using enum DataType;
  bool integer = true, complex = false, has_i64 = false, needs_f64 = false;
  for (DataType type : types) {
    integer &= IsInteger(type);
    complex |= IsComplex(type);
    has_i64 |= type == kI64;
    needs_f64 |= type == kF64 || type == kC128 || type == kI32 || type == kI64;
  }
  if (integer) return has_i64 ? kI64 : kI32;
  if (complex) return needs_f64 ? kC128 : kC64;
  return needs_f64 ? kF64 : kF32;
}

}  // namespace gemmd::ops
