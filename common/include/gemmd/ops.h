// The arguments of each operation. `M` is the kind of matrix: Tensor for kernels, while the server
// uses the same structures with matrices that have no address yet.
//
// Unless a comment says otherwise, the matrices of one operation have the same batch, and whatever
// is broadcast has the result's shape and strides of 0.
//
// `Map(f)` returns the same operation with every matrix `m`, present or absent, replaced by
// `f(m, access)`.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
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

// A number, or a 1 x 1 matrix for each member of the batch that holds it.
template <typename M>
struct Coefficient {
  double real = 0;
  double imag = 0;
  int64_t integer = 0;  // Used instead of `real` by integer arithmetic.
  M matrix;

  static constexpr Coefficient Of(int value) { return {static_cast<double>(value), 0, value, {}}; }
  constexpr bool Is(int value) const { return !matrix && real == value && imag == 0; }

  template <typename F>
  constexpr Coefficient<Mapped<M, F>> Map(F&& f) const {
    return {real, imag, integer, f(matrix, Access::kReadWhole)};
  }
};

// What the products of one launch have in common.
template <typename M>
struct Arithmetic {
  DataType accumulator = DataType::kF32;  // One of AccumulatorFor's results.
  Coefficient<M> alpha = Coefficient<M>::Of(1);
  Coefficient<M> beta;
  Activation activation = Activation::kNone;
  Precision precision = Precision::kFull;

  template <typename F>
  constexpr Arithmetic<Mapped<M, F>> Map(F&& f) const {
    return {accumulator, alpha.Map(f), beta.Map(f), activation, precision};
  }
};

// pre_activation = alpha * product + beta * c + bias, and d = activation(pre_activation). All are
// m x n and only `d` is required. With alpha 0 the product counts as 0, and with beta 0 so does c,
// even where they hold NaN.
template <typename M>
struct Results {
  M c;
  M bias;
  M d;
  M pre_activation;

  template <typename F>
  constexpr Results<Mapped<M, F>> Map(F&& f) const {
    return {f(c, Access::kReadInPlace), f(bias, Access::kRead), f(d, Access::kWrite),
            f(pre_activation, Access::kWrite)};
  }
  constexpr Results Transposed() const {
    return Map([](const M& m, Access) { return gemmd::Transposed(m); });
  }
};

// A strided batch of products of an m x k `a` and a k x n `b`.
template <typename M>
struct Product {
  Scaled<M> a;
  Scaled<M> b;
  Results<M> results;
  bool conjugate_a = false;
  bool conjugate_b = false;

  constexpr int64_t batch() const { return results.d.batch; }
  constexpr int64_t m() const { return results.d.rows; }
  constexpr int64_t n() const { return results.d.cols; }
  constexpr int64_t k() const { return a.elements.cols; }
  // Multiply-adds in one member of the batch.
  constexpr double work() const { return static_cast<double>(m()) * n() * k(); }

  template <typename F>
  constexpr Product<Mapped<M, F>> Map(F&& f) const {
    return {MapScaled(a, Access::kRead, f), MapScaled(b, Access::kReadWhole, f), results.Map(f),
            conjugate_a, conjugate_b};
  }
  // The same work on the same memory, seen as D' = B' A'.
  constexpr Product Transposed() const {
    return {gemmd::Transposed(b), gemmd::Transposed(a), results.Transposed(), conjugate_b,
            conjugate_a};
  }
};

// Finishes a product that something else has computed, after multiplying it by `factors`.
template <typename M>
struct Epilogue {
  Arithmetic<M> arithmetic;
  M product;
  std::array<M, 4> factors;  // Optional.
  Results<M> results;

  template <typename F>
  constexpr Epilogue<Mapped<M, F>> Map(F&& f) const {
    constexpr Access kRead = Access::kRead;
    return {
        arithmetic.Map(f),
        f(product, kRead),
        {f(factors[0], kRead), f(factors[1], kRead), f(factors[2], kRead), f(factors[3], kRead)},
        results.Map(f)};
  }
};

