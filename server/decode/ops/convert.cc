// The ops that only copy: convert and concatenate.
#include <vector>

#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

absl::Status CheckConversion(DataType from, DataType to, const Field& output) {
  if (from != to && (to == DataType::kF8E8M0 || (IsComplex(from) && !IsComplex(to))))
    return Invalid(output / "type", "is ", NameOf(to), ", which ", NameOf(from), " cannot become");
  return absl::OkStatus();
}

void EmitConversion(Decoder& decoder, const View& input, const View& output, bool conjugate) {
  if (output.empty()) return;
  if (output.type == DataType::kBool && input.type != DataType::kBool) {
    decoder.Emit(ops::Elementwise<View>{
        Function::kNotEqual, ops::AccumulatorFor({input.type}), input, {}, output});
  } else {
    decoder.Emit(ops::Convert<View>{{input}, output, conjugate && IsComplex(input.type)});
  }
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::ConvertOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ABSL_RETURN_IF_ERROR(Required(request.has_input(), field / "input"));
  ABSL_ASSIGN_OR_RETURN(const Turn turn, ReadTranspose(request.transpose(), field / "transpose"));
  ABSL_ASSIGN_OR_RETURN(View input, decoder.ReadPlain(request.input(), field / "input", kAsItIs));
  if (turn.transpose) input = Transposed(input);
  const Field at = field / "output";
  ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(request.output(), at, input.type));
  ABSL_RETURN_IF_ERROR(CheckConversion(input.type, type, at));
  ABSL_ASSIGN_OR_RETURN(const View output, decoder.Write(request.output(), at, ShapeOf(input, type),
                                                         *result.mutable_output()));
  EmitConversion(decoder, input, output, turn.conjugate);
  return absl::OkStatus();
}

absl::Status Decode(Decoder& decoder, const v1::ConcatenateOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ABSL_ASSIGN_OR_RETURN(const AxisTurn turn, AxisTurn::To(Axis::kRows, request.axis(), field));
  const Field list = field / "inputs";
  if (request.inputs().empty()) return Invalid(list, "is empty; it needs at least one matrix");
  ABSL_RETURN_IF_ERROR(decoder.CountEntries(request.inputs_size(), list));
  std::vector<View> inputs;
  Layout shape;
  for (const v1::Matrix& matrix : request.inputs()) {
    const Field at = list[std::ssize(inputs)];
    ABSL_ASSIGN_OR_RETURN(const View given, decoder.ReadPlain(matrix, at, kAsItIs));
    const View& input = inputs.emplace_back(turn(given));
    if (inputs.size() == 1) shape = {input.type, input.batch, 0, input.cols};
    if (input.batch != shape.batch || input.cols != shape.cols) {
      return Invalid(at, "is ", ShapeText(given), ", but the first is ", ShapeText(turn(inputs[0])),
                     "; they must match except along the axis");
    }
    shape.rows += input.rows;
    if (input.type != shape.type) shape.type = PromoteWithBooleans(shape.type, input.type);
    ABSL_RETURN_IF_ERROR(MakeLayout({DataType::kU8, 1, shape.rows, 1}, {}, at).status());
  }

  const Field at = field / "output";
  ABSL_ASSIGN_OR_RETURN(shape.type, decoder.TypeOf(request.output(), at, shape.type));
  if (shape.type == DataType::kF4E2M1)
    return Invalid(at / "type", "is f4_e2m1, whose elements cannot be joined; ask for another");
  for (const View& input : inputs)
    ABSL_RETURN_IF_ERROR(CheckConversion(input.type, shape.type, at));
  ABSL_ASSIGN_OR_RETURN(const View output, decoder.Write(request.output(), at, turn.Shape(shape),
                                                         *result.mutable_output()));
  int64_t first = 0;
  for (const View& input : inputs) {
    const View part = Slice(turn(output), {first, input.rows}, {0, input.cols});
    EmitConversion(decoder, turn(input), turn(part), /*conjugate=*/false);
    first += input.rows;
  }
  return absl::OkStatus();
}

}  // namespace gemmd::server
