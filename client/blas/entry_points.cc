// BLAS's GEMM functions, in their Fortran and CBLAS forms, with 32-bit integers.
#include <cstddef>
#include <utility>

#include "client/blas/offload.h"

namespace gemmd::blas {
namespace {

// CBLAS's enumerators.
constexpr int kRowMajor = 101;
constexpr int kColumnMajor = 102;
constexpr int kNoTranspose = 111;

char Upper(char letter) { return static_cast<char>(letter & ~0x20); }

char Letter(int transpose) {
  return transpose >= kNoTranspose && transpose < kNoTranspose + 3 ? "NTC"[transpose - kNoTranspose]
                                                                   : '?';
}

// CBLAS passes real scalars by value and complex ones by address.
const void* AddressOf(const float& scalar) { return &scalar; }
const void* AddressOf(const double& scalar) { return &scalar; }
const void* AddressOf(const void* scalar) { return scalar; }

template <DataType kType>
void Fortran(const char* name, const void* caller, const char* transa, const char* transb,
             const int* m, const int* n, const int* k, const void* alpha, const void* a,
             const int* lda, const void* b, const int* ldb, const void* beta, void* c,
             const int* ldc) {
  if (TryOffload({kType, Upper(*transa), Upper(*transb), *m, *n, *k, alpha, a, *lda, b, *ldb, beta,
                  c, *ldc})) {
    return;
  }
  // Fortran passes the lengths of strings last.
  using Own =
      void(const char*, const char*, const int*, const int*, const int*, const void*, const void*,
           const int*, const void*, const int*, const void*, void*, const int*, size_t, size_t);
  static Own* const kOwn = reinterpret_cast<Own*>(FindOwnBlas(name, caller));
  kOwn(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, 1, 1);
}

template <DataType kType, typename Scalar>
void Cblas(const char* name, const void* caller, int order, int transa, int transb, int m, int n,
           int k, Scalar alpha, const void* a, int lda, const void* b, int ldb, Scalar beta,
           void* c, int ldc) {
  Product product = {kType,
                     Letter(transa),
                     Letter(transb),
                     m,
                     n,
                     k,
                     AddressOf(alpha),
                     a,
                     lda,
                     b,
                     ldb,
                     AddressOf(beta),
                     c,
                     ldc};
  if (order == kRowMajor) {  // Row-major C = A * B is column-major C' = B' * A'.
    std::swap(product.transa, product.transb);
    std::swap(product.m, product.n);
    std::swap(product.a, product.b);
    std::swap(product.lda, product.ldb);
  }
  if ((order == kRowMajor || order == kColumnMajor) && TryOffload(product)) return;
  using Own = void(int, int, int, int, int, int, Scalar, const void*, int, const void*, int, Scalar,
                   void*, int);
  static Own* const kOwn = reinterpret_cast<Own*>(FindOwnBlas(name, caller));
  kOwn(order, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define GEMMD_DEFINE_GEMM(letter, type, Scalar)                                                  \
  extern "C" void letter##gemm_(const char* transa, const char* transb, const int* m,            \
                                const int* n, const int* k, const void* alpha, const void* a,    \
                                const int* lda, const void* b, const int* ldb, const void* beta, \
                                void* c, const int* ldc) {                                       \
    Fortran<type>(__func__, __builtin_return_address(0), transa, transb, m, n, k, alpha, a, lda, \
                  b, ldb, beta, c, ldc);                                                         \
  }                                                                                              \
  extern "C" void cblas_##letter##gemm(int order, int transa, int transb, int m, int n, int k,   \
                                       Scalar alpha, const void* a, int lda, const void* b,      \
                                       int ldb, Scalar beta, void* c, int ldc) {                 \
    Cblas<type>(__func__, __builtin_return_address(0), order, transa, transb, m, n, k, alpha, a, \
                lda, b, ldb, beta, c, ldc);                                                      \
  }
// NOLINTEND(bugprone-macro-parentheses)

GEMMD_DEFINE_GEMM(s, DataType::kF32, float)
GEMMD_DEFINE_GEMM(d, DataType::kF64, double)
GEMMD_DEFINE_GEMM(c, DataType::kC64, const void*)
GEMMD_DEFINE_GEMM(z, DataType::kC128, const void*)

}  // namespace gemmd::blas
