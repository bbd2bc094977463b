// A BF16 product on seeded random data, with known answers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gemmd/matrix.h"

namespace gemmd::load {

struct Shape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
};

// Row-major A (m x k) and B (k x n). Successive calls get different As, so that an answer that went
// to the wrong call is noticed. Immutable.
class Workload {
 public:
  explicit Workload(Shape shape);

  const Shape& shape() const { return shape_; }
  const Matrix& a(int64_t call) const { return VariantOf(call).a; }
  const Matrix& b() const { return b_; }
  int64_t result_bytes() const { return BytesOf(DataType::kBF16, shape_.m * shape_.n); }

  // Whether `d` is a(call) * b(), judged by elements from all over it, the first and last included.
  bool IsProduct(int64_t call, std::span<const std::byte> d) const;

 private:
  struct Sample {
    int64_t index;
    double value;
  };
  struct Variant {
    Matrix a;
    std::vector<Sample> samples;
  };

  const Variant& VariantOf(int64_t call) const { return variants_[call % variants_.size()]; }

  Shape shape_;
  Matrix b_;
  std::vector<Variant> variants_;
};

}  // namespace gemmd::load
