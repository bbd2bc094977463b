// The functions of the public value types.
#include <algorithm>
#include <format>

#include "client/cpp/refuse.h"
#include "gemmd/error.h"
#include "gemmd/matrix.h"
#include "gemmd/output.h"

namespace gemmd {
namespace {

constexpr double kMostElements = 0x1p56;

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

bool IsPacked(const Matrix& matrix) {
  return matrix.order > Order::kColumnMajor || matrix.cute_layout;
}

// The largest offset that one mode adds.
int64_t ReachOf(const std::vector<int64_t>& shape, const std::vector<int64_t>& stride) {
  if (shape.size() != stride.size()) Refuse("cute_layout needs a stride for each extent");
  int64_t reach = 0;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] < 1 || stride[i] < 0 ||
        reach + static_cast<double>(shape[i]) * stride[i] > kMostElements) {
      Refuse(std::format("cute_layout has the impossible mode {}:{}", shape[i], stride[i]));
    }
    reach += (shape[i] - 1) * stride[i];
  }
  return reach;
}

int64_t LengthOf(const CuteLayout& layout) {
  const auto [bits, base, shift] = layout.swizzle;
  const int64_t block_bits = bits == 0 ? 0 : int64_t{bits} + base - std::min(shift, 0);
  if (block_bits < 0 || block_bits > 48) Refuse("cute_layout has an impossible swizzle");
  return RoundUp(ReachOf(layout.row_shape, layout.row_stride) +
                     ReachOf(layout.col_shape, layout.col_stride) + 1,
                 int64_t{1} << block_bits);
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
  if (std::holds_alternative<ViewRef>(source)) Refuse("a view has no blocks; Convert it first");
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

Matrix Matrix::WithLayout(CuteLayout new_layout) const {
  Matrix packed = *this;
  packed.order = Order::kCute;
  packed.cute_layout = std::make_shared<const CuteLayout>(std::move(new_layout));
  return packed;
}

Matrix Matrix::WithView(View view) const {
  if (std::holds_alternative<ViewRef>(source)) Refuse("a view has no views; Convert it first");
  return {.source = ViewRef{std::make_shared<const Matrix>(*this), std::move(view)}};
}

Layout Matrix::storage() const {
  if (!IsPacked(*this)) return layout();
  Matrix array = {type, 1, 0, {}, Order::kRowMajor, leading_dimension, batch_count, batch_stride};
  if (cute_layout) {
    array.cols = LengthOf(*cute_layout);
    return array.layout();
  }
  if (order == Order::kCute) Refuse("cute_layout is unset, but the order is kCute");
  if (interleave < 1) Refuse(std::format("interleave is {}; it must be at least 1", interleave));
  const bool by_rows = order == Order::kRowMajorInterleaved;
  const int64_t lines = by_rows ? rows : cols;
  const int64_t length = by_rows ? cols : rows;
  if (std::min(lines, length) < 0 || static_cast<double>(length) * interleave > kMostElements) {
    Refuse(std::format("{} x {} elements is not a possible shape", rows, cols));
  }
  array.rows = lines / interleave + (lines % interleave != 0);
  array.cols = length * interleave;
  return array.layout();
}

Layout Matrix::layout() const {
  if (IsPacked(*this)) Refuse("an interleaved or CuTe matrix has no strides; Convert it first");
  if (std::holds_alternative<ViewRef>(source)) Refuse("a view has no layout; Fetch it first");
  if (!type) Refuse("type is unset; a matrix in host memory needs one");
  const bool by_columns = order == Order::kColumnMajor;
  const int64_t lines = by_columns ? cols : rows;
  const int64_t length = by_columns ? rows : cols;
  const int64_t pitch = leading_dimension == 0 ? length : leading_dimension;
  const int64_t batch = batch_count.value_or(1);
  const auto product = [](int64_t a, int64_t b) { return static_cast<double>(a) * b; };
  const double member = std::max(product(lines, pitch), product(batch_stride.value_or(0), 1));
  if (std::min({rows, cols, batch, batch_stride.value_or(0)}) < 0 || pitch < length ||
      member * std::max<int64_t>(batch, 1) > kMostElements) {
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
  if (const auto* viewed = std::get_if<ViewRef>(&matrix.source)) {
    const Output whole = Over(*viewed->matrix);
    return {.type = whole.type,
            .destination = *viewed,
            .window = matrix.window ? matrix.window : whole.window};
  }
  const BufferRef* buffer = std::get_if<BufferRef>(&matrix.source);
  if (buffer == nullptr) Refuse("only a matrix in a buffer can be overwritten");
  return {matrix.type,   *buffer, matrix.order,      matrix.leading_dimension, matrix.batch_stride,
          matrix.window, {},      matrix.interleave, matrix.cute_layout};
}

}  // namespace gemmd
