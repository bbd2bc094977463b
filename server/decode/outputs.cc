// The part of Decoder that places results.
#include <cstring>

#include "server/decode/array_view.h"
#include "server/decode/decoder.h"
#include "server/decode/geometry.h"
#include "server/decode/numbers_wire.h"

namespace gemmd::server {
namespace {

// Protobuf's longest encodings of a double and of an integer, and of the framing around a field.
constexpr int64_t kValueBytes = 8;
constexpr int64_t kIntegerBytes = 10;
constexpr int64_t kFramingBytes = 32;
constexpr int64_t kBufferIdBytes = 64;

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
                   "; they must match, perhaps through a window or a view");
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
                                              Stored result, v1::Matrix& reply, Access access) {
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
    DescribeInBuffer(result, buffer.index, reply);
    return result;
  }

  ABSL_RETURN_IF_ERROR(CheckAgrees(Geometry::Of(output), *described, field));
  DescribeInBuffer(*described, buffer.index, reply);
  if (output.has_window()) {
    ABSL_ASSIGN_OR_RETURN(const Operand part,
                          ApplyWindow(*described, output.window(), field / "window"));
    described->elements = part.elements;
    *reply.mutable_window() = output.window();
  }
  if (output.has_view()) {
    ABSL_ASSIGN_OR_RETURN(described->elements,
                          WriteView(*described, output.view(), field / "view", access));
    *reply.mutable_view() = output.view();
  }
  ABSL_RETURN_IF_ERROR(CheckHolds(Logical(*described), Logical(result), field / "buffer"));
  return *described;
}

absl::StatusOr<View> Decoder::WriteView(const Stored& matrix, const v1::View& view,
                                        const Field& field, Access access) {
  if (matrix.quantized() || matrix.packing)
    return Invalid(field, "is set, but the buffer has scales, or an interleaved or CuTe order");
  ABSL_ASSIGN_OR_RETURN(const ArrayView array, ArrayView::Read(view, matrix.elements, field));
  if (array.shape().empty()) return View{array.shape(), matrix.elements.slot};
  ABSL_RETURN_IF_ERROR(CheckInjective(array.Nested(), field));
  const View whole = PackedRowMajor(matrix.elements);
  std::optional<View> target = array.Within(whole, /*any_strides=*/false);
  if (!target) {
    target = flow_.AddTemporary(array.shape());
    if (access == Access::kUpdate) Emit(array.Copy(*target, whole, /*packs=*/false));
    closing_steps_.emplace_back(array.Copy(*target, whole, /*packs=*/true));
  }
  if (whole != matrix.elements) {
    Note(matrix, field, Access::kWrite);
    closing_steps_.emplace_back(ops::Convert<View>{{whole}, matrix.elements});
  }
  return *target;
}

absl::StatusOr<Stored> Decoder::WriteToNewBuffer(const v1::NewBuffer& request, const Field& field,
                                                 Stored result, v1::Matrix& reply) {
  BufferSpec spec = {.description = result, .packing = result.packing};
  ABSL_ASSIGN_OR_RETURN(
      spec.lease, ReadLease(request.has_lease() ? &request.lease() : nullptr, field / "lease"));
  spec.bytes = PackParts(*spec.description, 0, 0);
  const auto index = static_cast<int>(arguments_.buffers().size() + new_buffers_.size());
  // Nothing else can find it until the call has ended.
  PackParts(result, flow_.Add({}, {.bytes = spec.bytes, .buffer = index, .frozen = true}).slot, 0);
  DescribeInBuffer(result, index, reply);
  new_buffers_.push_back({std::move(spec), field});
  return result;
}

Stored Decoder::WriteToReply(Stored result, bool as_numbers, Access access, v1::Matrix& reply) {
  ForEachArray(result, [&](View& view) {
    const bool has_gaps = StoredElements(view) != view.elements() || access == Access::kUpdate;
    view = flow_.AddResult(view, {.bytes = StoredBytes(view), .zeroed = has_gaps});
  });
  Describe(result, reply, [&](const View& view, v1::Matrix& part) {
    const int64_t each = view.type == DataType::kI64 ? kIntegerBytes : kValueBytes;
    const int64_t bytes =
        as_numbers ? each * NumbersFor(view.type, StoredElements(view)) : StoredBytes(view);
    Deliver({&part, as_numbers ? Delivery::Kind::kNumbers : Delivery::Kind::kBytes,
             flow_.slots[view.slot].result},
            StoredBytes(view), bytes + kFramingBytes);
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
    view = flow_.Add(view, {.bytes = StoredBytes(view), .zeroed = access == Access::kUpdate});
  });
  Describe(result.elements, reply);
  reply.set_value(name);
  if (result.quantized()) DescribeRecipe(result, *reply.mutable_scales());
  return result;
}

