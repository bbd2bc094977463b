// The shape and strides of a batch of matrices. Usable from host and device code.
#pragma once

#include <cstdint>

#include "gemmd/data_type.h"

namespace gemmd {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Element (b, i, j) is at b * batch_stride + i * row_stride + j * col_stride. Strides count
// elements and are never negative; a stride of 0 repeats the matrix along that axis.
struct Layout {
  DataType type = DataType::kF32;
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  static constexpr Layout RowMajor(DataType type, int64_t rows, int64_t cols, int64_t batch = 1) {
    return {type, batch, rows, cols, rows * cols, cols, 1};
  }
  static constexpr Layout ColumnMajor(DataType type, int64_t rows, int64_t cols,
                                      int64_t batch = 1) {
    return {type, batch, rows, cols, rows * cols, 1, rows};
  }

  constexpr bool empty() const { return batch == 0 || rows == 0 || cols == 0; }
  constexpr int64_t elements() const { return batch * rows * cols; }
  constexpr int64_t Index(int64_t b, int64_t i, int64_t j) const {
    return b * batch_stride + i * row_stride + j * col_stride;
  }
  // From the first element's first byte to the last element's last.
  constexpr int64_t SpanBytes() const {
    return empty() ? 0 : BytesOf(type, Index(batch - 1, rows - 1, cols - 1) + 1);
  }
  // Whether walking along a row is the better way through memory than walking down a column.
  constexpr bool RunsAlongRows() const {
    if (col_stride == 1 && row_stride == 1) return cols >= rows;
    return col_stride == 1 || (row_stride != 1 && col_stride <= row_stride);
  }

  constexpr bool operator==(const Layout&) const = default;
};

// Exchanges the rows and columns of a Layout, or of anything derived from one.
template <typename Matrix>
constexpr Matrix Transposed(const Matrix& matrix) {
  Matrix result = matrix;
  result.rows = matrix.cols;
  result.cols = matrix.rows;
  result.row_stride = matrix.col_stride;
  result.col_stride = matrix.row_stride;
  return result;
}

}  // namespace gemmd
