#include "tests/reference/product.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace gemmd::test {
namespace {

// The rows of a matrix in a form that is quick to take dot products of.
struct Rows {
  explicit Rows(const Dense& matrix) : shape(matrix.shape), norms(shape.batch * shape.rows) {
    for (size_t index = 0; index < matrix.elements.size(); ++index) {
      const Number x = matrix.elements[index];
      real.push_back(x.real());
      if (IsComplex(matrix.type)) imag.push_back(x.imag());
      if (IsInteger(matrix.type)) bits.push_back(BitsOf(x));
      norms[index / shape.cols] += x.real() * x.real() + x.imag() * x.imag();
    }
    for (Real& norm : norms) norm = std::sqrt(norm);
  }

  int64_t Row(int64_t member, int64_t i) const {
    return (shape.batch == 1 ? 0 : member) * shape.rows + i;
  }

  Shape shape;
  // Only an I64 or a decoded value loses bits here, and fewer than in any arithmetic that takes it.
  std::vector<double> real;
  std::vector<double> imag;
  std::vector<uint64_t> bits;
  std::vector<Real> norms;
};

// An empty array stands for zeros. Two running sums keep the processor twice as busy as one.
template <typename Sum, typename T>
Sum Dot(const std::vector<T>& x, int64_t x_row, const std::vector<T>& y, int64_t y_row, int64_t k) {
  if (x.empty() || y.empty()) return 0;
  const auto term = [&](int64_t p) { return Sum{x[x_row * k + p]} * y[y_row * k + p]; };
  Sum even = k % 2 == 0 ? 0 : term(k - 1);
  Sum odd = 0;
  for (int64_t p = 1; p < k; p += 2) {
    even += term(p - 1);
    odd += term(p);
  }
  return even + odd;
}

Number TermAt(const std::optional<Dense>& term, At at) { return term ? (*term)[at] : Number(0); }

// As a fraction of the sum of the magnitudes of the products.
Real SumError(const ProductTerms& terms, Real epsilon) {
  // Hopper sums FP8 products in about 13 bits. TF32 rounds each factor to 11.
  if (terms.tf32 || (IsFp8(terms.a.type) && IsFp8(terms.b.type) && epsilon == FLT_EPSILON)) {
    return 0x1p-10L;
  }
  // Rounding errors of random inputs add up like a random walk. The worst case, k * epsilon, would
  // let TF32 pass for F32.
  return (8 + 2 * std::sqrt(static_cast<Real>(terms.a.shape.cols))) * epsilon;
}

}  // namespace

Real Epsilon(Type a, Type b, Type result) {
  const auto wide = [](Type type) {
    return type == kF64 || type == kC128 || type == kI32 || type == kI64;
  };
  return wide(a) || wide(b) || wide(result) ? DBL_EPSILON : FLT_EPSILON;
}

Expected Multiply(const ProductTerms& terms) {
  const Rows a(terms.a);
  const Rows b(Transposed(terms.b));
  const int64_t k = terms.alpha == Number(0) ? 0 : a.shape.cols;
  const std::optional<Dense> c = terms.beta == Number(0) ? std::nullopt : terms.c;
  const Shape shape{a.shape.rows, b.shape.rows, a.shape.batch == 1 ? b.shape.batch : a.shape.batch};

  Expected expected;
  if (IsInteger(terms.result) && !terms.scaled) {
    const bool wide = terms.a.type == kI64 || terms.b.type == kI64 || terms.result == kI64;
    expected.values = Exact(terms.result, shape, [&](At at) {
      const uint64_t sum = Dot<uint64_t>(a.bits, a.Row(at.b, at.i), b.bits, b.Row(at.b, at.j), k);
      return Wrap(wide ? kI64 : kI32, BitsOf(terms.alpha) * sum +
                                          BitsOf(terms.beta) * BitsOf(TermAt(c, at)) +
                                          BitsOf(TermAt(terms.bias, at)));
    });
    return expected;
  }

  const Real epsilon = Epsilon(terms.a.type, terms.b.type, terms.result);
  const Real sum_error = k == 0 ? 0 : SumError(terms, epsilon) * std::abs(terms.alpha);
  const auto size = [](Number x) { return std::abs(x.real()) + std::abs(x.imag()); };
  expected.values = Exact(terms.result, shape, [&](At at) {
    const int64_t i = a.Row(at.b, at.i);
    const int64_t j = b.Row(at.b, at.j);
    const auto dot = [&](const std::vector<double>& x, const std::vector<double>& y) -> Real {
      return epsilon == DBL_EPSILON ? Dot<Real>(x, i, y, j, k) : Dot<double>(x, i, y, j, k);
    };
    const Number sum(dot(a.real, b.real) - dot(a.imag, b.imag),
                     dot(a.real, b.imag) + dot(a.imag, b.real));
    const Number addend = terms.beta * TermAt(c, at);
    const Number bias = TermAt(terms.bias, at);
    // The product of the norms bounds the sum of the magnitudes.
    expected.tolerance.push_back((k == 0 ? 0 : sum_error * a.norms[i] * b.norms[j]) +
                                 4 * epsilon * (size(addend) + size(bias)));
    return terms.alpha * sum + addend + bias;
  });
  return expected;
}

Expected Activate(Expected x, v1::Activation activation, Real epsilon, Type type) {
  x.values.type = type;
  if (activation == v1::ACTIVATION_RELU) {
    for (Number& element : x.values.elements) element = Relu(element.real());
  } else if (activation != v1::ACTIVATION_UNSPECIFIED) {
    const bool tanh = activation == v1::ACTIVATION_GELU_TANH;
    Real (*function)(Real) = tanh ? GeluTanh : activation == v1::ACTIVATION_SILU ? Silu : GeluErf;
    // GPUs fuse GELU into 16-bit results with a tanh that is good to 2^-10.
    const Real error = tanh && Bits(type) == 16 ? 0x1p-10L : 8 * epsilon;
    constexpr Real kSteepestSlope = 1.13;
    x.tolerance.resize(x.values.elements.size());
    for (size_t i = 0; i < x.tolerance.size(); ++i) {
      const Real input = x.values.elements[i].real();
      x.tolerance[i] = kSteepestSlope * x.tolerance[i] + error * std::abs(input);
      x.values.elements[i] = function(input);
    }
  }
  if (IsInteger(type)) {
    for (Number& element : x.values.elements) element = Wrap(type, BitsOf(element));
  }
  return x;
}

}  // namespace gemmd::test