absl::Status Decoder::CheckInjective(const NestedLayout& layout, const Field& field) {
  const std::optional<bool> injective = IsInjective(layout, layout_steps_left_);
  if (!injective) {
    return Error(Reason::kLimitExceeded, field,
                 " has modes that interlock in too many places to check for overlap; let each "
                 "stride clear all the smaller ones");
  }
  if (*injective) return absl::OkStatus();
  return Invalid(field, "overlaps itself; a result needs a place of its own for each element");
}

absl::StatusOr<Operand> Decoder::PackLater(const Stored& result, const Field& field,
                                           Access access) {
  if (result.packing->kind == NestedStorage::Kind::kCute) {
    ABSL_RETURN_IF_ERROR(CheckInjective(result.packing->layout, field / "cute_layout"));
  }
  Operand copy = access == Access::kUpdate ? Unpack(result) : Logical(result);
  if (!copy.elements) copy.elements = flow_.AddTemporary(copy.elements);
  if (!copy.elements.empty())
    closing_steps_.emplace_back(
        Rearrangement(*result.packing, copy.elements, result.elements, /*packs=*/true));
  return copy;
}

absl::StatusOr<Operand> Decoder::Write(const v1::Output& output, const Field& field,
                                       const Operand& natural, v1::Matrix& reply, Access access) {
  const std::string& name = output.name();
  ABSL_RETURN_IF_ERROR(CheckInterrupt());
  ABSL_RETURN_IF_ERROR(CheckName(name, field / "name"));
  if (output.has_window() && !output.has_buffer()) {
    return Invalid(field / "window",
                   "is set, but only a described buffer can be written through one");
  }
  if (output.has_view() &&
      (output.has_window() || !output.has_buffer() || !IsDescribed(output.buffer()))) {
    return Invalid(
        field / "view",
        "is set, but only a described buffer, without a window, can be written through one");
  }
  ABSL_ASSIGN_OR_RETURN(Stored arranged, Arrange(natural.elements, Geometry::Of(output), field));
  Stored result = {natural, std::move(arranged.packing)};
  result.elements = {arranged.elements, 0};
  // A CuTe layout may leave gaps anywhere in its array.
  const Access to_array = output.has_cute_layout() ? Access::kUpdate : access;

  if (output.has_buffer()) {
    ABSL_ASSIGN_OR_RETURN(result, WriteToBuffer(output, field, result, reply, access));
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

void Decoder::DescribeInBuffer(const Operand& result, int index, v1::Matrix& reply) {
  Describe(result, reply, [&](const View& view, v1::Matrix& part) {
    part.mutable_buffer()->set_offset(view.offset);
    Deliver({&part.buffer(), Delivery::Kind::kBufferId, index}, 0, kBufferIdBytes);
  });
}

View Decoder::Counter(const Message& reply, int number) {
  const Layout one = Layout::RowMajor(DataType::kI64, 1, 1);
  Deliver({&reply, Delivery::Kind::kCount, flow_.results, number}, 0, kFramingBytes);
  return flow_.AddResult(one, {.bytes = one.SpanBytes(), .zeroed = true});
}

View Decoder::Check(DataType type, std::string message) {
  const Layout one = Layout::RowMajor(type, 1, 1);
  flow_.checks.push_back({flow_.results, std::move(message)});
  return flow_.AddResult(one, {.bytes = one.SpanBytes(), .zeroed = true});
}

void Decoder::Deliver(const Delivery& delivery, int64_t stored, int64_t sent) {
  deliveries_.push_back(delivery);
  result_bytes_ = std::min(result_bytes_ + stored, kBeyondAnyLimit);
  delivered_bytes_ = std::min(delivered_bytes_ + sent, kBeyondAnyLimit);
}

bool Decoder::ReturnsAnythingSince(const Mark& mark) const {
  return new_buffers_.size() > mark.new_buffers ||
         std::ranges::any_of(std::span(deliveries_).subspan(mark.deliveries),
                             [](const Delivery& d) { return d.kind != Delivery::Kind::kBufferId; });
}

void Decoder::DropDeliveriesSince(const Mark& mark) {
  deliveries_.resize(mark.deliveries);
  delivered_bytes_ = mark.delivered_bytes;
}

}  // namespace gemmd::server
