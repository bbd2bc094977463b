// Products, tile by tile: widen the operands to the accumulator if need be, multiply, finish and
// narrow.
#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <span>
#include <vector>

#include <cblas.h>

#include "common/ops/element_math.h"
#include "common/ops/routing.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/helper_threads.h"
#include "server/backend/cpu/loops.h"
#include "server/program/view.h"

namespace gemmd::server::cpu {
namespace {

// A thread works on one tile of D at a time, in steps along k. That bounds its memory for sums and
// widened operands.
constexpr int64_t kSide = 512;
constexpr int64_t kDepth = 1024;
// Fewer take less time than starting a thread does.
constexpr double kTermsForAThread = 1 << 22;

template <DataType kType>
constexpr TypeSet kOnly = TypeSet{1} << static_cast<int>(kType);

// These take a run of row `i` from column `j` on, and look up the type once for all of it.
template <typename Acc>
void LoadRow(const Tensor& tensor, int64_t b, int64_t i, int64_t j, std::span<Acc> values) {
  WithType<kDecodable<Acc>>(tensor.type, [&]<DataType kType>() {
    const Tensor local = tensor;  // Which no store can change.
    for (Acc& value : values) value = Load<Acc, kOnly<kType>>(local, b, i, j++);
  });
}

template <typename Acc>
void StoreRow(const Tensor& tensor, int64_t b, int64_t i, int64_t j, std::span<Acc> values) {
  WithType<kEncodable<Acc>>(tensor.type, [&]<DataType kType>() {
    const Tensor local = tensor;
    for (const Acc value : values) Store<Acc, kOnly<kType>>(local, b, i, j++, value);
  });
}

template <typename Acc>
void LoadValues(const ScaledTensor& matrix, int64_t b, int64_t i, int64_t j,
                std::span<Acc> values) {
  if (!matrix.quantized() && !matrix.multiplier) return LoadRow(matrix.elements, b, i, j, values);
  for (Acc& value : values) value = LoadValue<Acc>(matrix, b, i, j++);
}

// Whether BLAS can use lines of `length` elements of `tensor`, `ld` apart, where they are.
template <typename Acc>
bool SuitsBlas(const Tensor& tensor, DataType accumulator, int64_t length, int64_t stride,
               int64_t ld) {
  return tensor.type == accumulator && (stride == 1 || length == 1) && ld >= length &&
         ld <= std::numeric_limits<blasint>::max() &&
         reinterpret_cast<uintptr_t>(tensor.data) % alignof(Acc) == 0;
}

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
    if (!matrix.multiplier && !conjugate &&
        SuitsBlas<Acc>(source, accumulator, inner.count, inner_stride, ld)) {
      data = static_cast<const Acc*>(source.data) + source.Index(b, rows.first, cols.first);
      return;
    }
    widened_.resize(outer.count * inner.count);
    const ScaledTensor lines = by_rows ? matrix : Transposed(matrix);
    for (int64_t i = 0; i < outer.count; ++i) {
      LoadValues(lines, b, outer.first + i, inner.first,
                 std::span(widened_).subspan(i * inner.count, inner.count));
    }
    if (conjugate) {
      for (Acc& value : widened_) value = Conjugate(value);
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

// The sums of one tile, by rows. With a short k, a copy of them would take longer than the product,
// so they lie in D itself where they can.
template <typename Acc>
class Sums {
 public:
  void Clear(const ops::Results<Tensor>& results, DataType accumulator, int64_t b, Range rows,
             Range cols) {
    const Tensor& d = results.d;
    width_ = cols.count;
    ld = rows.count > 1 ? d.row_stride : width_;
    // C may be D.
    if (!results.c && SuitsBlas<Acc>(d, accumulator, width_, d.col_stride, ld)) {
      data = static_cast<Acc*>(d.data) + d.Index(b, rows.first, cols.first);
    } else {
      apart_.resize(rows.count * width_);
      data = apart_.data();
      ld = width_;
    }
    for (int64_t i = 0; i < rows.count; ++i) std::ranges::fill(Row(i), Acc{});
  }

  std::span<Acc> Row(int64_t i) const { return std::span(data + i * ld, width_); }
  bool in_d() const { return data != apart_.data(); }

  Acc* data = nullptr;
  int64_t ld = 0;

 private:
  int64_t width_ = 0;
  std::vector<Acc> apart_;
};

// d += a * b
template <typename Acc>
void Accumulate(int64_t m, int64_t n, int64_t k, const Panel<Acc>& a, const Panel<Acc>& b,
                const Sums<Acc>& d) {
  const Acc one = FromReal<Acc>(1);
  auto gemm = [&](auto function, auto scalar) {
    function(CblasRowMajor, a.turn(), b.turn(), m, n, k, scalar, a.data, a.ld, b.data, b.ld, scalar,
             d.data, d.ld);
  };
  // BLAS would pack the whole matrix for a product with a vector.
  auto gemv = [&](auto function) {
    const Panel<Acc>& matrix = n == 1 ? a : b;
    const Panel<Acc>& vector = n == 1 ? b : a;
    const int64_t length = n == 1 ? m : n;
    const bool along_k = matrix.by_rows == (n == 1);
    function(CblasRowMajor, along_k ? CblasNoTrans : CblasTrans, along_k ? length : k,
             along_k ? k : length, one, matrix.data, matrix.ld, vector.data,
             vector.by_rows == (n == 1) ? vector.ld : 1, one, d.data, n == 1 ? d.ld : 1);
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
        for (int64_t j = 0; j < n; ++j) d.Row(i)[j] += a(i, p) * b(p, j);
      }
    }
  }
}

// Turns `sums`, which belong in row `i` from column `j` on, into the values of D.
template <typename Acc>
void Finish(const ops::Arithmetic<Tensor>& arithmetic, const ops::Results<Tensor>& results,
            int64_t b, int64_t i, int64_t j, std::span<Acc> sums) {
  std::array<Acc, kSide> room;
  const std::span terms = std::span(room).first(sums.size());
  if (const Acc alpha = ValueOf<Acc>(arithmetic.alpha, b); alpha != FromReal<Acc>(1)) {
    for (Acc& sum : sums) sum = Weighted(alpha, sum);
  }
  if (results.c) {
    const Acc beta = ValueOf<Acc>(arithmetic.beta, b);
    LoadRow(results.c, b, i, j, terms);
    for (size_t e = 0; e < sums.size(); ++e) sums[e] = sums[e] + Weighted(beta, terms[e]);
  }
  if (results.bias) {
    LoadRow(results.bias, b, i, j, terms);
    for (size_t e = 0; e < sums.size(); ++e) sums[e] = sums[e] + terms[e];
  }
  if (results.pre_activation) StoreRow(results.pre_activation, b, i, j, sums);
  if (arithmetic.activation != Activation::kNone) {
    for (Acc& sum : sums) sum = Activate(arithmetic.activation, sum);
  }
}

// The `index`th piece of `all`.
Range Piece(Range all, int64_t index, int64_t length) {
  return {all.first + index * length, std::min(length, all.count - index * length)};
}

// Computes `rows` of every member of D. Member b multiplies by member `first_of_b` + b of B.
template <typename Acc>
void MultiplyRows(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product,
                  Range rows, int64_t first_of_b) {
  const int64_t n = product.n(), k = product.k();
  const int64_t down = CeilDiv(rows.count, kSide), across = CeilDiv(n, kSide);
  const int64_t tiles = product.batch() * down * across;
  const double terms = static_cast<double>(product.batch() * rows.count * n) * (k + 1.0);
  const auto threads = static_cast<int64_t>(std::min<double>(tiles, terms / kTermsForAThread));
  std::atomic<int64_t> next = 0;
  RunOnThreads(threads, [&] {
    Panel<Acc> left, right;
    Sums<Acc> sums;
    for (int64_t tile = next++; tile < tiles; tile = next++) {
      const int64_t b = tile / across / down;
      const Range is = Piece(rows, tile / across % down, kSide);
      const Range js = Piece({0, n}, tile % across, kSide);
      sums.Clear(product.results, arithmetic.accumulator, b, is, js);
      for (int64_t p = 0; p < CeilDiv(k, kDepth); ++p) {
        const Range ps = Piece({0, k}, p, kDepth);
        left.Take(product.a, arithmetic.accumulator, b, is, ps, product.conjugate_a);
        right.Take(product.b, arithmetic.accumulator, first_of_b + b, ps, js, product.conjugate_b);
        Accumulate(is.count, js.count, ps.count, left, right, sums);
      }
      for (int64_t i = 0; i < is.count; ++i) {
        Finish(arithmetic, product.results, b, is.first + i, js.first, sums.Row(i));
        if (!sums.in_d()) StoreRow(product.results.d, b, is.first + i, js.first, sums.Row(i));
      }
    }
  });
}

}  // namespace

