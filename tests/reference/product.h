// The matrix product as plain loops, with a bound on the error that its arithmetic allows.
#pragma once

#include <optional>
#include <vector>

#include "gemmd/v1/gemm.pb.h"
#include "tests/reference/dense.h"

namespace gemmd::test {

// Unrounded values, and how far from each a result may be before its one rounding.
struct Expected {
  Dense values;
  std::vector<Real> tolerance;
};

inline std::string Mismatch(const Dense& got, const Expected& want) {
  return Mismatch(got, want.values, want.tolerance);
}

// alpha * A * B + beta * C + bias. A and B are decoded and transposed already, and keep the type of
// their elements.
struct ProductTerms {
  Dense a;
  Dense b;
  std::optional<Dense> c;
  std::optional<Dense> bias;
  Number alpha = 1;
  Number beta = 0;
  Type result = kNoType;
  bool scaled = false;  // A or B came with scales.
  bool tf32 = false;
};

// The spacing of numbers near 1 in the arithmetic that these operand and result types call for.
Real Epsilon(Type a, Type b, Type result);

// Integer results are wrapped to the arithmetic's width, and not yet to the result's.
Expected Multiply(const ProductTerms& terms);

// `x` after `activation` in arithmetic of this `epsilon`, as a matrix of `type`.
Expected Activate(Expected x, v1::Activation activation, Real epsilon, Type type);

}  // namespace gemmd::test
