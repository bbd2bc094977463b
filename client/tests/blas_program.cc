// An ordinary BLAS program, for libgemmd_blas.so to be preloaded into. It multiplies, forks,
// multiplies in both processes, and exits with 0 if every result is right.
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <complex>
#include <vector>

#include <cblas.h>

namespace {

// Both have leading dimensions longer than their lines, and NaN where nothing may be read.
bool MultipliesReals() {
  const std::vector<double> a = {1, 2, NAN, 3, 4};
  std::vector<double> c = {NAN, NAN, -1, NAN, NAN};
  cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, 2, 2, 2, 2, a.data(), 3, a.data(), 3, 0,
              c.data(), 3);
  return c == std::vector<double>{10, 22, -1, 22, 50};
}

bool MultipliesComplexNumbers() {
  using Complex = std::complex<float>;
  const std::vector<Complex> a = {{3, 4}, {0, 1}};
  const Complex alpha(0, 1);
  const Complex beta(2, 0);
  Complex c(1, 1);
  cblas_cgemm(CblasColMajor, CblasConjTrans, CblasNoTrans, 1, 1, 2, &alpha, a.data(), 2, a.data(),
              2, &beta, &c, 1);
  return c == Complex(2, 28);
}

}  // namespace

int main() {
  if (!MultipliesReals()) return 1;
  const pid_t child = fork();
  if (!MultipliesComplexNumbers()) return 1;
  if (child == 0) return 0;
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0 ? 0 : 1;
}
