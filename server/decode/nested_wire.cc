#include "server/decode/nested_wire.h"

#include <cstdlib>
#include <span>
#include <utility>

namespace gemmd::server {
namespace {

using Kind = NestedStorage::Kind;
using Integers = google::protobuf::RepeatedField<int64_t>;

constexpr int64_t kMostInterleave = 1 << 16;
constexpr int64_t kMostSwizzleBits = 48;

// The order, which a CuTe layout implies, once the fields that go with it agree.
absl::StatusOr<int> ReadOrder(const Geometry& geometry, const Field& field) {
  ABSL_RETURN_IF_ERROR(EnumIn<int>(geometry.order, 0, v1::Order_MAX, field / "order").status());
  const int order = geometry.order == 0 && geometry.cute_layout ? v1::ORDER_CUTE : geometry.order;
  if ((order == v1::ORDER_CUTE) != (geometry.cute_layout != nullptr)) {
    return Invalid(field / "cute_layout", geometry.cute_layout ? "is set" : "is unset",
                   ", but the order is ", v1::Order_Name(order), "; it goes with ORDER_CUTE");
  }
  const bool interleaved =
      order == v1::ORDER_ROW_MAJOR_INTERLEAVED || order == v1::ORDER_COLUMN_MAJOR_INTERLEAVED;
  if (interleaved ? geometry.interleave < 1 || geometry.interleave > kMostInterleave
                  : geometry.interleave != 0) {
    return Invalid(field / "interleave", "is ", geometry.interleave, "; with ",
                   v1::Order_Name(order), " it must be ",
                   interleaved ? absl::StrCat("from 1 to ", kMostInterleave) : "unset");
  }
  return order;
}

absl::StatusOr<NestedAxis> ReadAxis(const Integers& shape, const Field& shape_field,
                                    const Integers& stride, const Field& stride_field) {
  NestedAxis axis = {shape.size()};
  if (axis.count < 1 || axis.count > NestedAxis::kMostModes) {
    return Invalid(shape_field, "has ", axis.count, " entries; it must have from 1 to ",
                   NestedAxis::kMostModes);
  }
  if (stride.size() != axis.count) {
    return Invalid(stride_field, "has ", stride.size(), " entries but ", shape_field, " has ",
                   axis.count, "; they must match");
  }
  for (int m = 0; m < axis.count; ++m) {
    if (shape[m] < 1) return Invalid(shape_field[m], "is ", shape[m], "; it must be at least 1");
    if (stride[m] < 0) return Invalid(stride_field[m], "is ", stride[m], "; it cannot be negative");
    axis.modes[m] = {shape[m], stride[m]};
  }
  return axis;
}

absl::StatusOr<XorSwizzle> ReadSwizzle(const v1::XorSwizzle& swizzle, const Field& field) {
  const int64_t bits = swizzle.bits();
  const int64_t distance = std::abs(int64_t{swizzle.shift()});
  if (bits < 0 || swizzle.base() < 0 || distance < bits ||
      bits + swizzle.base() + distance > kMostSwizzleBits) {
    return Invalid(field, "is <", bits, ", ", swizzle.base(), ", ", swizzle.shift(),
                   ">; bits and base cannot be negative, |shift| must be at least bits, and the "
                   "three may add up to ",
                   kMostSwizzleBits);
  }
  return XorSwizzle{swizzle.bits(), swizzle.base(), swizzle.shift()};
}

struct CuteLayout {
  NestedLayout layout;
  int64_t length = 0;  // Of the array that holds one matrix.
};

absl::StatusOr<CuteLayout> ReadCuteLayout(const v1::CuteLayout& cute, const Field& field) {
  NestedLayout layout;
  ABSL_ASSIGN_OR_RETURN(layout.rows, ReadAxis(cute.row_shape(), field / "row_shape",
                                              cute.row_stride(), field / "row_stride"));
  ABSL_ASSIGN_OR_RETURN(layout.cols, ReadAxis(cute.col_shape(), field / "col_shape",
                                              cute.col_stride(), field / "col_stride"));
  ABSL_ASSIGN_OR_RETURN(layout.swizzle, ReadSwizzle(cute.swizzle(), field / "swizzle"));
  // Doubles cannot overflow here, and are exact up to the limit.
  double size = 1;
  double length = 1;
  for (const NestedAxis* axis : {&layout.rows, &layout.cols}) {
    for (const auto [extent, stride] : std::span(axis->modes).first(axis->count)) {
      size *= static_cast<double>(extent);
      length += static_cast<double>(extent - 1) * static_cast<double>(stride);
    }
  }
  if (size > kMostElements || length > kMostElements)
    return Invalid(field, "has a shape or strides beyond the limit of 2^50 elements");
  return CuteLayout{layout, RoundUp(static_cast<int64_t>(length), layout.swizzle.block())};
}

// Each of these completes `packing`, and returns the layout of its array. `array` has the type and
// batch, and `strides` is row-major.
absl::StatusOr<Layout> PackAsCute(NestedStorage& packing, Layout array, const Geometry& strides,
                                  const Field& field, bool shape_from_layout) {
  if (strides.leading_dimension != 0)
    return Invalid(field / "leading_dimension", "is set, but a CuTe layout has none");
  const Field at = field / "cute_layout";
  ABSL_ASSIGN_OR_RETURN(const CuteLayout cute, ReadCuteLayout(*strides.cute_layout, at));
  packing.layout = cute.layout;
  const int64_t rows = cute.layout.rows.size();
  const int64_t cols = cute.layout.cols.size();
  if (shape_from_layout && packing.rows == 0) packing.rows = rows;
  if (shape_from_layout && packing.cols == 0) packing.cols = cols;
  if (packing.rows < 1 || packing.rows > rows || packing.cols < 1 || packing.cols > cols) {
    return Invalid(at, "has the shape ", rows, " x ", cols, ", but the matrix is ", packing.rows,
                   " x ", packing.cols, "; it must be from 1 x 1 up to that");
  }
  array.rows = 1;
  array.cols = cute.length;
  return MakeLayout(array, strides, field);
}

absl::StatusOr<Layout> PackInterleaved(NestedStorage& packing, Layout array,
                                       const Geometry& strides, const Field& field) {
  const bool by_rows = packing.kind == Kind::kRowsInterleaved;
  const int64_t interleave = strides.interleave;
  const int64_t length = by_rows ? packing.cols : packing.rows;
  if (static_cast<double>(length) * interleave > kMostElements) {
    return Invalid(field, "has ", interleave, " lines of ", length,
                   " interleaved; that is beyond the limit of 2^50 elements");
  }
  array.rows = CeilDiv(by_rows ? packing.rows : packing.cols, interleave);
  array.cols = length * interleave;
  ABSL_ASSIGN_OR_RETURN(array, MakeLayout(array, strides, field));
  packing.layout.rows = {2, {{{interleave, 1}, {array.rows, array.row_stride}}}};
  packing.layout.cols = {1, {{{length, interleave}}}};
  if (!by_rows) std::swap(packing.layout.rows, packing.layout.cols);
  return array;
}

// 0 for a CuTe layout.
int64_t InterleaveOf(const NestedStorage& packing) {
  if (packing.kind == Kind::kCute) return 0;
  const NestedLayout& layout = packing.layout;
  return (packing.kind == Kind::kRowsInterleaved ? layout.rows : layout.cols).modes[0].extent;
}

void DescribeAxis(const NestedAxis& axis, Integers& shape, Integers& strides) {
  for (const auto [extent, stride] : std::span(axis.modes).first(axis.count)) {
    shape.Add(extent);
    strides.Add(stride);
  }
}

}  // namespace

Operand Logical(const Stored& stored) {
  Operand operand = stored;
  if (stored.packing) operand.elements = {StridedLayout(*stored.packing, stored.elements)};
  return operand;
}

absl::StatusOr<Stored> Arrange(const Layout& natural, const Geometry& geometry, const Field& field,
                               bool shape_from_layout) {
  ABSL_ASSIGN_OR_RETURN(const int order, ReadOrder(geometry, field));
  if (order <= v1::ORDER_COLUMN_MAJOR) {
    ABSL_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(natural, geometry, field));
    return Stored{{{layout}}};
  }
  NestedStorage packing = {static_cast<Kind>(order), natural.rows, natural.cols};
  auto check_shape = [&] {
    return MakeLayout({DataType::kU8, natural.batch, packing.rows, packing.cols}, {}, field)
        .status();
  };
  ABSL_RETURN_IF_ERROR(check_shape());
  Geometry strides = geometry;
  strides.order = v1::ORDER_ROW_MAJOR;
  ABSL_ASSIGN_OR_RETURN(const Layout array,
                        order == v1::ORDER_CUTE
                            ? PackAsCute(packing, natural, strides, field, shape_from_layout)
                            : PackInterleaved(packing, natural, strides, field));
  ABSL_RETURN_IF_ERROR(check_shape());
  if (array.type == DataType::kF4E2M1 && !array.empty() && !KeepsPairs(packing)) {
    return Invalid(field,
                   "has f4_e2m1 elements, two to a byte, so one axis must have an even length and "
                   "start with a stride of 1 over an even extent, every other stride must be even, "
                   "and a swizzle's base at least 1");
  }
  return Stored{{{array}}, std::make_shared<const NestedStorage>(packing)};
}

