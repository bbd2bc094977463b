#include "server/decode/decode_ops.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

using enum Reduction;

bool IsExtreme(Reduction reduction) { return reduction == kMaximum || reduction == kMinimum; }
bool IsIndex(Reduction reduction) { return reduction == kArgmax || reduction == kArgmin; }
bool IsLogical(Reduction reduction) { return reduction == kAny || reduction == kAll; }

DataType NaturalType(Reduction reduction, DataType input) {
  if (IsIndex(reduction)) return DataType::kI64;
  if (IsLogical(reduction)) return DataType::kBool;
  if (!IsInteger(StoredType(input)) || IsExtreme(reduction))
    return PromoteWithBooleans(input, input);
  return reduction == kMean ? DataType::kF64 : DataType::kI64;
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::ReduceOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ABSL_ASSIGN_OR_RETURN(
      const auto reduction,
      EnumIn<Reduction>(request.reduction(), 1, v1::Reduction_MAX, field / "reduction"));
  const std::string_view name = v1::Reduction_Name(request.reduction());
  ABSL_ASSIGN_OR_RETURN(const AxisTurn turn, AxisTurn::To(Axis::kColumns, request.axis(), field));
  ABSL_RETURN_IF_ERROR(Required(request.has_input(), field / "input"));
  ABSL_ASSIGN_OR_RETURN(Operand input, decoder.Read(request.input(), field / "input", kAsItIs));
  input = turn(input);
  const int64_t length = input.elements.cols;
  const bool picks = IsExtreme(reduction) || IsIndex(reduction);
  if (picks && length == 0)
    return Invalid(field / "input", "has no elements along the axis, so it has no ", name);
  const DataType input_type = ValueType(input);
  if (IsComplex(input_type) && (picks || IsLogical(reduction) || reduction == kSumOfSquares))
    return Invalid(field / "reduction", "is ", name, ", which is not defined for complex numbers");

  const Field at = field / "output";
  const DataType natural = NaturalType(reduction, input_type);
  Layout shape = ShapeOf(input.elements, natural);
  if (reduction != kRunningSum) shape.cols = 1;
  ABSL_ASSIGN_OR_RETURN(shape.type, decoder.TypeOf(request.output(), at, natural));
  const bool whole =
      IsInteger(StoredType(input_type)) && IsInteger(StoredType(shape.type)) && reduction != kMean;
  const DataType accumulator = IsComplex(input_type) ? DataType::kC128
                               : whole               ? DataType::kI64
                                                     : DataType::kF64;
  if (shape.type != natural &&
      (IsIndex(reduction) || IsLogical(reduction) || !CanLeave(accumulator, shape.type))) {
    return Invalid(at / "type", "is ", NameOf(shape.type), ", which cannot hold ", name, " of ",
                   NameOf(input.elements.type));
  }
  ABSL_ASSIGN_OR_RETURN(View output, decoder.Write(request.output(), at, turn.Shape(shape),
                                                   *result.mutable_output()));
  output = turn(output);
  if (output.empty()) return absl::OkStatus();
  if (reduction == kRunningSum) {
    decoder.Emit(ops::RunningSum<View>{accumulator, input, {}, output});
  } else if (IsIndex(reduction)) {
    decoder.Emit(ops::Reduce<View>{
        reduction == kArgmax ? kMaximum : kMinimum, accumulator, length, input, {}, {}, output});
  } else {
    decoder.Emit(ops::Reduce<View>{reduction, accumulator, length, input, {}, output});
  }
  return absl::OkStatus();
}

}  // namespace gemmd::server
