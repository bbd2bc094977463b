// Products: widen both operands to the accumulator, multiply, finish and narrow.
#include <algorithm>
#include <limits>
#include <vector>

#include <cblas.h>

#include "common/ops/element_math.h"
#include "common/ops/routing.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/loops.h"

namespace gemmd::server::cpu {
namespace {

// `rows` rows of member `b` from `first_row` on, packed and row-major.
template <typename Acc>
std::vector<Acc> Widen(const ScaledTensor& matrix, int64_t b, int64_t first_row, int64_t rows,
                       bool conjugate = false) {
  const Layout member = {.rows = rows, .cols = matrix.elements.cols};
  std::vector<Acc> values;
  values.reserve(member.elements());
  ForEachIndex(member, [&](int64_t, int64_t i, int64_t j) {
    const Acc value = LoadValue<Acc>(matrix, b, first_row + i, j);
    values.push_back(conjugate ? Conjugate(value) : value);
  });
  return values;
}

// d = a * b, all packed and row-major.
template <typename Acc>
void MultiplyPacked(int64_t m, int64_t n, int64_t k, const Acc* a, const Acc* b, Acc* d) {
  if constexpr (!std::is_integral_v<Acc>) {
    if (k > 0 && std::max({m, n, k}) <= std::numeric_limits<blasint>::max()) {
      auto call = [&](auto gemm, auto one, auto zero) {
        gemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, m, n, k, one, a, k, b, n, zero, d, n);
      };
      const Acc one = FromReal<Acc>(1);
      const Acc zero{};
      if constexpr (std::is_same_v<Acc, float>) return call(cblas_sgemm, one, zero);
      if constexpr (std::is_same_v<Acc, double>) return call(cblas_dgemm, one, zero);
      if constexpr (kIsComplex<Acc>)
        return call(sizeof(Acc) == 8 ? cblas_cgemm : cblas_zgemm, &one, &zero);
    }
  }
  std::fill_n(d, m * n, Acc{});
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t p = 0; p < k; ++p) {
      for (int64_t j = 0; j < n; ++j) d[i * n + j] = d[i * n + j] + a[i * k + p] * b[p * n + j];
    }
  }
}

template <typename Acc>
void Finish(const ops::Arithmetic<Tensor>& arithmetic, const ops::Results<Tensor>& results,
            int64_t b, int64_t i, int64_t j, Acc product) {
  Acc value = Weighted(ValueOf<Acc>(arithmetic.alpha, b), product);
  if (results.c) {
    value = value + Weighted(ValueOf<Acc>(arithmetic.beta, b), Load<Acc>(results.c, b, i, j));
  }
  if (results.bias) value = value + Load<Acc>(results.bias, b, i, j);
  if (results.pre_activation) Store(results.pre_activation, b, i, j, value);
  Store(results.d, b, i, j, Activate(arithmetic.activation, value));
}

}  // namespace

void Multiply(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product) {
  WithAccumulator(arithmetic.accumulator, [&]<typename Acc>() {
    const int64_t m = product.m();
    const int64_t n = product.n();
    std::vector<Acc> sums(m * n);
    for (int64_t b = 0; b < product.batch(); ++b) {
      MultiplyPacked(m, n, product.k(), Widen<Acc>(product.a, b, 0, m, product.conjugate_a).data(),
                     Widen<Acc>(product.b, b, 0, product.k(), product.conjugate_b).data(),
                     sums.data());
      for (int64_t i = 0; i < m; ++i) {
        for (int64_t j = 0; j < n; ++j)
          Finish(arithmetic, product.results, b, i, j, sums[i * n + j]);
      }
    }
  });
}

void Multiply(const ops::GroupedRows<Tensor>& rows, std::span<const ops::Experts<Tensor>> experts) {
  if (IsSet(rows.skip)) return;
  WithAccumulator(rows.accumulator, [&]<typename Acc>() {
    const int64_t n = rows.d.cols;
    const int64_t k = rows.a.elements.cols;
    std::vector<Acc> sums(rows.d.rows * n);
    const int64_t* offset = Int64s(rows.offsets);
    for (const auto& [b] : experts) {
      for (int64_t member = 0; member < b.elements.batch; ++member, ++offset) {
        const int64_t m = offset[1] - offset[0];
        if (m == 0) continue;
        MultiplyPacked(m, n, k, Widen<Acc>(rows.a, 0, offset[0], m).data(),
                       Widen<Acc>(b, member, 0, k).data(), sums.data() + offset[0] * n);
      }
    }
    ForEachIndex(rows.d,
                 [&](int64_t, int64_t i, int64_t j) { Store(rows.d, 0, i, j, sums[i * n + j]); });
  });
}

void Run(const ops::Epilogue<Tensor>& op) {
  WithAccumulator(op.arithmetic.accumulator, [&]<typename Acc>() {
    ForEachIndex(op.results.d, [&](int64_t b, int64_t i, int64_t j) {
      Acc product = Load<Acc>(op.product, b, i, j);
      for (const Tensor& factor : op.factors) {
        if (factor) product = product * FromReal<Acc>(FloatAt(factor, b, i, j));
      }
      Finish(op.arithmetic, op.results, b, i, j, product);
    });
  });
}

}  // namespace gemmd::server::cpu
