// libgemmd_blas_remote.so: the half that holds the client. It is loaded privately and late, so that
// gRPC's symbols never meet the program's, and programs without large products never load it.
#include <complex>
#include <cstdio>
#include <cstring>
#include <memory>

#include "client/blas/product.h"
#include "gemmd/client.h"

namespace gemmd::blas {
namespace {

Scalar ScalarAt(DataType type, const void* value) {
  if (type == DataType::kF32) return double{*static_cast<const float*>(value)};
  if (type == DataType::kF64) return *static_cast<const double*>(value);
  if (type == DataType::kC128) return *static_cast<const std::complex<double>*>(value);
  return std::complex<double>(*static_cast<const std::complex<float>*>(value));
}

bool IsZero(const Scalar& scalar) {
  const auto* real = std::get_if<double>(&scalar);
  return real != nullptr ? *real == 0 : std::get<std::complex<double>>(scalar) == 0.0;
}

Transpose TransposeOf(char trans) {
  if (trans == 'N') return Transpose::kNone;
  return trans == 'T' ? Transpose::kTranspose : Transpose::kConjugateTranspose;
}

void CopyColumns(const Matrix& shape, const void* from, int64_t from_ld, void* to, int64_t to_ld) {
  const int64_t width = BytesOf(*shape.type, 1);
  for (int64_t col = 0; col < shape.cols; ++col) {
    std::memcpy(static_cast<std::byte*>(to) + col * to_ld * width,
                static_cast<const std::byte*>(from) + col * from_ld * width, shape.rows * width);
  }
}

// The stored matrix whose op is rows x cols. What lies between its columns is never read or sent.
Matrix Operand(DataType type, char trans, int64_t rows, int64_t cols, const void* data,
               int64_t ld) {
  if (trans != 'N') std::swap(rows, cols);
  const int64_t bytes = BytesOf(type, rows * cols);
  Matrix matrix = {type, rows, cols, Bytes::Borrow(data, bytes), Order::kColumnMajor};
  if (ld == rows) return matrix;
  const auto packed = std::make_shared_for_overwrite<std::byte[]>(bytes);
  CopyColumns(matrix, data, ld, packed.get(), rows);
  matrix.source = Bytes({packed.get(), static_cast<size_t>(bytes)}, packed);
  return matrix;
}

void Run(const Product& p) {
  // Never destroyed: the program may multiply while it exits, and a forked child must not touch it.
  static Client& client = *new Client();
  Gemm gemm = {.a = Operand(p.type, p.transa, p.m, p.k, p.a, p.lda),
               .b = Operand(p.type, p.transb, p.k, p.n, p.b, p.ldb),
               .alpha = ScalarAt(p.type, p.alpha),
               .beta = ScalarAt(p.type, p.beta),
               .transpose_a = TransposeOf(p.transa),
               .transpose_b = TransposeOf(p.transb),
               .output = {.type = p.type, .order = Order::kColumnMajor}};
  if (!IsZero(gemm.beta)) gemm.c = Operand(p.type, 'N', p.m, p.n, p.c, p.ldc);
  // C is written only once the whole result is here.
  const Matrix d = client.Run(std::move(gemm)).d;
  CopyColumns(d, d.bytes().data(), p.m, p.c, p.ldc);
}

}  // namespace

void GemmdBlasRun(const Product& product, Attempt& attempt) noexcept {
  try {
    Run(product);
    attempt.fate = Fate::kDone;
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    const bool gone = error != nullptr && error->code() == ErrorCode::kUnavailable;
    attempt.fate = gone ? Fate::kServerGone : Fate::kRefused;
    std::snprintf(attempt.message, sizeof(attempt.message), "%s", failure.what());
  }
}

}  // namespace gemmd::blas
