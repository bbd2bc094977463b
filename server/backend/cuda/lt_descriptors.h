// One call of cuBLASLt, described in its terms.
#pragma once

#include <cublasLt.h>

#include "server/backend/cuda/plan/lt_shape.h"

namespace gemmd::server {

// They live on the stack, and need no destroying.
class LtDescriptors {
 public:
  struct Pointers {
    const void* bias;
    const void* pre_activation;
    const void* a_scales;
    const void* b_scales;
  };

  LtDescriptors(const LtShape& shape, const Pointers& pointers);

  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  cublasLtMatmulDescOpaque_t matmul;
  cublasLtMatrixLayoutOpaque_t a, b, c, d;

 private:
  void Note(cublasStatus_t result);
  template <typename T>
  void Set(cublasLtMatmulDescAttributes_t attribute, T value);
  void Describe(cublasLtMatrixLayoutOpaque_t& layout, const LtShape::Matrix& matrix, int64_t rows,
                int64_t cols, const LtShape& shape);
};

}  // namespace gemmd::server
