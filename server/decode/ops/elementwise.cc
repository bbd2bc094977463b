#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

absl::StatusOr<Layout> BroadcastShape(const View& x, const View& y, const Field& y_field) {
  Layout shape = ShapeOf(x, x.type);
  if (!y) return shape;
  ABSL_RETURN_IF_ERROR(JoinBatch(shape.batch, y, y_field));
  if (shape.rows == 1) shape.rows = y.rows;
  if (shape.cols == 1) shape.cols = y.cols;
  if ((y.rows != 1 && y.rows != shape.rows) || (y.cols != 1 && y.cols != shape.cols)) {
    return Invalid(y_field, "is ", y.rows, " x ", y.cols, ", but x is ", x.rows, " x ", x.cols,
                   "; each extent must match or be 1");
  }
  return shape;
}

// The types that the arguments count as. Plain numbers adopt the precision of a float beside them.
std::pair<DataType, DataType> CountedTypes(const v1::ElementwiseOp& request, const View& x,
                                           const View& y) {
  auto adopts = [](const v1::Matrix& matrix, const View& other) {
    return matrix.type() == 0 && !matrix.values().empty() && !IsInteger(other.type);
  };
  if (!y || adopts(request.y(), x)) return {x.type, x.type};
  return {adopts(request.x(), y) ? y.type : x.type, y.type};
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::ElementwiseOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ops::Elementwise<View> op;
  ABSL_ASSIGN_OR_RETURN(
      op.function, EnumIn<Function>(request.function(), 1, v1::Function_MAX, field / "function"));
  const std::string_view name = v1::Function_Name(request.function());
  ABSL_RETURN_IF_ERROR(Required(request.has_x(), field / "x"));
  if (request.has_y() != IsBinary(op.function)) {
    return Invalid(field / "y", request.has_y() ? "is set, but " : "is unset, but ", name,
                   request.has_y() ? " takes one argument" : " takes two arguments");
  }
  ABSL_ASSIGN_OR_RETURN(op.x,
                        decoder.ReadPlain(request.x(), field / "x", {}, Access::kReadInPlace));
  if (request.has_y()) {
    ABSL_ASSIGN_OR_RETURN(op.y,
                          decoder.ReadPlain(request.y(), field / "y", {}, Access::kReadInPlace));
  }
  ABSL_ASSIGN_OR_RETURN(Layout shape, BroadcastShape(op.x, op.y, field / "y"));

  const auto [x_type, y_type] = CountedTypes(request, op.x, op.y);
  const auto [keeps_integers, takes_complex] = InfoOf(op.function).domain;
  const DataType promoted = Promote(x_type, y_type);
  const Field at = field / "output";
  ABSL_ASSIGN_OR_RETURN(
      shape.type,
      decoder.TypeOf(request.output(), at,
                     IsInteger(promoted) && !keeps_integers ? DataType::kF64 : promoted));
  op.accumulator = ops::AccumulatorFor({x_type, y_type, shape.type});
  if (IsComplex(op.accumulator) && !takes_complex) {
    return Invalid(field / "function", "is ", name, ", which is not defined for complex numbers");
  }
  if (!CanLeave(op.accumulator, shape.type) || (IsInteger(shape.type) && !keeps_integers)) {
    return Invalid(at / "type", "is ", NameOf(shape.type), ", which cannot hold ", name, " of ",
                   NameOf(promoted));
  }

  ABSL_ASSIGN_OR_RETURN(op.output,
                        decoder.Write(request.output(), at, shape, *result.mutable_output()));
  op.x = Broadcast(op.x, shape.batch, shape.rows, shape.cols);
  op.y = Broadcast(op.y, shape.batch, shape.rows, shape.cols);
  if (!shape.empty()) decoder.Emit(op);
  return absl::OkStatus();
}

}  // namespace gemmd::server