void Multiply(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product) {
  WithAccumulator(arithmetic.accumulator, [&]<typename Acc>() {
    MultiplyRows<Acc>(arithmetic, product, {0, product.m()}, 0);
  });
}

void Multiply(const ops::GroupedRows<Tensor>& rows, std::span<const ops::Experts<Tensor>> experts) {
  if (IsSet(rows.skip)) return;
  WithAccumulator(rows.accumulator, [&]<typename Acc>() {
    const ops::Arithmetic<Tensor> plain = {.accumulator = rows.accumulator};
    const int64_t* offset = Int64s(rows.offsets);
    for (const auto& [b] : experts) {
      for (int64_t member = 0; member < b.elements.batch; ++member, ++offset) {
        MultiplyRows<Acc>(plain, {rows.a, b, {.d = rows.d}}, {offset[0], offset[1] - offset[0]},
                          member);
      }
    }
    MultiplyRows<Acc>(plain, {.results = {.d = rows.d}}, {*offset, rows.d.rows - *offset}, 0);
  });
}

void Run(const ops::Epilogue<Tensor>& op) {
  WithAccumulator(op.arithmetic.accumulator, [&]<typename Acc>() {
    ForEachIndex(op.results.d, [&](int64_t b, int64_t i, int64_t j) {
      Acc product = Load<Acc>(op.product, b, i, j);
      for (const Tensor& factor : op.factors) {
        if (factor) product = product * FromReal<Acc>(FloatAt(factor, b, i, j));
      }
      Finish(op.arithmetic, op.results, b, i, j, std::span(&product, 1));
      StoreRow(op.results.d, b, i, j, std::span(&product, 1));
    });
  });
}

}  // namespace gemmd::server::cpu
