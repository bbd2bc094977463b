// Convert, Elementwise, AddRmsNorm and TopK.
#include <cmath>

#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

// A result of `view`'s shape, row-major by default.
Layout ShapeOf(const Layout& view, DataType type) {
  return {type, view.batch, view.rows, view.cols};
}

absl::Status Required(bool present, const Field& field) {
  return present ? absl::OkStatus() : Invalid(field, "is unset; it is required");
}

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

absl::Status CheckNormType(DataType type, const Field& field) {
  if (IsWideFloat(type) && type != DataType::kF64) return absl::OkStatus();
  return Invalid(field / "type", "is ", NameOf(type), "; it must be f32, f16 or bf16");
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::ConvertOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ABSL_RETURN_IF_ERROR(Required(request.has_input(), field / "input"));
  ABSL_ASSIGN_OR_RETURN(const Turn turn, ReadTranspose(request.transpose(), field / "transpose"));
  ABSL_ASSIGN_OR_RETURN(View input, decoder.ReadPlain(request.input(), field / "input"));
  if (turn.transpose) input = Transposed(input);
  const Field at = field / "output";
  ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(request.output(), at, input.type));
  if (type != input.type &&
      (type == DataType::kF8E8M0 || (IsComplex(input.type) && !IsComplex(type)))) {
    return Invalid(at / "type", "is ", NameOf(type), ", which ", NameOf(input.type),
                   " cannot become");
  }
  ABSL_ASSIGN_OR_RETURN(const View output, decoder.Write(request.output(), at, ShapeOf(input, type),
                                                         *result.mutable_output()));
  if (!output.empty())
    decoder.Emit(ops::Convert<View>{{input}, output, turn.conjugate && IsComplex(input.type)});
  return absl::OkStatus();
}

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

absl::Status Decode(Decoder& decoder, const v1::AddRmsNormOp& request, const Field& field,
                    v1::AddRmsNormResult& result) {
  ops::AddRmsNorm<View> op = {.epsilon = request.has_epsilon() ? request.epsilon() : 1e-6F};
  if (!std::isfinite(op.epsilon) || op.epsilon < 0) {
    return Invalid(field / "epsilon", "is ", op.epsilon, "; it must be finite and not negative");
  }
  ABSL_RETURN_IF_ERROR(Required(request.has_x(), field / "x"));
  ABSL_ASSIGN_OR_RETURN(op.x,
                        decoder.ReadPlain(request.x(), field / "x", {}, Access::kReadInPlace));
  ABSL_RETURN_IF_ERROR(CheckNormType(op.x.type, field / "x"));
  Layout shape = ShapeOf(op.x, op.x.type);

  auto read = [&](const v1::Matrix& matrix, const Field& at, int64_t rows,
                  Access access) -> absl::StatusOr<View> {
    ABSL_ASSIGN_OR_RETURN(const View view, decoder.ReadPlain(matrix, at, {}, access));
    ABSL_RETURN_IF_ERROR(CheckNormType(view.type, at));
    ABSL_RETURN_IF_ERROR(JoinBatch(shape.batch, view, at));
    if (view.rows != rows || view.cols != shape.cols) {
      return Invalid(at, "is ", view.rows, " x ", view.cols, "; it must be ", rows, " x ",
                     shape.cols);
    }
    return view;
  };
  auto write = [&](const v1::Output& output, const Field& at,
                   v1::Matrix& reply) -> absl::StatusOr<View> {
    ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(output, at, shape.type));
    ABSL_RETURN_IF_ERROR(CheckNormType(type, at));
    return decoder.Write(output, at, ShapeOf(shape, type), reply);
  };
  if (request.has_residual()) {
    ABSL_ASSIGN_OR_RETURN(op.residual, read(request.residual(), field / "residual", shape.rows,
                                            Access::kReadInPlace));
  }
  if (request.has_weight()) {
    ABSL_ASSIGN_OR_RETURN(op.weight, read(request.weight(), field / "weight", 1, Access::kRead));
  }
  ABSL_ASSIGN_OR_RETURN(op.output,
                        write(request.output(), field / "output", *result.mutable_output()));
  if (request.has_sum()) {
    ABSL_ASSIGN_OR_RETURN(op.sum, write(request.sum(), field / "sum", *result.mutable_sum()));
  }
  for (View* view : {&op.x, &op.residual, &op.weight})
    *view = Broadcast(*view, shape.batch, shape.rows, shape.cols);
  if (!shape.empty()) decoder.Emit(op);
  return absl::OkStatus();
}

absl::Status Decode(Decoder& decoder, const v1::TopKOp& request, const Field& field,
                    v1::TopKResult& result) {
  ABSL_RETURN_IF_ERROR(Required(request.has_input(), field / "input"));
  ops::TopK<View> op;
  ABSL_ASSIGN_OR_RETURN(op.input, decoder.ReadPlain(request.input(), field / "input"));
  const View& input = op.input;
  if (!IsInteger(input.type) && !IsWideFloat(input.type)) {
    return Invalid(field / "input" / "type", "is ", NameOf(input.type),
                   "; it must be an integer type, f64, f32, f16 or bf16");
  }
  if (request.k() < 1 || request.k() > std::min<int64_t>(input.cols, ops::kMaxTopK)) {
    return Invalid(field / "k", "is ", request.k(),
                   "; it must be from 1 to the lesser of input.cols (", input.cols, ") and ",
                   ops::kMaxTopK);
  }
  auto write = [&](const v1::Output& output, const Field& at, DataType needed,
                   v1::Matrix& reply) -> absl::StatusOr<View> {
    ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(output, at, needed));
    if (type != needed)
      return Invalid(at / "type", "is ", NameOf(type), "; it must be ", NameOf(needed));
    return decoder.Write(output, at, Layout{type, input.batch, input.rows, request.k()}, reply);
  };
  ABSL_ASSIGN_OR_RETURN(
      op.scores, write(request.scores(), field / "scores", input.type, *result.mutable_scores()));
  ABSL_ASSIGN_OR_RETURN(op.indices, write(request.indices(), field / "indices", DataType::kI64,
                                          *result.mutable_indices()));
  if (!input.empty()) decoder.Emit(op);
  return absl::OkStatus();
}

}  // namespace gemmd::server
