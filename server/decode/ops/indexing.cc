// Gather and scatter. Both are turned so that their indices stand for rows.
#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"

namespace gemmd::server {
namespace {

// What the two requests have in common, once it is turned.
struct Indexed {
  AxisTurn turn;
  Operand input;
  View indices;  // Checked, and broadcast to the shape of the elements that they pick.
  View fault;
};

template <typename Request>
absl::StatusOr<Indexed> ReadIndexed(Decoder& decoder, const Request& request, const Field& field,
                                    Access access) {
  Indexed op;
  ABSL_ASSIGN_OR_RETURN(op.turn, AxisTurn::To(Axis::kRows, request.axis(), field));
  ABSL_RETURN_IF_ERROR(Required(request.has_input(), field / "input"));
  ABSL_ASSIGN_OR_RETURN(op.input, decoder.Read(request.input(), field / "input", kAsItIs, access));
  if (op.input.elements.type == DataType::kF4E2M1 && !op.input.quantized())
    return Invalid(field / "input", "is f4_e2m1 without scales; convert it first");
  op.input = op.turn(op.input);
  const View& input = op.input.elements;

  const Field at = field / "indices";
  ABSL_RETURN_IF_ERROR(Required(request.has_indices(), at));
  ABSL_ASSIGN_OR_RETURN(const View given, decoder.ReadPlain(request.indices(), at, kAsItIs));
  if (!IsInteger(given.type))
    return Invalid(at / "type", "is ", NameOf(given.type), "; it must be an integer type");
  const View indices = op.turn(given);
  Layout picked = {DataType::kI64, input.batch, indices.rows, input.cols};
  ABSL_RETURN_IF_ERROR(JoinBatch(picked.batch, given, at));
  ABSL_RETURN_IF_ERROR(MakeLayout(picked, {}, at).status());
  ABSL_RETURN_IF_ERROR(BroadcastTo(op.turn(picked), given, at).status());

  const View checked = decoder.flow().AddTemporary(
      Layout::RowMajor(DataType::kI64, indices.rows, indices.cols, indices.batch));
  op.indices = Broadcast(checked, picked.batch, picked.rows, picked.cols);
  if (checked.empty()) return op;
  op.fault = decoder.Check(
      DataType::kI64,
      absl::StrCat(at, " has an index out of range: the axis has ", input.rows, " elements",
                   request.wrap_negative() ? "" : ", and wrap_negative is not set"));
  decoder.Emit(
      ops::CheckIndices<View>{input.rows, request.wrap_negative(), indices, checked, op.fault});
  return op;
}

absl::Status CheckSameType(DataType type, DataType input, const Field& field) {
  if (type == input) return absl::OkStatus();
  return Invalid(field / "type", "is ", NameOf(type), "; it must be the input's, ", NameOf(input));
}

// Quantizes the updates as the rows of `table` are, and replaces those with their scales.
absl::Status ScatterQuantized(Decoder& decoder, const Indexed& op, const View& updates,
                              const Operand& table, const Field& field) {
  const View& elements = table.elements;
  const bool paired = elements.type == DataType::kF4E2M1;
  if (op.turn.transposes || op.indices.col_stride * (op.indices.cols - 1) != 0)
    return Invalid(field / "indices", "must pick whole rows, since the input is quantized");
  if (!ops::ScalesStayInRows(table) || table.multiplier || table.recipe == Recipe::kNvfp4 ||
      (paired && elements.col_stride != 1)) {
    return Invalid(field / "input",
                   "has scales that several rows share, or that are swizzled; only the rows of "
                   "row-wise PER_LINE, BLOCK_1D, MXFP8 and MXFP4 matrices can be replaced");
  }
  if (!SameElements(elements, op.input.elements) || !SameElements(table.scales, op.input.scales))
    return Invalid(field / "output", "must be exactly the input, since that is quantized");
  if (IsComplex(updates.type))
    return Invalid(field / "updates" / "type", "is ", NameOf(updates.type), "; it must be real");
  if (updates.empty()) return absl::OkStatus();

  const Operand rows = QuantizeRowsLike(decoder, table, updates);
  auto scatter = [&](const View& from, const View& to) {
    View indices = op.indices;
    indices.cols = from.cols;
    indices.col_stride = 0;
    decoder.Emit(ops::Scatter<View>{
        indices, from, op.fault, {}, Slice(to, {0, elements.rows}, {0, from.cols})});
  };
  scatter(paired ? AsBytes(rows.elements) : rows.elements, paired ? AsBytes(elements) : elements);
  scatter(rows.scales, table.scales);
  return absl::OkStatus();
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::GatherOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ABSL_ASSIGN_OR_RETURN(const Indexed op, ReadIndexed(decoder, request, field, Access::kRead));
  const Field at = field / "output";
  const DataType natural = op.input.quantized() ? DataType::kF32 : op.input.elements.type;
  ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(request.output(), at, natural));
  ABSL_RETURN_IF_ERROR(op.input.quantized() ? CheckWideFloat(type, at)
                                            : CheckSameType(type, natural, at));
  // Anywhere else there is nothing to keep, and a wrong index gives zeros.
  const bool keeps = request.output().has_buffer();
  ABSL_ASSIGN_OR_RETURN(
      const View output,
      decoder.Write(request.output(), at, op.turn.Shape(ShapeOf(op.indices, type)),
                    *result.mutable_output(), keeps ? Access::kUpdate : Access::kWrite));
  if (output.empty()) return absl::OkStatus();
  decoder.Emit(ops::Gather<View>{BroadcastBatch(op.input, output.batch), op.indices,
                                 keeps ? op.fault : View{}, op.turn(output)});
  return absl::OkStatus();
}

absl::Status Decode(Decoder& decoder, const v1::ScatterOp& request, const Field& field,
                    v1::MatrixResult& result) {
  ABSL_ASSIGN_OR_RETURN(const Indexed op,
                        ReadIndexed(decoder, request, field, Access::kReadInPlace));
  ABSL_RETURN_IF_ERROR(Required(request.has_updates(), field / "updates"));
  ABSL_ASSIGN_OR_RETURN(View updates,
                        decoder.ReadPlain(request.updates(), field / "updates", kAsItIs));
  ABSL_ASSIGN_OR_RETURN(updates, BroadcastTo(op.turn(op.indices), updates, field / "updates"));

  const Field at = field / "output";
  const Operand before = op.turn(BroadcastBatch(op.input, op.indices.batch));
  const DataType natural = before.elements.type;
  ABSL_ASSIGN_OR_RETURN(const DataType type, decoder.TypeOf(request.output(), at, natural));
  ABSL_RETURN_IF_ERROR(CheckSameType(type, natural, at));
  if (before.quantized()) {
    if (!request.output().has_buffer() || !decoder.IsDescribed(request.output().buffer()))
      return Invalid(at, "must be the input's described buffer, since that is quantized");
    ABSL_ASSIGN_OR_RETURN(const Operand table,
                          decoder.Write(request.output(), at, before, *result.mutable_output()));
    return ScatterQuantized(decoder, op, updates, table, field);
  }
  ABSL_RETURN_IF_ERROR(CheckSameType(updates.type, natural, field / "updates"));
  ABSL_ASSIGN_OR_RETURN(const View output,
                        decoder.Write(request.output(), at, ShapeOf(before.elements, type),
                                      *result.mutable_output()));
  if (output.empty()) return absl::OkStatus();
  if (!SameElements(output, before.elements)) decoder.Emit(ops::Convert<View>{before, output});
  if (!updates.empty())
    decoder.Emit(ops::Scatter<View>{op.indices, op.turn(updates), op.fault, {}, op.turn(output)});
  return absl::OkStatus();
}

}  // namespace gemmd::server
