#include "server/decode/decoder.h"

namespace gemmd::server {

BufferKey KeyOf(const v1::BufferRef& ref) {
  return ref.has_name() ? BufferKey{ref.name(), /*is_name=*/true} : BufferKey{ref.id()};
}

absl::Duration ToDuration(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

absl::StatusOr<absl::Duration> ReadLease(const google::protobuf::Duration* lease,
                                         const Field& field) {
  if (lease == nullptr) return BufferSpec().lease;
  const absl::Duration duration = ToDuration(*lease);
  if (duration < absl::Seconds(1) || duration > absl::Hours(24)) {
    return Invalid(field, "is ", duration, "; it must be from 1s to 24h");
  }
  return duration;
}

absl::StatusOr<Decoder::Resident> Decoder::FindBuffer(const v1::BufferRef& ref, const Field& field,
                                                      bool to_write) {
  if (!snapshot_) snapshot_.emplace(store_);
  BufferStore::WriteClaim claim;
  absl::StatusOr<BufferInfo> info =
      snapshot_->Find(tenant_, KeyOf(ref), to_write ? &claim : nullptr);
  if (!info.ok()) return About(field, info.status());

  const auto [entry, is_new] = residents_.try_emplace(info->memory.get());
  Resident& resident = entry->second;
  if (is_new) {
    const Slot slot = {
        .bytes = info->memory->bytes(), .memory = info->memory, .frozen = !info->name.empty()};
    resident = {program().Add({}, slot).slot, *std::move(info)};
  }
  if (to_write && !std::exchange(resident.claimed, true))
    decoded_.claims.push_back(std::move(claim));
  return resident;
}

absl::Status Decoder::CheckBounds(const v1::BufferRef& ref, int64_t bytes, const Resident& buffer,
                                  const Field& field) {
  const int64_t size = buffer.info.memory->bytes();
  if (ref.offset() >= 0 && ref.offset() <= size && bytes <= size - ref.offset())
    return absl::OkStatus();
  return Error(Reason::kOutOfBounds, field, " needs ", bytes, " bytes from offset ", ref.offset(),
               ", but the buffer has ", size);
}

std::optional<Stored> Decoder::DescriptionAt(const v1::BufferRef& ref, const Resident& buffer) {
  const BufferSpec& spec = *buffer.info.spec;
  if (!spec.description || ref.offset() != 0) return std::nullopt;
  Stored description = {*spec.description, spec.packing};
  for (View* view : {&description.elements, &description.scales, &description.multiplier}) {
    if (*view) view->slot = buffer.slot;
  }
  return description;
}

absl::StatusOr<View> Decoder::PlaceInBuffer(const Layout& layout, const v1::BufferRef& ref,
                                            const Resident& buffer, const Field& field) {
  ABSL_RETURN_IF_ERROR(CheckBounds(ref, layout.SpanBytes(), buffer, field / "buffer"));
  if (ref.offset() % BytesOf(layout.type, 1) != 0) {
    return Invalid(field / "buffer" / "offset", "is ", ref.offset(), "; for ", NameOf(layout.type),
                   " it must be a multiple of ", BytesOf(layout.type, 1));
  }
  const auto& description = buffer.info.spec->description;
  if (description && !layout.empty() && ref.offset() < description->elements.SpanBytes() &&
      layout.type != description->elements.type) {
    return Invalid(field / "type", "is ", NameOf(layout.type), ", but the buffer is described as ",
                   NameOf(description->elements.type));
  }
  return View{layout, buffer.slot, ref.offset()};
}

absl::Status Decoder::CountEntries(int64_t entries, const Field& field) {
  if (entries > limits_.max_list_entries - entries_) {
    return Error(Reason::kLimitExceeded, field, " has ", entries,
                 " entries, but a request may have ", limits_.max_list_entries,
                 " in all (max_list_entries); split it");
  }
  entries_ += entries;
  return absl::OkStatus();
}

void Decoder::NextItem() {
  ++item_;
  saw_numbers_ = false;
}

void Decoder::Note(const Operand& operand, const Field& field, Access access,
                   bool even_if_private) {
  for (const View* view : {&operand.elements, &operand.scales, &operand.multiplier}) {
    if (!*view || !(even_if_private || program().slots[view->slot].memory)) continue;
    touches_.push_back({*view, ops::Writes(access)});
    uses_.push_back({field, item_, access == Access::kReadInPlace});
  }
}

absl::Status Decoder::EndOp() {
  // Where a result is exactly an operand that allows it, only the write counts. An item's results
  // come after its operands.
  bool writes = false;
  for (size_t i = 0; i < touches_.size(); ++i) {
    writes |= touches_[i].writes;
    for (size_t j = i + 1;
         uses_[i].may_be_in_place && j < touches_.size() && uses_[j].item == uses_[i].item; ++j) {
      if (touches_[j].writes && SameElements(touches_[i].view, touches_[j].view))
        touches_[i].view.rows = 0;
    }
  }
  const Overlap overlap = writes ? FindOverlap(touches_) : Overlap{};
  if (overlap.kind == Overlap::Kind::kUndecided) {
    return Error(Reason::kLimitExceeded, uses_[overlap.writer].field,
                 " interleaves with other matrices of its op in too many pieces to check; give "
                 "them one leading dimension, or separate buffers");
  }
  if (overlap.kind == Overlap::Kind::kFound) {
    const Field& writer = uses_[overlap.writer].field;
    if (overlap.writer == overlap.other) {
      return Invalid(writer, "overlaps itself: with a batch_stride of ",
                     touches_[overlap.writer].view.batch_stride,
                     ", members of the batch share bytes");
    }
    return Invalid(writer, "overlaps ", uses_[overlap.other].field,
                   "; a result may share no bytes with another matrix of its op, unless it is "
                   "exactly in place");
  }
  for (const auto& packing : packings_) Emit(packing);
  packings_.clear();
  touches_.clear();
  uses_.clear();
  NextItem();
  ++op_index_;
  return absl::OkStatus();
}

}  // namespace gemmd::server