absl::Status CheckAgrees(const Geometry& geometry, const Stored& known, const Field& field) {
  ABSL_ASSIGN_OR_RETURN(const int order, ReadOrder(geometry, field));
  const NestedStorage* packing = known.packing.get();
  Geometry strides = geometry;
  if (order > v1::ORDER_COLUMN_MAJOR || (packing && order != 0)) {
    bool agrees = packing && order == static_cast<int>(packing->kind) &&
                  geometry.interleave == InterleaveOf(*packing);
    if (agrees && geometry.cute_layout) {
      ABSL_ASSIGN_OR_RETURN(const CuteLayout cute,
                            ReadCuteLayout(*geometry.cute_layout, field / "cute_layout"));
      agrees = cute.layout == packing->layout;
    }
    if (!agrees) {
      return Invalid(field / "order", "is ", v1::Order_Name(order),
                     ", but the matrix is known to have another order, interleave or cute_layout; "
                     "leave them unset or make them agree");
    }
    strides.order = 0;
  }
  return CheckStridesAgree(strides, known.elements, field);
}

void DescribePacking(const NestedStorage* packing, v1::Matrix& matrix) {
  if (packing == nullptr) return;
  matrix.set_rows(packing->rows);
  matrix.set_cols(packing->cols);
  matrix.set_order(static_cast<v1::Order>(packing->kind));
  matrix.set_interleave(static_cast<int32_t>(InterleaveOf(*packing)));
  if (packing->kind != Kind::kCute) return;
  const NestedLayout& layout = packing->layout;
  v1::CuteLayout& cute = *matrix.mutable_cute_layout();
  DescribeAxis(layout.rows, *cute.mutable_row_shape(), *cute.mutable_row_stride());
  DescribeAxis(layout.cols, *cute.mutable_col_shape(), *cute.mutable_col_stride());
  if (layout.swizzle == XorSwizzle{}) return;
  cute.mutable_swizzle()->set_bits(layout.swizzle.bits);
  cute.mutable_swizzle()->set_base(layout.swizzle.base);
  cute.mutable_swizzle()->set_shift(layout.swizzle.shift);
}

}  // namespace gemmd::server
