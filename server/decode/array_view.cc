#include "server/decode/array_view.h"

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include <absl/strings/str_format.h>

#include "common/tensor/elements.h"
#include "server/decode/geometry.h"

namespace gemmd::server {
namespace {

using Mode = NestedAxis::Mode;

constexpr int kMostAxes = NestedAxis::kMostModes;
constexpr int64_t kOpen = -1;

// Doubles cannot overflow in these two, and are exact up to the limit on elements.
double SizeWithoutZeros(std::span<const Mode> modes) {
  double size = 1;
  for (const Mode& mode : modes) size *= static_cast<double>(std::max<int64_t>(mode.extent, 1));
  return size;
}

double LastPlace(std::span<const Mode> modes) {
  double place = 0;
  for (const auto [extent, stride] : modes)
    place += static_cast<double>(std::max<int64_t>(extent - 1, 0)) * static_cast<double>(stride);
  return place;
}

// The axes, last first, with at least two. An open one has the extent kOpen.
absl::StatusOr<std::vector<Mode>> ReadModes(const v1::View& view, const Field& field) {
  const int rank = view.shape_size();
  if (rank > kMostAxes)
    return Invalid(field / "shape", "has ", rank, " axes; it may have ", kMostAxes);
  if (!view.strides().empty() && view.strides_size() != rank) {
    return Invalid(field / "strides", "has ", view.strides_size(), " entries but ", field / "shape",
                   " has ", rank, "; they must match");
  }
  std::vector<Mode> modes;
  for (int axis = rank; axis-- > 0;) {
    const Mode mode = {view.shape(axis), view.strides().empty() ? 0 : view.strides(axis)};
    const bool second_open =
        mode.extent == kOpen && std::ranges::count(modes, kOpen, &Mode::extent) > 0;
    if (mode.extent < kOpen || second_open) {
      return Invalid((field / "shape")[axis], "is ", mode.extent,
                     "; one length may be -1, and no other negative");
    }
    if (mode.stride < 0)
      return Invalid((field / "strides")[axis], "is ", mode.stride, "; it cannot be negative");
    if (mode.extent == kOpen && mode.stride == 0 && !view.strides().empty())
      return Invalid((field / "strides")[axis], "is 0; a length of -1 needs a positive stride");
    modes.push_back(mode);
  }
  modes.resize(std::max(rank, 2));
  return modes;
}

// Gives the open axis, if there is one, as many steps as fit in `room` elements.
void Close(std::span<Mode> modes, bool packed, int64_t room) {
  const auto open = std::ranges::find(modes, kOpen, &Mode::extent);
  if (open == modes.end()) return;
  const double first = packed ? SizeWithoutZeros(modes) : LastPlace(modes) + 1;
  if (first > static_cast<double>(room) || std::ranges::count(modes, 0, &Mode::extent) > 0) {
    open->extent = 0;
    return;
  }
  const auto needed = static_cast<int64_t>(first);
  open->extent = (room - needed) / (packed ? needed : open->stride) + 1;
}

NestedAxis Coalesced(std::span<const Mode> modes) {
  NestedAxis axis;
  for (const Mode& mode : modes) {
    Mode& last = axis.modes[axis.count - 1];
    if (mode.extent == 1) continue;
    if (last.extent == 1) {
      last = mode;
    } else if (mode.stride == last.extent * last.stride) {
      last.extent *= mode.extent;
    } else {
      axis.modes[axis.count++] = mode;
    }
  }
  return axis;
}

// `view` with the strides that MakeLayout gives a row-major matrix, if it is one.
std::optional<View> AsRowMajor(View view) {
  if (view.cols == 1) view.col_stride = 1;
  if (view.rows == 1) view.row_stride = view.cols;
  if (view.batch == 1) view.batch_stride = view.rows * view.row_stride;
  return view.col_stride == 1 && view.row_stride >= view.cols ? std::optional(view) : std::nullopt;
}

// Moves neighbouring elements together, up to 16 bytes at a time. Slots are aligned to more.
void Widen(ops::Rearrange<View>& op) {
  Mode& cols = op.layout.cols.modes[0];
  if (cols.stride != 1) return;
  const int64_t bytes = BytesOf(op.matrix.type, 1);
  int64_t counts = 16 / bytes | op.packed.offset / bytes | cols.extent;
  const auto rows = std::span(op.layout.rows.modes).first(op.layout.rows.count);
  for (const Mode& mode : rows) counts |= mode.stride;
  const int64_t each = int64_t{1} << std::countr_zero(static_cast<uint64_t>(counts));
  const DataType word = OpaqueType(static_cast<int>(8 * bytes * each));
  cols.extent /= each;
  for (Mode& mode : rows) mode.stride /= each;
  for (View* side : {&op.matrix, &op.packed})
    *side = {Layout::RowMajor(word, side->rows, side->cols / each), side->slot, side->offset};
}

}  // namespace

absl::StatusOr<ArrayView> ArrayView::Read(const v1::View& view, const Layout& matrix,
                                          const Field& field) {
  if (matrix.type == DataType::kF4E2M1)
    return Invalid(field, "is set, but f4_e2m1 elements have no views; use a window");
  ABSL_ASSIGN_OR_RETURN(std::vector<Mode> modes, ReadModes(view, field));
  const int64_t elements = matrix.elements();
  // An open axis may have no steps at all, however far in it starts.
  const bool open = std::ranges::count(modes, kOpen, &Mode::extent) > 0;
  if (view.offset() < 0 || (view.offset() > elements && !open)) {
    return Error(Reason::kOutOfBounds, field / "offset", " is ", view.offset(),
                 ", but the matrix has ", elements, " elements");
  }
  const bool packed = view.strides().empty();
  Close(modes, packed, elements - view.offset());
  if (SizeWithoutZeros(modes) > kMostElements)
    return Invalid(field / "shape", "is beyond the limit of 2^50 elements");
  int64_t size = 1;
  for (Mode& mode : modes) {
    if (packed) mode.stride = size;
    if (mode.extent == 1) mode.stride = 0;
    size *= mode.extent;
  }

  ArrayView result;
  int64_t batch = 1;
  for (const Mode& mode : std::span(modes).subspan(2)) batch *= mode.extent;
  ABSL_ASSIGN_OR_RETURN(
      result.shape_, MakeLayout({matrix.type, batch, modes[1].extent, modes[0].extent}, {}, field));
  if (size == 0) return result;
  const double last = static_cast<double>(view.offset()) + LastPlace(modes);
  if (last >= static_cast<double>(elements)) {
    return Error(Reason::kOutOfBounds, field, " reaches element ", absl::StrFormat("%.0f", last),
                 ", but the matrix has ", elements);
  }
  result.offset_ = view.offset();
  result.span_ = static_cast<int64_t>(last) - view.offset() + 1;
  result.batch_ = Coalesced(std::span(modes).subspan(2));
  result.rows_ = modes[1];
  result.cols_ = modes[0];
  return result;
}

NestedLayout ArrayView::Nested() const {
  std::vector<Mode> rows = {rows_};
  rows.insert(rows.end(), batch_.modes.begin(), batch_.modes.begin() + batch_.count);
  return {Coalesced(rows), {1, {cols_}}};
}

std::optional<View> ArrayView::Within(const View& matrix, bool any_strides) const {
  if (batch_.count > 1) return std::nullopt;
  View view = {shape_, matrix.slot, matrix.offset + BytesOf(shape_.type, offset_)};
  view.batch_stride = batch_.modes[0].stride;
  view.row_stride = rows_.stride;
  view.col_stride = cols_.stride;
  if (const auto by_rows = AsRowMajor(view)) return by_rows;
  if (const auto by_columns = AsRowMajor(Transposed(view))) return Transposed(*by_columns);
  return any_strides ? std::optional(view) : std::nullopt;
}

ops::Rearrange<View> ArrayView::Copy(const View& copy, const View& matrix, bool packs) const {
  const DataType type = shape_.type;
  ops::Rearrange<View> op = {
      Nested(),
      packs,
      {Layout::RowMajor(type, shape_.batch * shape_.rows, shape_.cols), copy.slot, copy.offset},
      {Layout::RowMajor(type, 1, span_), matrix.slot, matrix.offset + BytesOf(type, offset_)}};
  Widen(op);
  return op;
}

}  // namespace gemmd::server
