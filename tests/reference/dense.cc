#include "tests/reference/dense.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"

namespace gemmd::test {
namespace {

Real RandomReal(Type type, Values values, Rng& rng) {
  if (type == kBool) return Between(0, 1, rng);
  if (values == Values::kSmallIntegers) return Between(type == kU8 ? 0 : -3, 3, rng);
  if (IsInteger(type)) return Wrap(type, rng());
  return static_cast<int64_t>(rng()) * 0x1p-63L * (type == kE2m1 ? 6 : 1);
}

bool Within(Real x, Real low, Real high) {
  return std::isnan(low) ? std::isnan(x) : low <= x && x <= high;
}

std::string Text(Number x) {
  return x.imag() == 0 ? absl::StrFormat("%.19g", x.real())
                       : absl::StrFormat("(%.17g, %.17g)", x.real(), x.imag());
}

std::string Compare(const Dense& got, const Dense& want, const std::function<bool(At)>& matches) {
  if (got.type != want.type || got.shape != want.shape) {
    return absl::StrFormat("got %s %s, want %s %s", Name(got.type), Name(got.shape),
                           Name(want.type), Name(want.shape));
  }
  int64_t wrong = 0;
  std::string first;
  ForEach(want.shape, [&](At at) {
    if (matches(at) || ++wrong > 2) return;
    absl::StrAppendFormat(&first, "; [%d](%d, %d) is %s, want %s", at.b, at.i, at.j, Text(got[at]),
                          Text(want[at]));
  });
  if (wrong == 0) return "";
  return absl::StrFormat("%d elements of %s %s are wrong%s", wrong, Name(want.type),
                         Name(want.shape), first);
}

}  // namespace

std::string Name(Shape shape) {
  return absl::StrFormat("%dx%dx%d", shape.batch, shape.rows, shape.cols);
}

void ForEach(Shape shape, const std::function<void(At)>& visit) {
  for (int64_t b = 0; b < shape.batch; ++b) {
    for (int64_t i = 0; i < shape.rows; ++i) {
      for (int64_t j = 0; j < shape.cols; ++j) visit({b, i, j});
    }
  }
}

Dense Exact(Type type, Shape shape, const std::function<Number(At)>& element) {
  Dense matrix{type, shape};
  matrix.elements.reserve(shape.size());
  ForEach(shape, [&](At at) { matrix.elements.push_back(element(at)); });
  return matrix;
}

Dense Rounded(Type type, Shape shape, const std::function<Number(At)>& element) {
  return Exact(type, shape, [&](At at) { return Round(type, element(at)); });
}

Dense Filled(Type type, Shape shape, Number value) {
  return {type, shape, std::vector<Number>(shape.size(), Round(type, value))};
}

Dense Transposed(const Dense& matrix) {
  return Exact(matrix.type, {matrix.shape.cols, matrix.shape.rows, matrix.shape.batch},
               [&](At at) { return matrix[{at.b, at.j, at.i}]; });
}

Dense Random(Type type, Shape shape, Values values, Rng& rng) {
  return Rounded(type, shape, [&](At) {
    return Number{RandomReal(type, values, rng),
                  IsComplex(type) ? RandomReal(type, values, rng) : 0};
  });
}

std::string Mismatch(const Dense& got, const Dense& want, const std::vector<Real>& tolerance) {
  return Compare(got, want, [&](At at) {
    if (got[at] == want[at]) return true;
    const bool loose = !tolerance.empty() && std::isfinite(want[at].real());
    const Real slack = loose ? tolerance[want.Index(at)] : 0;
    const Number low = Round(want.type, want[at] - Number(slack, slack));
    const Number high = Round(want.type, want[at] + Number(slack, slack));
    return Within(got[at].real(), low.real(), high.real()) &&
           Within(got[at].imag(), low.imag(), high.imag());
  });
}

std::string BitMismatch(const Dense& got, const Dense& want) {
  const auto same = [](Real x, Real y) {
    return std::isnan(y) ? std::isnan(x) : x == y && std::signbit(x) == std::signbit(y);
  };
  return Compare(got, want, [&](At at) {
    const Number rounded = Round(want.type, want[at]);
    return same(got[at].real(), rounded.real()) && same(got[at].imag(), rounded.imag());
  });
}

std::string ByteMismatch(std::string_view got, std::string_view want) {
  if (got.size() != want.size()) {
    return absl::StrFormat("got %d bytes, want %d", got.size(), want.size());
  }
  const auto [in_got, in_want] = std::ranges::mismatch(got, want);
  if (in_got == got.end()) return "";
  return absl::StrFormat("byte %d of %d is %02X, want %02X", in_got - got.begin(), got.size(),
                         static_cast<uint8_t>(*in_got), static_cast<uint8_t>(*in_want));
}

}  // namespace gemmd::test