// Copies the values of `input`, decoded if it is quantized, to the type and strides of `output`.
// The output may have more rows and columns, which become zero.
template <typename M>
struct Convert {
  Scaled<M> input;
  M output;
  bool conjugate = false;

  template <typename F>
  constexpr Convert<Mapped<M, F>> Map(F&& f) const {
    return {MapScaled(input, Access::kRead, f), f(output, Access::kWrite), conjugate};
  }
};

template <typename M>
struct Elementwise {
  Function function = Function::kAdd;
  DataType accumulator = DataType::kF32;
  M x;
  M y;  // Only for binary functions.
  M output;

  template <typename F>
  constexpr Elementwise<Mapped<M, F>> Map(F&& f) const {
    return {function, accumulator, f(x, Access::kReadInPlace), f(y, Access::kReadInPlace),
            f(output, Access::kWrite)};
  }
};

// sum = x + residual, rounded to x's type; output = sum / sqrt(mean(sum^2) + epsilon) * weight,
// row by row. `residual`, `weight` and `sum` are optional.
template <typename M>
struct AddRmsNorm {
  float epsilon = 0;
  M x;
  M residual;
  M weight;
  M output;
  M sum;

  template <typename F>
  constexpr AddRmsNorm<Mapped<M, F>> Map(F&& f) const {
    return {epsilon,
            f(x, Access::kReadInPlace),
            f(residual, Access::kReadInPlace),
            f(weight, Access::kRead),
            f(output, Access::kWrite),
            f(sum, Access::kWrite)};
  }
};

inline constexpr int kMaxTopK = 1024;

// The k largest elements of each row: largest first, the leftmost on ties, NaN last.
//
// A row is cut into `segments` equal parts of at least k elements, the last taking the remainder,
// and each part has k columns of the results to itself.
template <typename M>
struct TopK {
  M input;
  M labels;  // Optional I64, shaped like `input`: what to report instead of an element's column.
  M scores;  // Of the input's type.
  M indices;
  int64_t first_index = 0;  // Added to every reported index.
  int64_t segments = 1;

  constexpr int64_t k() const { return scores.cols / segments; }

  template <typename F>
  constexpr TopK<Mapped<M, F>> Map(F&& f) const {
    return {f(input, Access::kRead),
            f(labels, Access::kRead),
            f(scores, Access::kWrite),
            f(indices, Access::kWrite),
            first_index,
            segments};
  }
};

// The largest magnitude, NaN skipped, under each scale of a per-tensor, per-line or 128 x 128
// recipe. The input is lines x depth. The output is F32, with no gaps that anything else uses.
template <typename M>
struct Amax {
  Recipe recipe = Recipe::kPerTensor;
  M input;
  M output;

  template <typename F>
  constexpr Amax<Mapped<M, F>> Map(F&& f) const {
    return {recipe, f(input, Access::kRead), f(output, Access::kWrite)};
  }
};

// Encodes `input` in the recipe of `output`. Padding in the scale array becomes zero. E2M1 elements
// must be contiguous along their lines.
//
// Per-tensor, per-line and 128 x 128 scales, and NVFP4's multiplier, come from `amax` (the result
// of Amax; per tensor for NVFP4) or are the `given` ones.
template <typename M>
struct Quantize {
  M input;
  M amax;
  M given;
  Scaled<M> output;
  bool power_of_two = false;
  float amax_floor = 0;

  template <typename F>
  constexpr Quantize<Mapped<M, F>> Map(F&& f) const {
    const Access access = output.recipe == Recipe::kPerLine ? Access::kRead : Access::kReadWhole;
    return {f(input, Access::kRead),
            f(amax, access),
            f(given, access),
            MapScaled(output, Access::kWrite, f),
            power_of_two,
            amax_floor};
  }
};

}  // namespace gemmd::ops
