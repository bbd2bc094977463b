// The part of Decoder that places results.
#include <cstring>

#include "server/decode/decoder.h"
#include "server/decode/geometry.h"
#include "server/decode/numbers_wire.h"

namespace gemmd::server {
namespace {

constexpr size_t kLongestName = 255;
// Protobuf's longest encodings of a double and of an integer, and of the framing around a field.
constexpr int64_t kValueBytes = 8;
constexpr int64_t kIntegerBytes = 10;
constexpr int64_t kFramingBytes = 32;
// Sums stop here, so that a long list cannot overflow them.
constexpr int64_t kBeyondAnyLimit = int64_t{1} << 60;

template <typename F>
void ForEachArray(Operand& operand, F&& f) {
  for (View* view : {&operand.elements, &operand.scales, &operand.multiplier}) {
    if (*view) f(*view);
  }
}

int64_t StoredBytes(const Layout& layout) { return BytesOf(layout.type, StoredElements(layout)); }

// Lays the parts out one after another in a slot, and returns where they end.
int64_t PackParts(Operand& operand, int slot, int64_t offset) {
  ForEachArray(operand, [&](View& view) {
    view.slot = slot;
    view.offset = &view == &operand.elements ? offset : RoundUp(offset, kPartAlignment);
    offset = view.offset + StoredBytes(view);
  });
  return offset;
}

absl::Status CheckHolds(const Operand& described, const Operand& result, const Field& field) {
  const View& have = described.elements;
  const View& need = result.elements;
  if (have.batch != need.batch || have.rows != need.rows || have.cols != need.cols ||
      have.type != need.type) {
    return Invalid(field, "is described as ", ShapeText(have), " ", NameOf(have.type),
                   ", but the result is ", ShapeText(need), " ", NameOf(need.type),
                   "; they must match, perhaps through a window");
  }
  if (described.recipe != result.recipe || described.columnwise != result.columnwise ||
      described.swizzled != result.swizzled || !described.multiplier != !result.multiplier) {
    return Invalid(field, "is not described with the result's kind of scales; they must match");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DataType> Decoder::TypeOf(const v1::Output& output, const Field& field,
                                         DataType fallback) {
  if (output.type() != 0) return ReadType(output.type(), field / "type");
  if (!output.has_buffer()) return fallback;
  ABSL_ASSIGN_OR_RETURN(const Resident buffer,
                        FindBuffer(output.buffer(), field / "buffer", false));
  const auto description = DescriptionAt(output.buffer(), buffer);
  return description ? description->elements.type : fallback;
}

absl::StatusOr<Stored> Decoder::WriteToBuffer(const v1::Output& output, const Field& field,
                                              Stored result, v1::Matrix& reply) {
  const v1::BufferRef& ref = output.buffer();
  ABSL_ASSIGN_OR_RETURN(const Resident buffer, FindBuffer(ref, field / "buffer", true));
  std::optional<Stored> described = DescriptionAt(ref, buffer);
  if (output.has_window() && (!described || described->quantized() || described->packing)) {
    return Invalid(
        field / "window",
        "is set, but only the start of a buffer that is described without scales, in row- "
        "or column-major order, can be written through one");
  }
  if (!described) {
    ABSL_RETURN_IF_ERROR(PlaceInBuffer(result.elements, ref, buffer, field).status());
    PackParts(result, buffer.slot, ref.offset());
    const View& last = result.multiplier ? result.multiplier
                       : result.scales   ? result.scales
                                         : result.elements;
    ABSL_RETURN_IF_ERROR(
        CheckBounds(ref, last.offset + last.SpanBytes() - ref.offset(), buffer, field / "buffer"));
    DescribeResident(result, buffer.info.spec->id, reply);
    return result;
  }

  ABSL_RETURN_IF_ERROR(CheckAgrees(Geometry::Of(output), *described, field));
  DescribeResident(*described, buffer.info.spec->id, reply);
  if (output.has_window()) {
    ABSL_ASSIGN_OR_RETURN(const Operand part,
                          ApplyWindow(*described, output.window(), field / "window"));
    described->elements = part.elements;
    *reply.mutable_window() = output.window();
  }
  ABSL_RETURN_IF_ERROR(CheckHolds(Logical(*described), Logical(result), field / "buffer"));
  return *described;
}

absl::StatusOr<Stored> Decoder::WriteToNewBuffer(const v1::NewBuffer& request, const Field& field,
                                                 Stored result, v1::Matrix& reply) {
  BufferSpec spec = {
      .id = store_.NewId(), .tenant = tenant_, .description = result, .packing = result.packing};
  ABSL_ASSIGN_OR_RETURN(
      spec.lease, ReadLease(request.has_lease() ? &request.lease() : nullptr, field / "lease"));
  spec.bytes = PackParts(*spec.description, 0, 0);
  const int slot = program().Add({}, {.bytes = spec.bytes}).slot;
  PackParts(result, slot, 0);
  DescribeResident(result, spec.id, reply);
  decoded_.new_buffers.push_back({slot, std::move(spec), field});
  return result;
}

Stored Decoder::WriteToReply(Stored result, bool as_numbers, Access access, v1::Matrix& reply) {
  ForEachArray(result, [&](View& view) {
    const bool has_gaps = StoredElements(view) != view.elements() || access == Access::kUpdate;
    view = program().Add(view, {.bytes = StoredBytes(view), .reply = true, .zeroed = has_gaps});
  });
  Describe(result, reply, [&](const View& view, v1::Matrix& part) {
    const int64_t each = view.type == DataType::kI64 ? kIntegerBytes : kValueBytes;
    const int64_t bytes =
        as_numbers ? each * NumbersFor(view.type, StoredElements(view)) : StoredBytes(view);
    decoded_.result_bytes = std::min(decoded_.result_bytes + StoredBytes(view), kBeyondAnyLimit);
    decoded_.delivered_bytes =
        std::min(decoded_.delivered_bytes + bytes + kFramingBytes, kBeyondAnyLimit);
    decoded_.deliveries.push_back({view.slot, [&part, as_numbers](absl::Cord contents) {
                                     as_numbers ? DecodeNumbers(std::move(contents), part)
                                                : part.set_data(contents);
                                   }});
  });
  return result;
}

Stored Decoder::WriteToTemporary(Stored result, const std::string& name, Access access,
                                 v1::Matrix& reply) {
  // Nobody sees these scales, so they can take the form in which rows stack.
  if (result.quantized() && !result.swizzled) {
    const Operand logical = Logical(result);
    const ScaleShape shape = ScaleShapeOf(result.recipe, logical.lines(), logical.depth());
    result.scales = {
        Layout::RowMajor(result.scales.type, shape.lines, shape.blocks, result.scales.batch), 0};
  }
  ForEachArray(result, [&](View& view) {
    view = program().Add(view, {.bytes = StoredBytes(view), .zeroed = access == Access::kUpdate});
  });
  Describe(result.elements, reply);
  reply.set_value(name);
  if (result.quantized()) DescribeRecipe(result, *reply.mutable_scales());
  return result;
}

absl::StatusOr<Operand> Decoder::PackLater(const Stored& result, const Field& field,
                                           Access access) {
  const std::optional<bool> injective =
      result.packing->kind == NestedStorage::Kind::kCute
          ? IsInjective(result.packing->layout, layout_steps_left_)
          : true;
  if (!injective) {
    return Error(Reason::kLimitExceeded, field / "cute_layout",
                 " has modes that interlock in too many places to check for overlap; let each "
                 "stride clear all the smaller ones");
  }
  if (!*injective) {
    return Invalid(field / "cute_layout",
                   "overlaps itself; a result needs a place of its own for each element");
  }
  Operand copy = access == Access::kUpdate ? Unpack(result) : Logical(result);
  if (!copy.elements) copy.elements = program().AddTemporary(copy.elements);
  if (!copy.elements.empty())
    packings_.push_back(
        Rearrangement(*result.packing, copy.elements, result.elements, /*packs=*/true));
  return copy;
}

absl::StatusOr<Operand> Decoder::Write(const v1::Output& output, const Field& field,
                                       const Operand& natural, v1::Matrix& reply, Access access) {
  const std::string& name = output.name();
  if (name.size() > kLongestName)
    return Invalid(field / "name", "has ", name.size(), " bytes; the limit is 255");
  if (names_.contains(name))
    return Invalid(field / "name", "is ", Quoted(name), ", which an earlier result already has");
  if (output.has_window() && !output.has_buffer()) {
    return Invalid(field / "window",
                   "is set, but only a described buffer can be written through one");
  }
  ABSL_ASSIGN_OR_RETURN(Stored arranged, Arrange(natural.elements, Geometry::Of(output), field));
  Stored result = {natural, std::move(arranged.packing)};
  result.elements = {arranged.elements, 0};
  // A CuTe layout may leave gaps anywhere in its array.
  const Access to_array = output.has_cute_layout() ? Access::kUpdate : access;

  if (output.has_buffer()) {
    ABSL_ASSIGN_OR_RETURN(result, WriteToBuffer(output, field, result, reply));
  } else if (output.has_new_buffer()) {
    ABSL_ASSIGN_OR_RETURN(
        result, WriteToNewBuffer(output.new_buffer(), field / "new_buffer", result, reply));
  } else if (output.has_reply() || name.empty()) {
    ABSL_RETURN_IF_ERROR(
        EnumIn<int>(output.reply(), 0, v1::Encoding_MAX, field / "reply").status());
    const bool as_numbers =
        output.reply() == 0 ? saw_numbers_ : output.reply() == v1::ENCODING_VALUES;
    result = WriteToReply(result, as_numbers, to_array, reply);
  } else {
    result = WriteToTemporary(result, name, to_array, reply);
  }
  DescribePacking(result.packing.get(), reply);
  // Where both orders mean the same, as for one element, answer with the one that was asked for.
  if (output.order() != 0 && reply.leading_dimension() == 0) reply.set_order(output.order());
  Note(result, field, access, /*even_if_private=*/output.has_batch_stride());
  if (!name.empty()) names_[name] = {result, op_index_};
  if (result.packing) return PackLater(result, field, access);
  return result;
}

absl::StatusOr<View> Decoder::Write(const v1::Output& output, const Field& field,
                                    const Layout& natural, v1::Matrix& reply, Access access) {
  ABSL_ASSIGN_OR_RETURN(const Operand result,
                        Write(output, field, Operand{{natural}}, reply, access));
  return result.elements;
}

View Decoder::Counter(DataType type, absl::AnyInvocable<void(int64_t)> deliver) {
  const Layout one = Layout::RowMajor(type, 1, 1);
  const View view = program().Add(one, {.bytes = one.SpanBytes(), .reply = true, .zeroed = true});
  if (!deliver) return view;
  decoded_.deliveries.push_back(
      {view.slot, [deliver = std::move(deliver)](absl::Cord contents) mutable {
         int64_t count = 0;
         std::memcpy(&count, contents.Flatten().data(), contents.size());
         deliver(count);
       }});
  return view;
}

}  // namespace gemmd::server
