#include "server/decode/decode_ops.h"

namespace gemmd::server {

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

}  // namespace gemmd::server
