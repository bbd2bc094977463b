#include <cmath>
#include <functional>

#include "gemmd/scale_ops.h"
#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"

namespace gemmd::server {
namespace {

// The result as Transformer Engine would store it.
absl::StatusOr<Operand> NaturalResult(Decoder& decoder, const View& input,
                                      const QuantizedOutput& wanted) {
  const v1::Quantization& q = wanted.quantization;
  const Field field = wanted.field / "output";
  Operand result;
  ABSL_RETURN_IF_ERROR(
      ReadRecipe(q.recipe(), q.orientation(), q.layout(), wanted.quantization_field, result));
  const Recipe recipe = result.recipe;
  ABSL_ASSIGN_OR_RETURN(
      const DataType type,
      decoder.TypeOf(wanted.output, field,
                     HasFp4Elements(recipe) ? DataType::kF4E2M1 : DataType::kF8E4M3));
  const bool column_major = result.columnwise && recipe != Recipe::kMxfp8;
  // Only the order matters here, and these strides show it even for a vector.
  result.elements = {
      {type, input.batch, input.rows, input.cols, 0, column_major ? 1 : 2, column_major ? 2 : 1}};
  ABSL_RETURN_IF_ERROR(CheckElementType(result, field / "type"));

  Layout scales = result.swizzled ? ops::TiledLayout(recipe, result.lines(), result.depth())
                                  : ops::PaddedCompactLayout(
                                        recipe, result.columnwise,
                                        ScaleShapeOf(recipe, result.lines(), result.depth()));
  scales.batch = input.batch;
  result.scales = {scales, 0};
  if (recipe == Recipe::kNvfp4)
    result.multiplier = {Layout::RowMajor(DataType::kF32, 1, 1, input.batch), 0};
  return result;
}

absl::StatusOr<View> ReadGivenScale(Decoder& decoder, const Operand& result,
                                    const QuantizedOutput& wanted) {
  const Field field = wanted.quantization_field / "scale";
  const v1::Matrix& matrix = wanted.quantization.scale();
  const auto locate = std::bind_front(&Decoder::ReadParameter, &decoder);
  const int64_t batch = result.elements.batch;
  View scale;
  if (result.recipe == Recipe::kPerLine) {
    Operand one_member = result;
    one_member.elements.batch_stride = 1;
    ABSL_ASSIGN_OR_RETURN(scale, ReadScaleArray(matrix, one_member, field, locate));
  } else if (result.recipe == Recipe::kPerTensor || result.recipe == Recipe::kNvfp4) {
    ABSL_ASSIGN_OR_RETURN(scale, ReadFactor(matrix, batch, field, locate));
  } else {
    return Invalid(
        field,
        "is set, but only RECIPE_PER_TENSOR, RECIPE_PER_LINE and RECIPE_NVFP4 take a given scale");
  }
  if (scale.batch != 1 && scale.batch != batch) {
    return Invalid(field / "batch_count", "is ", scale.batch, ", but the batch has ", batch,
                   " members; it must be that or 1");
  }
  return Broadcast(scale, batch, scale.rows, scale.cols);
}

// Whether F32 scales are powers of two by default.
bool RoundsScales(Recipe recipe) {
  return recipe == Recipe::kBlock1d || recipe == Recipe::kBlock2d;
}

// Of each member of the batch.
View AddAmax(Dataflow& flow, const View& input, std::vector<Op>& ops) {
  const View amax = flow.AddTemporary(Layout::RowMajor(DataType::kF32, 1, 1, input.batch));
  if (!amax.empty()) ops.emplace_back(ops::Amax<View>{Recipe::kPerTensor, input, amax});
  return amax;
}

}  // namespace

absl::Status DecodeQuantization(Decoder& decoder, const View& input, const QuantizedOutput& wanted,
                                std::vector<Op>& ops) {
  const v1::Quantization& q = wanted.quantization;
  if (!std::isfinite(q.amax_floor()) || q.amax_floor() < 0) {
    return Invalid(wanted.quantization_field / "amax_floor", "is ", q.amax_floor(),
                   "; it must be finite and not negative");
  }
  ABSL_ASSIGN_OR_RETURN(const Operand natural, NaturalResult(decoder, input, wanted));
  const Recipe recipe = natural.recipe;
  ops::Quantize<View> op = {
      .input = input,
      .power_of_two = q.has_power_of_two() ? q.power_of_two() : RoundsScales(recipe),
      .amax_floor = q.amax_floor()};
  if (q.has_scale()) {
    ABSL_ASSIGN_OR_RETURN(op.given, ReadGivenScale(decoder, natural, wanted));
  }
  ABSL_ASSIGN_OR_RETURN(
      op.output, decoder.Write(wanted.output, wanted.field / "output", natural, wanted.reply));
  const View& elements = op.output.elements;
  if (elements.type == DataType::kF4E2M1 && IsColumnMajor(elements) != natural.columnwise) {
    return Invalid(wanted.field / "output" / "order",
                   "packs f4_e2m1 elements across their lines; it must be ",
                   natural.columnwise ? "column-major" : "row-major");
  }

  if (!op.given && (recipe == Recipe::kPerTensor || recipe == Recipe::kNvfp4))
    op.amax = AddAmax(decoder.flow(), input, ops);
  if (wanted.amax) {
    const Field field = wanted.field / "amax";
    ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(*wanted.amax, field, DataType::kF32));
    if (type != DataType::kF32)
      return Invalid(field / "type", "is ", NameOf(type), "; it must be f32");
    const View amax = op.amax ? op.amax : AddAmax(decoder.flow(), input, ops);
    ABSL_ASSIGN_OR_RETURN(const View copy,
                          decoder.Write(*wanted.amax, field, Layout(amax), *wanted.amax_reply));
    if (input.batch > 0) ops.emplace_back(ops::Convert<View>{{amax}, copy});
  }
  // A matrix without elements may still have countless rows or columns, which nothing should walk.
  if (input.empty() && (recipe == Recipe::kPerTensor || op.output.scales.empty())) {
    op.input = Slice(input, {}, {});
    op.output = Slice(op.output, {}, {});
  }
  if (!op.output.scales.empty() || (op.output.multiplier && input.batch > 0)) ops.emplace_back(op);
  return absl::OkStatus();
}

