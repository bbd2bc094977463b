// What the specialised product kernels ask of their arguments.
#pragma once

#include <cstdint>

#include "gemmd/ops.h"

namespace gemmd::kernels {

constexpr bool IsHalf(DataType type) { return type == DataType::kF16 || type == DataType::kBF16; }
constexpr bool IsHalfOrF32(DataType type) { return IsHalf(type) || type == DataType::kF32; }

// Whether it is D = alpha * A * B + beta * C and no more, with numbers as coefficients, A and B
// unscaled and of one type, and C of D's.
inline bool IsPlainProduct(const ops::Arithmetic<Tensor>& arithmetic,
                           const ops::Product<Tensor>& product) {
  const auto& [c, bias, d, pre_activation] = product.results;
  const DataType type = product.a.elements.type;
  return product.k() > 0 && !product.a.quantized() && !product.b.quantized() &&
         product.b.elements.type == type && arithmetic.accumulator == ops::AccumulatorFor({type}) &&
         !arithmetic.alpha.matrix && !arithmetic.beta.matrix &&
         arithmetic.activation == Activation::kNone && !bias && !pre_activation &&
         (!c || c.type == d.type);
}

// Whether the epilogue's arithmetic is F32, and all that it reads and writes is F32, F16 or BF16.
inline bool FinishesInF32(const ops::Arithmetic<Tensor>& arithmetic,
                          const ops::Results<Tensor>& results) {
  bool fits = arithmetic.accumulator == DataType::kF32;
  auto check_type = [&](const Tensor& tensor, ops::Access) {
    fits &= !tensor || IsHalfOrF32(tensor.type);
    return tensor;
  };
  arithmetic.Map(check_type);
  results.Map(check_type);
  return fits;
}

// Whether the rows are contiguous and each starts at a multiple of `bytes`.
inline bool HasAlignedRows(const Tensor& tensor, int bytes = 16) {
  const int64_t strides =
      (tensor.rows > 1 ? tensor.row_stride : 0) | (tensor.batch > 1 ? tensor.batch_stride : 0);
  return (tensor.col_stride == 1 || tensor.cols == 1) &&
         reinterpret_cast<uintptr_t>(tensor.data) % bytes == 0 &&
         strides % (8 * bytes / BitsOf(tensor.type)) == 0;
}

inline ops::Product<Tensor> WithRowMajorResult(const ops::Product<Tensor>& product) {
  return product.results.d.RunsAlongRows() ? product : product.Transposed();
}

// Whether each scale of a matrix of lines x k covers a whole stretch of k in the lines that it
// covers at all.
constexpr bool HasScalesAlongK(const ScaledTensor& matrix) {
  return !matrix.columnwise || IsUniform(matrix.recipe) || matrix.recipe == Recipe::kBlock2d;
}

// The scales of such a matrix with a row for each group of lines, and a column for each stretch.
constexpr Tensor ScalesAlongK(const ScaledTensor& matrix) {
  return matrix.columnwise ? Transposed(matrix.scales) : matrix.scales;
}

}  // namespace gemmd::kernels
