// Matrix products, and what finishes them.
#pragma once

#include <array>

#include "gemmd/ops/op.h"

namespace gemmd::ops {

// A number, or a 1 x 1 matrix for each member of the batch that holds it.
template <typename M>
struct Coefficient {
  double real = 0;
  double imag = 0;
  int64_t integer = 0;  // Used instead of `real` by integer arithmetic.
  M matrix;

  static constexpr Coefficient Of(int value) { return {static_cast<double>(value), 0, value, {}}; }
  constexpr bool Is(int value) const { return !matrix && real == value && imag == 0; }

  constexpr auto settings() const { return std::tuple(real, imag, integer); }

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

  constexpr auto settings() const {
    return std::tuple(accumulator, alpha.settings(), beta.settings(), activation, precision);
  }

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

  constexpr auto settings() const {
    return std::tuple(SettingsOf(a), SettingsOf(b), conjugate_a, conjugate_b);
  }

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

  constexpr std::string_view name() const { return "epilogue"; }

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

}  // namespace gemmd::ops
