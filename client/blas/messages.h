// What the preloaded library and its agent say to each other. The agent's standard input is a
// packet socket that carries these, and its standard output is a memfd with the matrices.
#pragma once

#include <complex>
#include <cstdint>

#include "gemmd/data_type.h"

namespace gemmd::blas {

// A packed, column-major matrix in the memfd.
struct Place {
  int64_t offset;
  int64_t rows;
  int64_t cols;
};

// C = alpha * op(A) * op(B) + beta * C.
struct Task {
  DataType type = DataType::kF32;
  char transa;  // 'N', 'T' or 'C'.
  char transb;
  std::complex<double> alpha;
  std::complex<double> beta;
  Place a;
  Place b;
  Place c;  // The last in the memfd. Not filled when beta is 0.

  int64_t EndOf(const Place& place) const {
    return place.offset + BytesOf(type, place.rows * place.cols);
  }
};

enum class Fate : uint8_t { kDone, kFailed, kUnreachable };

struct Answer {
  Fate fate = Fate::kDone;
  char message[512] = {};  // Unless it is done.
};

}  // namespace gemmd::blas
