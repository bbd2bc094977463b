#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

using Elementwise = ops::Elementwise<View>;

// Reads an argument that the function may or may not take, and broadcasts `shape` with it.
absl::StatusOr<View> ReadArgument(Decoder& decoder, const v1::Matrix& matrix, const Field& field,
                                  Layout& shape) {
  ABSL_ASSIGN_OR_RETURN(const View view,
                        decoder.ReadPlain(matrix, field, kAsItIs, Access::kReadInPlace));
  ABSL_RETURN_IF_ERROR(JoinBatch(shape.batch, view, field));
  const Layout before = shape;
  if (shape.rows == 1) shape.rows = view.rows;
  if (shape.cols == 1) shape.cols = view.cols;
  if ((view.rows != 1 && view.rows != shape.rows) || (view.cols != 1 && view.cols != shape.cols)) {
    return Invalid(field, "is ", view.rows, " x ", view.cols, ", but the other arguments are ",
                   before.rows, " x ", before.cols, "; each extent must match or be 1");
  }
  return view;
}

// Returns the shape that they broadcast to.
absl::StatusOr<Layout> ReadArguments(Decoder& decoder, const v1::ElementwiseOp& request,
                                     const Field& field, Elementwise& op) {
  const std::string_view name = v1::Function_Name(request.function());
  ABSL_RETURN_IF_ERROR(Required(request.has_x(), field / "x"));
  if (request.has_y() != IsBinary(op.function)) {
    return Invalid(field / "y", request.has_y() ? "is set, but " : "is unset, but ", name,
                   request.has_y() ? " takes one argument" : " takes two arguments");
  }
  if (request.has_condition() != (op.function == Function::kWhere)) {
    return Invalid(field / "condition", request.has_condition() ? "is set" : "is unset",
                   ", but the function is ", name, "; it goes with FUNCTION_WHERE");
  }
  Layout shape = {.rows = 1, .cols = 1};
  ABSL_ASSIGN_OR_RETURN(op.x, ReadArgument(decoder, request.x(), field / "x", shape));
  if (request.has_y()) {
    ABSL_ASSIGN_OR_RETURN(op.y, ReadArgument(decoder, request.y(), field / "y", shape));
  }
  if (request.has_condition()) {
    const Field at = field / "condition";
    ABSL_ASSIGN_OR_RETURN(op.condition, ReadArgument(decoder, request.condition(), at, shape));
    if (op.condition.type != DataType::kBool)
      return Invalid(at / "type", "is ", NameOf(op.condition.type), "; it must be bool");
  }
  return shape;
}

// The types that the arguments count as. Plain numbers adopt the precision of a float beside them.
std::pair<DataType, DataType> CountedTypes(const v1::ElementwiseOp& request, const View& x,
                                           const View& y) {
  auto adopts = [](const v1::Matrix& matrix, const View& other) {
    return matrix.type() == 0 && !matrix.values().empty() && !IsInteger(StoredType(other.type));
  };
  if (!y || adopts(request.y(), x)) return {x.type, x.type};
  return {adopts(request.x(), y) ? y.type : x.type, y.type};
}

DataType NaturalType(const FunctionInfo& info, DataType promoted) {
  if (info.predicate || (info.booleans && promoted == DataType::kBool)) return DataType::kBool;
  const DataType number = StoredType(promoted);
  return IsInteger(number) && !info.domain.integers ? DataType::kF64 : number;
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::ElementwiseOp& request, const Field& field,
                    v1::MatrixResult& result) {
  Elementwise op;
  ABSL_ASSIGN_OR_RETURN(
      op.function, EnumIn<Function>(request.function(), 1, v1::Function_MAX, field / "function"));
  ABSL_ASSIGN_OR_RETURN(Layout shape, ReadArguments(decoder, request, field, op));

  const std::string_view name = v1::Function_Name(request.function());
  const FunctionInfo info = InfoOf(op.function);
  const auto [x_type, y_type] = CountedTypes(request, op.x, op.y);
  const DataType promoted = PromoteWithBooleans(x_type, y_type);
  const DataType natural = NaturalType(info, promoted);
  const Field at = field / "output";
  ABSL_ASSIGN_OR_RETURN(shape.type, decoder.TypeOf(request.output(), at, natural));
  op.accumulator =
      ops::AccumulatorFor({StoredType(x_type), StoredType(y_type), StoredType(shape.type)});
  if (IsComplex(op.accumulator) && !info.domain.complex) {
    return Invalid(field / "function", "is ", name, ", which is not defined for complex numbers");
  }
  if (info.bitwise && !IsInteger(op.accumulator)) {
    return Invalid(field / "function", "is ", name, ", which is only for integers and bool");
  }
  const bool holds = shape.type == DataType::kBool
                         ? natural == DataType::kBool
                         : !info.predicate && CanLeave(op.accumulator, shape.type) &&
                               (info.domain.integers || !IsInteger(shape.type));
  if (!holds) {
    return Invalid(at / "type", "is ", NameOf(shape.type), ", which cannot hold ", name, " of ",
                   NameOf(promoted));
  }

  ABSL_ASSIGN_OR_RETURN(op.output,
                        decoder.Write(request.output(), at, shape, *result.mutable_output()));
  for (View* view : {&op.x, &op.y, &op.condition})
    *view = Broadcast(*view, shape.batch, shape.rows, shape.cols);
  if (!shape.empty()) decoder.Emit(op);
  return absl::OkStatus();
}

}  // namespace gemmd::server
