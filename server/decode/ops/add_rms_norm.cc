#include <cmath>

#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"

namespace gemmd::server {
namespace {

absl::Status CheckNormType(DataType type, const Field& field) {
  if (IsWideFloat(type) && type != DataType::kF64) return absl::OkStatus();
  return Invalid(field / "type", "is ", NameOf(type), "; it must be f32, f16 or bf16");
}

}  // namespace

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

}  // namespace gemmd::server
