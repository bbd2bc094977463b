#include "server/decode/geometry.h"

#include <algorithm>

namespace gemmd::server {
namespace {

int64_t InnerLength(const Layout& l) { return IsColumnMajor(l) ? l.rows : l.cols; }
int64_t LeadingDimension(const Layout& l) { return IsColumnMajor(l) ? l.col_stride : l.row_stride; }
int64_t MemberElements(const Layout& l) {
  return (IsColumnMajor(l) ? l.cols : l.rows) * LeadingDimension(l);
}

absl::StatusOr<Range> ReadRange(int64_t first, std::optional<int64_t> count, int64_t extent,
                                const char* axis, const Field& field) {
  if (first < 0 || first > extent || count.value_or(0) < 0 || count.value_or(0) > extent - first) {
    return Error(Reason::kOutOfBounds, field, " takes ", count ? absl::StrCat(*count) : "the", " ",
                 axis, " from ", first, ", but the matrix has ", extent);
  }
  return Range{first, count.value_or(extent - first)};
}

absl::Status CheckBlockEdges(const Operand& operand, Range lines, Range depth, const Field& field) {
  if (operand.swizzled && (lines.first % kTileLines != 0 || depth.count != operand.depth())) {
    return Invalid(
        field,
        "cuts a tile of swizzled scales; it must take whole lines and start at a multiple of 128");
  }
  for (const auto& [range, shift] : {std::pair(lines, LineShift(operand.recipe)),
                                     std::pair(depth, DepthShift(operand.recipe))}) {
    if (shift != kWholeAxis && range.first % (1 << shift) != 0) {
      return Invalid(field, "starts at ", range.first, ", inside a block of ", 1 << shift,
                     "; it must start on a block boundary");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DataType> ReadType(int type, const Field& field) {
  return EnumIn<DataType>(type, v1::DATA_TYPE_F64, v1::DataType_MAX, field);
}

// Both strides are 1 only in a packed vector, which is row-major if it is a column.
bool IsColumnMajor(const Layout& layout) {
  return layout.row_stride == 1 && (layout.col_stride != 1 || layout.cols > 1);
}

absl::StatusOr<Layout> MakeLayout(const Layout& natural, const Geometry& geometry,
                                  const Field& field) {
  for (const auto& [name, value] :
       {std::pair("rows", natural.rows), std::pair("cols", natural.cols),
        std::pair("batch_count", natural.batch),
        std::pair("batch_stride", geometry.batch_stride.value_or(0))}) {
    if (value < 0) return Invalid(field / name, "is ", value, "; it cannot be negative");
  }
  const bool by_column =
      geometry.order == 0 ? IsColumnMajor(natural) : geometry.order == v1::ORDER_COLUMN_MAJOR;
  const bool paired = natural.type == DataType::kF4E2M1;
  const int64_t inner = by_column ? natural.rows : natural.cols;
  const int64_t outer = by_column ? natural.cols : natural.rows;
  const int64_t ld = geometry.leading_dimension != 0 ? geometry.leading_dimension
                                                     : std::max<int64_t>(inner, paired ? 2 : 1);
  if (ld < inner || ld < 0) {
    return Invalid(field / "leading_dimension", "is ", ld, ", but a ", by_column ? "column" : "row",
                   " has ", inner, " elements; it must be at least that, or 0 for packed");
  }

  const double members = std::max<int64_t>(natural.batch, 1);
  const double member = static_cast<double>(std::max<int64_t>(outer, 1)) * ld;
  const double stride = natural.batch > 1 ? geometry.batch_stride.value_or(0) : 0;
  if (members * std::max(member, stride) > kMostElements) {
    return Invalid(
        field, "is ", ShapeText(natural), " with a leading_dimension of ", ld,
        stride > 0 ? absl::StrCat(" and a batch_stride of ", *geometry.batch_stride) : "",
        "; that is beyond the limit of 2^50 elements");
  }
  Layout layout = natural;
  layout.row_stride = by_column ? 1 : ld;
  layout.col_stride = by_column ? ld : 1;
  layout.batch_stride = natural.batch > 1 ? geometry.batch_stride.value_or(outer * ld) : outer * ld;
  if (paired && (inner | ld | layout.batch_stride) % 2 != 0) {
    return Invalid(field, "has f4_e2m1 elements, two to a byte, so its contiguous length (", inner,
                   "), leading_dimension and batch_stride must be even");
  }
  return layout;
}

absl::Status CheckStridesAgree(const Geometry& geometry, const Layout& known, const Field& field) {
  auto contradiction = [&](const char* name, const auto& given, const auto& actual) {
    return Invalid(field / name, "is ", given, ", but the matrix is known to have ", actual,
                   "; leave it unset or make it agree");
  };
  if (geometry.type != 0) {
    ABSL_ASSIGN_OR_RETURN(const DataType type, ReadType(geometry.type, field / "type"));
    if (type != known.type) return contradiction("type", NameOf(type), NameOf(known.type));
  }
  const int order = IsColumnMajor(known) ? v1::ORDER_COLUMN_MAJOR : v1::ORDER_ROW_MAJOR;
  const bool either_order = std::min(known.rows, known.cols) <= 1 && IsDense(Member({known}, 0));
  if (geometry.order != 0 && geometry.order != order && !either_order) {
    return contradiction("order", v1::Order_Name(geometry.order), v1::Order_Name(order));
  }
  if (geometry.leading_dimension != 0 && geometry.leading_dimension != LeadingDimension(known)) {
    return contradiction("leading_dimension", geometry.leading_dimension, LeadingDimension(known));
  }
  if (known.batch > 1 && geometry.batch_stride.value_or(known.batch_stride) != known.batch_stride) {
    return contradiction("batch_stride", *geometry.batch_stride, known.batch_stride);
  }
  return absl::OkStatus();
}

int64_t StoredElements(const Layout& layout) {
  if (layout.empty()) return 0;
  const int64_t span = layout.Index(layout.batch - 1, layout.rows - 1, layout.cols - 1) + 1;
  return std::max({span, MemberElements(layout), layout.batch * layout.batch_stride});
}

int64_t MostElements(const Layout& layout) {
  if (layout.batch == 0) return layout.batch_stride == 0 ? MemberElements(layout) : 0;
  return (layout.batch - 1) * layout.batch_stride +
         std::max(layout.batch_stride, MemberElements(layout));
}

absl::StatusOr<Operand> ApplyWindow(const Operand& operand, const v1::Window& window,
                                    const Field& field) {
  const View& whole = operand.elements;
  auto count = [](bool set, int64_t value) { return set ? std::optional(value) : std::nullopt; };
  ABSL_ASSIGN_OR_RETURN(
      const Range rows,
      ReadRange(window.row(), count(window.has_rows(), window.rows()), whole.rows, "rows", field));
  ABSL_ASSIGN_OR_RETURN(const Range cols,
                        ReadRange(window.col(), count(window.has_cols(), window.cols()), whole.cols,
                                  "columns", field));
  const Range inner = IsColumnMajor(whole) ? rows : cols;
  if (whole.type == DataType::kF4E2M1 && (inner.first | inner.count) % 2 != 0) {
    return Invalid(
        field,
        "splits a byte of f4_e2m1 elements; its edges along the contiguous axis must be even");
  }
  if (operand.quantized()) {
    ABSL_RETURN_IF_ERROR(operand.columnwise ? CheckBlockEdges(operand, cols, rows, field)
                                            : CheckBlockEdges(operand, rows, cols, field));
  }
  return Slice(operand, rows, cols);
}

void Describe(const Layout& layout, v1::Matrix& matrix) {
  matrix.set_type(static_cast<v1::DataType>(layout.type));
  matrix.set_rows(layout.rows);
  matrix.set_cols(layout.cols);
  matrix.set_order(IsColumnMajor(layout) ? v1::ORDER_COLUMN_MAJOR : v1::ORDER_ROW_MAJOR);
  matrix.set_batch_count(layout.batch);
  if (layout.empty()) return;
  if (LeadingDimension(layout) != InnerLength(layout))
    matrix.set_leading_dimension(LeadingDimension(layout));
  if (layout.batch > 1 && layout.batch_stride != MemberElements(layout)) {
    matrix.set_batch_stride(layout.batch_stride);
  }
}

std::string ShapeText(const Layout& layout) {
  return absl::StrCat(layout.batch != 1 ? absl::StrCat(layout.batch, " x ") : "", layout.rows,
                      " x ", layout.cols);
}

absl::StatusOr<View> BroadcastTo(const Layout& shape, const View& view, const Field& field) {
  for (const auto extent : {&Layout::batch, &Layout::rows, &Layout::cols}) {
    if (view.*extent != 1 && view.*extent != shape.*extent) {
      return Invalid(field, "is ", ShapeText(view), ", which does not broadcast to ",
                     ShapeText(shape), "; each extent must match or be 1");
    }
  }
  return Broadcast(view, shape.batch, shape.rows, shape.cols);
}

absl::Status JoinBatch(int64_t& batch, const View& view, const Field& field) {
  if (!view || view.batch == 1) return absl::OkStatus();
  if (batch != 1 && batch != view.batch) {
    return Invalid(field / "batch_count", "is ", view.batch, ", but the batch has ", batch,
                   " members; it must be that or 1");
  }
  batch = view.batch;
  return absl::OkStatus();
}

}  // namespace gemmd::server
