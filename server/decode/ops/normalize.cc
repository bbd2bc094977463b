#include <cmath>

#include "server/decode/decode_ops.h"

namespace gemmd::server {

absl::Status Decode(Decoder& decoder, const v1::NormalizeOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ops::Normalize<View> op = {.epsilon = request.has_epsilon() ? request.epsilon() : 1e-5};
  ABSL_ASSIGN_OR_RETURN(op.normalization,
                        EnumIn<Normalization>(request.normalization(), 1, v1::Normalization_MAX,
                                              field / "normalization"));
  ABSL_ASSIGN_OR_RETURN(const AxisTurn turn, AxisTurn::To(Axis::kColumns, request.axis(), field));
  for (const auto& [name, set] :
       {std::pair("weight", request.has_weight()), std::pair("bias", request.has_bias()),
        std::pair("epsilon", request.has_epsilon())}) {
    if (set && op.normalization != Normalization::kLayer)
      return Invalid(field / name, "is set, but only NORMALIZATION_LAYER takes it");
  }
  if (!std::isfinite(op.epsilon) || op.epsilon < 0)
    return Invalid(field / "epsilon", "is ", op.epsilon, "; it must be finite and not negative");

  ABSL_RETURN_IF_ERROR(Required(request.has_input(), field / "input"));
  ABSL_ASSIGN_OR_RETURN(const View input, decoder.ReadPlain(request.input(), field / "input",
                                                            kAsItIs, Access::kReadInPlace));
  ABSL_RETURN_IF_ERROR(CheckWideFloat(input.type, field / "input"));
  auto read = [&](const v1::Matrix& matrix, const Field& at) -> absl::StatusOr<View> {
    ABSL_ASSIGN_OR_RETURN(const View view, decoder.ReadPlain(matrix, at, kAsItIs));
    ABSL_RETURN_IF_ERROR(CheckWideFloat(view.type, at));
    ABSL_ASSIGN_OR_RETURN(const View broadcast, BroadcastTo(input, view, at));
    return turn(broadcast);
  };
  if (request.has_weight()) {
    ABSL_ASSIGN_OR_RETURN(op.weight, read(request.weight(), field / "weight"));
  }
  if (request.has_bias()) {
    ABSL_ASSIGN_OR_RETURN(op.bias, read(request.bias(), field / "bias"));
  }

  const Field at = field / "output";
  ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(request.output(), at, input.type));
  ABSL_RETURN_IF_ERROR(CheckWideFloat(type, at));
  ABSL_ASSIGN_OR_RETURN(const View output, decoder.Write(request.output(), at, ShapeOf(input, type),
                                                         *result.mutable_output()));
  op.accumulator = ops::AccumulatorFor({input.type, type});
  op.input = turn(input);
  op.output = turn(output);
  if (!output.empty()) decoder.Emit(op);
  return absl::OkStatus();
}

}  // namespace gemmd::server
