// Products, tile by tile: widen the operands to the accumulator if need be, multiply, finish and
// narrow.
#include <algorithm>
#include <limits>
#include <vector>

#include <cblas.h>

#include "common/ops/element_math.h"
#include "common/ops/routing.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/loops.h"
#include "server/program/view.h"

namespace gemmd::server::cpu {
namespace {

// Products run in tiles of this side, which bounds the memory for sums and widened operands.
constexpr int64_t kTile = 1024;

// Some rows and columns of an operand, in the accumulator's type and as BLAS can take them.
template <typename Acc>
class Panel {
 public:
  // Points into the operand if it is like that already.
  void Take(const ScaledTensor& matrix, DataType accumulator, int64_t b, Range rows, Range cols,
            bool conjugate) {
    const Tensor& source = matrix.elements;
    by_rows = source.RunsAlongRows();
    const auto [outer, inner] = by_rows ? std::pair(rows, cols) : std::pair(cols, rows);
    const auto [outer_stride, inner_stride] = by_rows
                                                  ? std::pair(source.row_stride, source.col_stride)
                                                  : std::pair(source.col_stride, source.row_stride);
    ld = outer.count > 1 ? outer_stride : inner.count;
    if (source.type == accumulator && !matrix.multiplier && !conjugate &&
        (inner_stride == 1 || inner.count == 1) && ld >= inner.count &&
        ld <= std::numeric_limits<blasint>::max() &&
        reinterpret_cast<uintptr_t>(source.data) % alignof(Acc) == 0) {
      data = static_cast<const Acc*>(source.data) + source.Index(b, rows.first, cols.first);
      return;
    }
    widened_.clear();
    for (int64_t i = outer.first; i < outer.first + outer.count; ++i) {
      for (int64_t j = inner.first; j < inner.first + inner.count; ++j) {
        const Acc value = LoadValue<Acc>(matrix, b, by_rows ? i : j, by_rows ? j : i);
        widened_.push_back(conjugate ? Conjugate(value) : value);
      }
    }
    data = widened_.data();
    ld = inner.count;
  }

  Acc operator()(int64_t i, int64_t j) const { return data[by_rows ? i * ld + j : j * ld + i]; }
  CBLAS_TRANSPOSE turn() const { return by_rows ? CblasNoTrans : CblasTrans; }

  const Acc* data = nullptr;
  int64_t ld = 0;
  bool by_rows = true;

 private:
  std::vector<Acc> widened_;
};

// d += a * b, where d is packed and row-major.
template <typename Acc>
void Accumulate(int64_t m, int64_t n, int64_t k, const Panel<Acc>& a, const Panel<Acc>& b, Acc* d) {
  const Acc one = FromReal<Acc>(1);
  auto gemm = [&](auto function, auto scalar) {
    function(CblasRowMajor, a.turn(), b.turn(), m, n, k, scalar, a.data, a.ld, b.data, b.ld, scalar,
             d, n);
  };
  // BLAS would pack the whole matrix for a product with a vector.
  auto gemv = [&](auto function) {
    const Panel<Acc>& matrix = n == 1 ? a : b;
    const Panel<Acc>& vector = n == 1 ? b : a;
    const int64_t length = n == 1 ? m : n;
    const bool along_k = matrix.by_rows == (n == 1);
    function(CblasRowMajor, along_k ? CblasNoTrans : CblasTrans, along_k ? length : k,
             along_k ? k : length, one, matrix.data, matrix.ld, vector.data,
             vector.by_rows == (n == 1) ? vector.ld : 1, one, d, 1);
  };
  const bool thin = m == 1 || n == 1;
  if constexpr (std::is_same_v<Acc, float>) {
    thin ? gemv(cblas_sgemv) : gemm(cblas_sgemm, one);
  } else if constexpr (std::is_same_v<Acc, double>) {
    thin ? gemv(cblas_dgemv) : gemm(cblas_dgemm, one);
  } else if constexpr (kIsComplex<Acc>) {
    gemm(sizeof(Acc) == 8 ? cblas_cgemm : cblas_zgemm, &one);
  } else {
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t p = 0; p < k; ++p) {
        for (int64_t j = 0; j < n; ++j) d[i * n + j] += a(i, p) * b(p, j);
      }
    }
  }
}

template <typename Acc>
class TiledProduct {
 public:
  explicit TiledProduct(DataType accumulator) : accumulator_(accumulator) {}

  // Calls `finish(i, j, sum)` for `rows` of a's member times b's.
  template <typename F>
  void Run(const ops::Product<Tensor>& product, int64_t a_member, int64_t b_member, Range rows,
           F&& finish) {
    auto tiles = [](Range all, auto&& f) {
      for (int64_t at = 0; at < all.count; at += kTile)
        f(Range{all.first + at, std::min(kTile, all.count - at)});
    };
    tiles(rows, [&](Range is) {
      tiles({0, product.n()}, [&](Range js) {
        sums_.assign(is.count * js.count, Acc{});
        tiles({0, product.k()}, [&](Range ps) {
          a_.Take(product.a, accumulator_, a_member, is, ps, product.conjugate_a);
          b_.Take(product.b, accumulator_, b_member, ps, js, product.conjugate_b);
          Accumulate(is.count, js.count, ps.count, a_, b_, sums_.data());
        });
        const Acc* sum = sums_.data();
        for (int64_t i = is.first; i < is.first + is.count; ++i) {
          for (int64_t j = js.first; j < js.first + js.count; ++j) finish(i, j, *sum++);
        }
      });
    });
  }

 private:
  const DataType accumulator_;
  Panel<Acc> a_;
  Panel<Acc> b_;
  std::vector<Acc> sums_;
};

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
    TiledProduct<Acc> tiled(arithmetic.accumulator);
    for (int64_t b = 0; b < product.batch(); ++b) {
      tiled.Run(product, b, b, {0, product.m()}, [&](int64_t i, int64_t j, Acc sum) {
        Finish(arithmetic, product.results, b, i, j, sum);
      });
    }
  });
}

void Multiply(const ops::GroupedRows<Tensor>& rows, std::span<const ops::Experts<Tensor>> experts) {
  if (IsSet(rows.skip)) return;
  WithAccumulator(rows.accumulator, [&]<typename Acc>() {
    TiledProduct<Acc> tiled(rows.accumulator);
    auto store = [&](int64_t i, int64_t j, Acc sum) { Store(rows.d, 0, i, j, sum); };
    const int64_t* offset = Int64s(rows.offsets);
    for (const auto& [b] : experts) {
      for (int64_t member = 0; member < b.elements.batch; ++member, ++offset) {
        tiled.Run({rows.a, b, {.d = rows.d}}, 0, member, {offset[0], offset[1] - offset[0]}, store);
      }
    }
    tiled.Run({.results = {.d = rows.d}}, 0, 0, {*offset, rows.d.rows - *offset}, store);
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
