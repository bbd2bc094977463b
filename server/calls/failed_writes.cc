#include "server/calls/failed_writes.h"

#include <algorithm>
#include <bit>

#include "server/decode/decoder.h"
#include "server/program/footprint.h"

namespace gemmd::server {
namespace {

// Past this, a buffer's older failures are remembered as one that covers them all.
constexpr size_t kFailuresKeptApart = 64;

// By reflection, so that no op can be forgotten here.
void FindOutputs(const google::protobuf::Message& message,
                 std::vector<const v1::BufferRef*>& refs) {
  if (const auto* output = google::protobuf::DynamicCastMessage<v1::Output>(&message)) {
    if (output->has_buffer()) refs.push_back(&output->buffer());
    return;
  }
  const auto& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr || field->message_type() == v1::Matrix::descriptor())
      continue;
    if (!field->is_repeated()) FindOutputs(reflection.GetMessage(message, field), refs);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      FindOutputs(reflection.GetRepeatedMessage(message, field, i), refs);
    }
  }
}

}  // namespace

std::vector<FailedWrites::Write> FailedWrites::Of(const Program& program) {
  absl::flat_hash_map<const Memory*, std::shared_ptr<const Memory>> owners;
  for (const Slot& slot : program.slots) {
    if (slot.memory) owners[slot.memory.get()] = slot.memory;
  }
  std::vector<Write> writes;
  for (const Extent& extent : FootprintOf(program)) {
    if (extent.writes) writes.push_back({owners[extent.memory], extent.begin, extent.end});
  }
  return writes;
}

std::vector<FailedWrites::Write> FailedWrites::Of(const v1::ExecuteRequest& request,
                                                  BufferStore& store, const Tenant& tenant) {
  std::vector<const v1::BufferRef*> refs;
  FindOutputs(request, refs);
  std::vector<Write> writes;
  const BufferStore::Snapshot snapshot(store);
  for (const v1::BufferRef* ref : refs) {
    const auto buffer = snapshot.Find(tenant, KeyOf(*ref));
    if (buffer.ok()) writes.push_back({buffer->memory, ref->offset(), buffer->memory->bytes()});
  }
  return writes;
}

void FailedWrites::Add(const std::vector<Write>& writes, uint64_t sequence, uint64_t failure) {
  for (const Write& write : writes) {
    if (std::has_single_bit(histories_.size())) {
      absl::erase_if(histories_, [](const auto& entry) { return entry.second.memory.expired(); });
    }
    History& history = histories_[write.memory.get()];
    if (history.memory.expired()) history = {write.memory};
    auto& failures = history.failures;
    failures.push_back({write.begin, write.end, sequence, failure});
    if (failures.size() <= kFailuresKeptApart) continue;
    const Failure& a = failures[0];
    Failure& b = failures[1];
    b = {std::min(a.begin, b.begin), std::max(a.end, b.end), std::min(a.sequence, b.sequence),
         b.number};
    failures.erase(failures.begin());
  }
}

bool FailedWrites::Blocks(const Program& program, uint64_t sequence, uint64_t failures_seen) const {
  if (histories_.empty()) return false;
  return std::ranges::any_of(FootprintOf(program), [&](const Extent& extent) {
    const auto history = histories_.find(extent.memory);
    return history != histories_.end() && !history->second.memory.expired() &&
           std::ranges::any_of(history->second.failures, [&](const Failure& failure) {
             return failure.sequence < sequence && failure.number >= failures_seen &&
                    failure.begin < extent.end && extent.begin < failure.end;
           });
  });
}

}  // namespace gemmd::server