Operand QuantizeRowsLike(Decoder& decoder, const Operand& like, const View& rows) {
  auto temporary = [&](DataType type, int64_t cols) {
    return decoder.flow().AddTemporary(Layout::RowMajor(type, rows.rows, cols, rows.batch));
  };
  std::vector<Op> ops;
  ops::Quantize<View> op = {.input = decoder.PackedRowMajor(rows),
                            .power_of_two = RoundsScales(like.recipe)};
  op.output = {.elements = temporary(like.elements.type, rows.cols), .recipe = like.recipe};
  op.output.scales =
      temporary(like.scales.type, ScaleShapeOf(like.recipe, rows.rows, rows.cols).blocks);
  if (like.recipe == Recipe::kPerTensor) op.amax = AddAmax(decoder.flow(), op.input, ops);
  ops.emplace_back(op);
  for (Op& step : ops) decoder.Emit(std::move(step));
  return op.output;
}

absl::Status Decode(Decoder& decoder, const v1::QuantizeOp& request, const Field& field,
                    v1::QuantizeResult& result) {
  if (!request.has_input()) return Invalid(field / "input", "is unset; it is required");
  ABSL_ASSIGN_OR_RETURN(const View input, decoder.ReadPlain(request.input(), field / "input"));
  if (IsComplex(input.type))
    return Invalid(field / "input" / "type", "is ", NameOf(input.type), "; it must be real");
  const bool with_amax = request.has_amax();
  std::vector<Op> ops;
  ABSL_RETURN_IF_ERROR(
      DecodeQuantization(decoder, input,
                         {request.quantization(), field / "quantization", field, request.output(),
                          *result.mutable_output(), with_amax ? &request.amax() : nullptr,
                          with_amax ? result.mutable_amax() : nullptr},
                         ops));
  for (Op& op : ops) decoder.Emit(std::move(op));
  return absl::OkStatus();
}

absl::Status Decode(Decoder& decoder, const v1::DequantizeOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ABSL_ASSIGN_OR_RETURN(const Operand input, decoder.Read(request.input(), field / "input"));
  if (!input.quantized())
    return Invalid(field / "input" / "scales", "is unset; a matrix without scales needs convert");
  Layout shape = {
      .batch = input.elements.batch, .rows = input.elements.rows, .cols = input.elements.cols};
  ABSL_ASSIGN_OR_RETURN(shape.type,
                        decoder.TypeOf(request.output(), field / "output", DataType::kF32));
  ABSL_RETURN_IF_ERROR(CheckWideFloat(shape.type, field / "output"));
  ABSL_ASSIGN_OR_RETURN(const View output, decoder.Write(request.output(), field / "output", shape,
                                                         *result.mutable_output()));
  if (!output.empty()) decoder.Emit(ops::Convert<View>{input, output});
  return absl::OkStatus();
}

}  // namespace gemmd::server
