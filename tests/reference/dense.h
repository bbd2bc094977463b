// Matrices as plain numbers, and how results are compared with them.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "tests/reference/numbers.h"

namespace gemmd::test {

using Rng = std::mt19937_64;

// From `low` to `high`, both included. The same on every standard library.
inline int64_t Between(int64_t low, int64_t high, Rng& rng) {
  return low + static_cast<int64_t>(rng() % static_cast<uint64_t>(high - low + 1));
}

struct Shape {
  int64_t rows = 1;
  int64_t cols = 1;
  int64_t batch = 1;

  int64_t size() const { return rows * cols * batch; }
  bool operator==(const Shape&) const = default;
};

// Such as "2x3x4", the batch first.
std::string Name(Shape shape);

// A position: the member of the batch, the row and the column.
struct At {
  int64_t b;
  int64_t i;
  int64_t j;
};

// Visits each position in row-major order.
void ForEach(Shape shape, const std::function<void(At)>& visit);

struct Dense {
  Type type = kNoType;
  Shape shape = {0, 0};
  std::vector<Number> elements;  // Row-major.

  // An extent of 1 is broadcast.
  Number operator[](At at) const { return elements[Index(at)]; }
  Number& operator[](At at) { return elements[Index(at)]; }

  int64_t Index(At at) const {
    const auto within = [](int64_t index, int64_t extent) { return extent == 1 ? 0 : index; };
    return (within(at.b, shape.batch) * shape.rows + within(at.i, shape.rows)) * shape.cols +
           within(at.j, shape.cols);
  }
};

// A matrix of what `element` gives: as it is, or rounded to the type.
Dense Exact(Type type, Shape shape, const std::function<Number(At)>& element);
Dense Rounded(Type type, Shape shape, const std::function<Number(At)>& element);

Dense Filled(Type type, Shape shape, Number value);
Dense Transposed(const Dense& matrix);

enum class Values {
  // From -3 to 3. Sums of their products are exact in any arithmetic, so a result can be compared
  // without a tolerance that might hide a misplaced element.
  kSmallIntegers,
  // Every bit in use: floats from -1 to 1, and the whole range of integers and of E2M1.
  kFull,
};

Dense Random(Type type, Shape shape, Values values, Rng& rng);

// What is wrong with `got`, or "". Each element must be one that a number within its `tolerance`
// (none if empty) of `want` rounds to. NaN matches NaN.
std::string Mismatch(const Dense& got, const Dense& want, const std::vector<Real>& tolerance = {});

// As Mismatch without a tolerance, but zeros must have the right sign too.
std::string BitMismatch(const Dense& got, const Dense& want);

// Where two byte strings first differ, or "".
std::string ByteMismatch(std::string_view got, std::string_view want);

}  // namespace gemmd::test
