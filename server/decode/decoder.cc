#include "server/decode/decoder.h"

#include <algorithm>

namespace gemmd::server {

absl::Duration ToDuration(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

void SetDuration(absl::Duration duration, google::protobuf::Duration& message) {
  message.set_seconds(absl::IDivDuration(duration, absl::Seconds(1), &duration));
  message.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(duration)));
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

Decoder::Decoder(const Arguments& arguments, BufferStore& store, const Tenant& tenant,
                 const Limits& limits, Interrupt interrupt)
    : arguments_(arguments),
      store_(store),
      tenant_(tenant),
      limits_(limits),
      interrupt_(interrupt),
      slot_of_buffer_(arguments.buffers().size(), Slot::kNone) {
  for (const v1::Matrix* matrix : arguments.payloads()) input_of_.emplace(matrix, input_of_.size());
  for (const Mention& mention : arguments.mentions()) {
    const auto [text, is_name] = KeyOf(*mention.ref);
    buffer_of_.emplace(std::pair(text, is_name), mention.buffer);
  }
}

Decoded Decoder::Finish(std::unique_ptr<Message> response, const Speeds& speeds) && {
  const auto template_bytes = static_cast<int64_t>(response->ByteSizeLong());
  return {std::make_shared<Program>(std::move(flow_), speeds),
          std::move(constants_),
          std::move(new_buffers_),
          ReplyTemplate(std::move(response), deliveries_),
          result_bytes_,
          delivered_bytes_,
          template_bytes,
          /*reusable=*/payloads_seen_.empty()};
}

absl::Status Decoder::CheckInterrupt() {
  constexpr int64_t kMatricesBetweenChecks = 1024;
  return ++matrices_ % kMatricesBetweenChecks == 0 ? interrupt_() : absl::OkStatus();
}

absl::Status Decoder::CheckName(const std::string& name, const Field& field) const {
  constexpr size_t kLongestName = 255;
  if (name.size() > kLongestName)
    return Invalid(field, "has ", name.size(), " bytes; the limit is ", kLongestName);
  if (!names_.contains(name)) return absl::OkStatus();
  return Invalid(field, "is ", Quoted(name), ", which an earlier ",
                 names_.at(name).op_index < 0 ? "input" : "result", " already has");
}

int Decoder::IndexOf(const v1::BufferRef& ref) const {
  const auto [text, is_name] = KeyOf(ref);
  const auto found = buffer_of_.find(std::pair(text, is_name));
  return found != buffer_of_.end() ? found->second : Mention::kMissing;
}

bool Decoder::IsDescribed(const v1::BufferRef& ref) const {
  const int index = IndexOf(ref);
  return index != Mention::kMissing && arguments_.buffers()[index].spec().description &&
         ref.offset() == 0;
}

absl::StatusOr<Decoder::Resident> Decoder::FindBuffer(const v1::BufferRef& ref, const Field& field,
                                                      bool to_write) {
  const int index = IndexOf(ref);
  if (index == Mention::kMissing) return About(field, store_.WhyMissing(tenant_, KeyOf(ref)));
  const BufferStore::Use& buffer = arguments_.buffers()[index];
  if (to_write && buffer.sealed()) return About(field, store_.WhySealed(buffer));
  const Memory& memory = *buffer.memory();
  int& slot = slot_of_buffer_[index];
  if (slot == Slot::kNone) {
    slot = flow_
               .Add({}, {.bytes = memory.bytes(),
                         .buffer = index,
                         .on_host = memory.on_host(),
                         .frozen = buffer.sealed()})
               .slot;
  }
  return Resident{slot, index, memory.bytes(), &buffer.spec()};
}

absl::Status Decoder::CheckBounds(const v1::BufferRef& ref, int64_t bytes, const Resident& buffer,
                                  const Field& field) {
  const int64_t size = buffer.bytes;
  if (ref.offset() >= 0 && ref.offset() <= size && bytes <= size - ref.offset())
    return absl::OkStatus();
  return Error(Reason::kOutOfBounds, field, " needs ", bytes, " bytes from offset ", ref.offset(),
               ", but the buffer has ", size);
}

std::optional<Stored> Decoder::DescriptionAt(const v1::BufferRef& ref, const Resident& buffer) {
  const BufferSpec& spec = *buffer.spec;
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
  const auto& description = buffer.spec->description;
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

void Decoder::Emit(Op op) {
  MapViews(op, [](View view, Access) {
    view.type = StoredType(view.type);
    return view;
  });
  flow_.steps.push_back({std::move(op), op_index_});
}

void Decoder::NextItem() {
  ++item_;
  saw_numbers_ = false;
}

void Decoder::Note(const Operand& operand, const Field& field, Access access,
                   bool even_if_private) {
  for (const View* view : {&operand.elements, &operand.scales, &operand.multiplier}) {
    if (!*view || !(even_if_private || flow_.slots[view->slot].resident())) continue;
    touches_.push_back({*view, ops::Writes(access)});
    uses_.push_back({field, item_, access == Access::kReadInPlace});
  }
}

// Where a result is exactly an operand that allows it, only the write counts. An item's results
// come after its operands, and are few.
void Decoder::ExcuseInPlaceReads() {
  std::vector<size_t> later_writes;
  for (size_t i = touches_.size(); i-- > 0;) {
    if (!later_writes.empty() && uses_[later_writes[0]].item != uses_[i].item) later_writes.clear();
    auto same = [&](size_t write) { return SameElements(touches_[i].view, touches_[write].view); };
    if (uses_[i].may_be_in_place && std::ranges::any_of(later_writes, same))
      touches_[i].view.rows = 0;
    if (touches_[i].writes) later_writes.push_back(i);
  }
}

absl::Status Decoder::EndOp() {
  ExcuseInPlaceReads();
  const Overlap overlap = std::ranges::any_of(touches_, &Touch::writes)
                              ? FindOverlap(touches_, overlap_runs_left_)
                              : Overlap{};
  if (overlap.kind == Overlap::Kind::kUndecided) {
    return Error(Reason::kLimitExceeded, uses_[overlap.writer].field,
                 " interleaves with other matrices of its op in too many pieces to check in one "
                 "request; give them one leading dimension, or separate buffers");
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
  for (Op& step : closing_steps_) Emit(std::move(step));
  closing_steps_.clear();
  touches_.clear();
  uses_.clear();
  NextItem();
  ++op_index_;
  return absl::OkStatus();
}

}  // namespace gemmd::server
