// What the preloaded library passes to the one that holds the client.
#pragma once

#include <cstddef>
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

enum class Fate : uint8_t { kDone, kRefused, kServerGone };

struct Attempt {
  Fate fate;
  char message[512];  // Unless it is done.
};

// Runs a valid product with elements on the server. Unless it is done, C is as it was.
extern "C" void GemmdBlasRun(const Product& product, Attempt& attempt) noexcept;

}  // namespace gemmd::blas
