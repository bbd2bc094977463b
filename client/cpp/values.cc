// The functions of the public value types.
#include <algorithm>
#include <format>

#include "gemmd/error.h"
#include "gemmd/matrix.h"
#include "gemmd/output.h"

namespace gemmd {
namespace {

[[noreturn]] void Refuse(const std::string& message) {
  throw Error(ErrorCode::kInvalidArgument, message, ErrorReason::kInvalidField);
}

// Makes one axis of a window, `start` and `extent`, relative to the matrix that `outer` cuts.
void Nest(int64_t outer_start, std::optional<int64_t> outer_extent, int64_t& start,
          std::optional<int64_t>& extent) {
  if (start < 0 || (outer_extent && extent.value_or(0) > *outer_extent - start)) {
    throw Error(ErrorCode::kOutOfRange, "a block leaves the window that it is cut from",
                ErrorReason::kOutOfBounds);
  }
  if (outer_extent && !extent) extent = *outer_extent - start;
  start += outer_start;
}

}  // namespace

std::string_view NameOf(ErrorCode code) {
  static constexpr std::string_view kNames[] = {"CANCELLED",
                                                "UNKNOWN",
                                                "INVALID_ARGUMENT",
                                                "DEADLINE_EXCEEDED",
                                                "NOT_FOUND",
                                                "ALREADY_EXISTS",
                                                "PERMISSION_DENIED",
                                                "RESOURCE_EXHAUSTED",
                                                "FAILED_PRECONDITION",
                                                "ABORTED",
                                                "OUT_OF_RANGE",
                                                "UNIMPLEMENTED",
                                                "INTERNAL",
                                                "UNAVAILABLE",
                                                "DATA_LOSS",
                                                "UNAUTHENTICATED"};
  const size_t index = static_cast<size_t>(code) - 1;
  return index < std::size(kNames) ? kNames[index] : "UNKNOWN";
}

Matrix Matrix::Block(Window part) const {
  if (window) {
    Nest(window->row, window->rows, part.row, part.rows);
    Nest(window->col, window->cols, part.col, part.cols);
  }
  Matrix block = *this;
  block.window = part;
  return block;
}

Matrix Matrix::WithScales(Scales new_scales) const {
  Matrix scaled = *this;
  scaled.scales = std::make_shared<const Scales>(std::move(new_scales));
  return scaled;
}

Layout Matrix::layout() const {
  if (!type) Refuse("type is unset; a matrix in host memory needs one");
  const bool by_columns = order == Order::kColumnMajor;
  const int64_t lines = by_columns ? cols : rows;
  const int64_t length = by_columns ? rows : cols;
  const int64_t pitch = leading_dimension == 0 ? length : leading_dimension;
  const int64_t batch = batch_count.value_or(1);
  const auto product = [](int64_t a, int64_t b) { return static_cast<double>(a) * b; };
  const double member = std::max(product(lines, pitch), product(batch_stride.value_or(0), 1));
  if (std::min({rows, cols, batch, batch_stride.value_or(0)}) < 0 || pitch < length ||
      member * std::max<int64_t>(batch, 1) > 0x1p56) {
    Refuse(std::format("{} x {} x {} elements with leading_dimension {} is not a possible shape",
                       batch, rows, cols, leading_dimension));
  }
  return {*type,
          batch,
          rows,
          cols,
          batch_stride.value_or(lines * pitch),
          by_columns ? 1 : pitch,
          by_columns ? pitch : 1};
}

const Bytes& Matrix::bytes() const {
  const Bytes* host = std::get_if<Bytes>(&source);
  if (host == nullptr) Refuse("the matrix is not in host memory");
  return *host;
}

void Matrix::ExpectType(DataType expected) const {
  if (type == expected) return;
  Refuse(std::format("the matrix holds {}, not {}", type ? NameOf(*type) : "an unknown type",
                     NameOf(expected)));
}

Output Output::Over(const Matrix& matrix) {
  const BufferRef* buffer = std::get_if<BufferRef>(&matrix.source);
  if (buffer == nullptr) Refuse("only a matrix in a buffer can be overwritten");
  return {matrix.type,         *buffer,      matrix.order, matrix.leading_dimension,
          matrix.batch_stride, matrix.window};
}

}  // namespace gemmd
