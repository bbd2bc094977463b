#include <algorithm>

#include "server/decode/decode_ops.h"

namespace gemmd::server {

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
