// Operands and results. Fields mean what those of the same name in gemmd/v1/matrix.proto do.
#pragma once

#include <complex>
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "gemmd/bytes.h"
#include "gemmd/data_type.h"
#include "gemmd/layout.h"
#include "gemmd/recipe.h"

namespace gemmd {

namespace client {
class Hold;
}

// The format of a C++ type. Specialize it for your own half-precision types.
template <typename T>
inline constexpr std::optional<DataType> kDataTypeOf = std::nullopt;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<double> = DataType::kF64;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<float> = DataType::kF32;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<int8_t> = DataType::kI8;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<int16_t> = DataType::kI16;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<int32_t> = DataType::kI32;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<int64_t> = DataType::kI64;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<uint8_t> = DataType::kU8;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<std::complex<float>> = DataType::kC64;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<std::complex<double>> = DataType::kC128;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<bool> = DataType::kBool;

template <typename T>
concept Element = kDataTypeOf<T>.has_value();

// kDefault is row-major, unless the matrix's source or op says otherwise.
enum class Order : uint8_t {
  kDefault,
  kRowMajor,
  kColumnMajor,
  kRowMajorInterleaved,
  kColumnMajorInterleaved,
  kCute
};
enum class Orientation : uint8_t { kRowwise = 1, kColumnwise };
enum class ScaleLayout : uint8_t { kCompact = 1, kSwizzled };

// A position in a resident buffer, which is found by its `id` or, without one, by its `name`.
struct BufferRef {
  std::string id{};
  std::string name{};
  int64_t offset = 0;  // In bytes.
  // Set by the library for a buffer that this process made: the buffer lives while any copy does.
  std::shared_ptr<client::Hold> hold{};
};

// The result that an earlier op of the same program named.
struct ValueRef {
  std::string name;
};

// A rectangle of a matrix. An unset extent reaches to the edge.
struct Window {
  int64_t row = 0;
  int64_t col = 0;
  std::optional<int64_t> rows{};
  std::optional<int64_t> cols{};
};

// CuTe's (row_shape, col_shape):(row_stride, col_stride), with each of its two modes flattened.
struct CuteLayout {
  struct Swizzle {
    int32_t bits = 0;
    int32_t base = 0;
    int32_t shift = 0;
  };

  std::vector<int64_t> row_shape{};
  std::vector<int64_t> row_stride{};
  std::vector<int64_t> col_shape{};
  std::vector<int64_t> col_stride{};
  Swizzle swizzle{};
};

// An array whose element (i, j, ...) is number offset + i * strides[0] + j * strides[1] + ... of a
// matrix, counted by member, row and column. Ops take its last two axes as rows and columns, and
// the others together as the batch.
struct View {
  std::vector<int64_t> shape{};    // Up to 8 lengths. One may be -1: as many as fit.
  std::vector<int64_t> strides{};  // Empty: packed and row-major, a reshape.
  int64_t offset = 0;
};

struct Matrix;
struct Scales;

// A matrix that is read or written through a view. Make one with Matrix::WithView.
struct ViewRef {
  std::shared_ptr<const Matrix> matrix;
  View view;
};

// A matrix, or a batch of equal-shaped matrices. Copies are cheap and share the elements. Every
// result can be used as an operand as it stands.
struct Matrix {
  using Source = std::variant<std::monostate, Bytes, BufferRef, ValueRef, ViewRef>;

  // A described buffer and a ValueRef bring their own type, shape, strides and scales. Beside a
  // ViewRef, every field stays unset.
  std::optional<DataType> type{};
  int64_t rows = 0;
  int64_t cols = 0;
  Source source{};
  Order order = Order::kDefault;
  int64_t leading_dimension = 0;  // In elements; 0: packed.
  std::optional<int64_t> batch_count{};
  std::optional<int64_t> batch_stride{};  // In elements; unset: packed; 0: one matrix for all.
  std::optional<Window> window{};
  std::shared_ptr<const Scales> scales{};
  int32_t interleave = 0;                           // For an interleaved order.
  std::shared_ptr<const CuteLayout> cute_layout{};  // Implies Order::kCute.

  // A packed, row-major matrix in the caller's memory; see Bytes::Borrow.
  template <Element T>
  static Matrix Borrow(int64_t rows, int64_t cols, const T* elements) {
    return {kDataTypeOf<T>, rows, cols, Bytes::Borrow(elements, rows * cols * sizeof(T))};
  }
  // A packed, row-major matrix that owns its elements.
  template <Element T>
  static Matrix Own(int64_t rows, int64_t cols, std::vector<T> elements) {
    if constexpr (std::same_as<T, bool>) {  // The vector holds bits.
      return {DataType::kBool, rows, cols,
              Bytes::Own(std::vector<uint8_t>(elements.begin(), elements.end()))};
    } else {
      return {kDataTypeOf<T>, rows, cols, Bytes::Own(std::move(elements))};
    }
  }
  // What the buffer that is published as `name` holds when a call is admitted.
  static Matrix Published(std::string name) {
    return {.source = BufferRef{.name = std::move(name)}};
  }
  // The result of the earlier op whose output is called `name`.
  static Matrix Value(std::string name) { return {.source = ValueRef{std::move(name)}}; }

  // A part of this matrix; `part` is relative to the window that it already has.
  Matrix Block(Window part) const;
  Matrix WithScales(Scales new_scales) const;
  Matrix WithLayout(CuteLayout new_layout) const;
  // This matrix, or its window, as another array. Throws if it is a view already.
  Matrix WithView(View view) const;

  // Whether it has a source.
  explicit operator bool() const { return source.index() != 0; }
  // The shape and strides as stored, before any window. Throws if the type is unset, if an
  // extent is negative or beyond any memory, or if the order is interleaved or CuTe's.
  Layout layout() const;
  // The same, except that for those orders it is the array that holds the elements and padding.
  Layout storage() const;
  // The stored elements. Throws unless they are in host memory.
  const Bytes& bytes() const;
  // The same, and throws unless they are of type T.
  template <Element T>
  std::span<const T> elements() const {
    ExpectType(*kDataTypeOf<T>);
    return bytes().As<T>();
  }

 private:
  void ExpectType(DataType expected) const;
};

// Makes a matrix quantized: value = element * scale * multiplier.
struct Scales {
  Recipe recipe = Recipe::kNone;
  Orientation orientation = Orientation::kRowwise;
  ScaleLayout layout = ScaleLayout::kCompact;
  Matrix matrix{};
  Matrix multiplier{};  // Optional.
};

// A coefficient: unset, a number, or the one element of a matrix.
using Scalar = std::variant<std::monostate, double, std::complex<double>, int64_t, Matrix>;

}  // namespace gemmd
