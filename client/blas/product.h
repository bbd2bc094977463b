// One call of a GEMM function.
#pragma once

#include <complex>
#include <cstdint>

#include "gemmd/data_type.h"

namespace gemmd::blas {

// C = alpha * op(A) * op(B) + beta * C, column-major, with BLAS's argument names.
struct Product {
  DataType type;
  char transa;  // 'N', 'T' or 'C'.
  char transb;
  int64_t m;
  int64_t n;
  int64_t k;
  const void* alpha;
  const void* a;
  int64_t lda;
  const void* b;
  int64_t ldb;
  const void* beta;
  void* c;
  int64_t ldc;
};

// Reads alpha or beta.
inline std::complex<double> ScalarAt(DataType type, const void* value) {
  if (type == DataType::kF32) return *static_cast<const float*>(value);
  if (type == DataType::kF64) return *static_cast<const double*>(value);
  if (type == DataType::kC64) return *static_cast<const std::complex<float>*>(value);
  return *static_cast<const std::complex<double>*>(value);
}

}  // namespace gemmd::blas
