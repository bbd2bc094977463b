#include "server/decode/arguments.h"

#include <algorithm>

#include <absl/container/flat_hash_map.h>

#include "gemmd/v1/buffer.pb.h"
#include "server/base/key_writer.h"

namespace gemmd::server {
namespace {

constexpr size_t kLargestKeyedRequest = 1 << 20;

void AppendView(std::string& key, const View& v) {
  AppendToKey(key, static_cast<bool>(v));
  if (!v) return;
  AppendToKey(key, v.type, v.batch, v.rows, v.cols, v.batch_stride, v.row_stride, v.col_stride,
              v.offset);
}

void AppendNesting(std::string& key, const NestedStorage& nested) {
  const auto [bits, base, shift] = nested.layout.swizzle;
  AppendToKey(key, nested.kind, nested.rows, nested.cols, bits, base, shift);
  for (const NestedAxis* axis : {&nested.layout.rows, &nested.layout.cols}) {
    AppendToKey(key, axis->count);
    for (const auto [extent, stride] : axis->modes) AppendToKey(key, extent, stride);
  }
}

// All that the decoder may know about a buffer.
void AppendBuffer(std::string& key, const BufferStore::Use& buffer) {
  const BufferSpec& spec = buffer.spec();
  AppendToKey(key, buffer.memory()->bytes(), buffer.memory()->on_host(), buffer.sealed(),
              spec.description.has_value(), spec.packing != nullptr);
  if (const auto& matrix = spec.description) {
    AppendToKey(key, ops::SettingsOf(*matrix));
    for (const View* view : {&matrix->elements, &matrix->scales, &matrix->multiplier}) {
      AppendView(key, *view);
    }
  }
  if (spec.packing) AppendNesting(key, *spec.packing);
}

std::string& KeyText(const v1::BufferRef& ref) {
  return ref.has_name() ? *Writable(ref).mutable_name() : *Writable(ref).mutable_id();
}

}  // namespace

BufferKey KeyOf(const v1::BufferRef& ref) {
  return ref.has_name() ? BufferKey{ref.name(), /*is_name=*/true} : BufferKey{ref.id()};
}

Arguments::Arguments(const Message& request) {
  ForEachNested(request, [&](const Message& part, const Message& holder) {
    if (const auto* matrix = As<v1::Matrix>(part)) {
      if (!matrix->data().empty()) payloads_.push_back(matrix);
    } else if (const auto* ref = As<v1::BufferRef>(part)) {
      mentions_.push_back({ref, As<v1::Output>(holder) || As<v1::WriteBufferRequest>(holder)});
    } else if (&holder == &request && options_ == nullptr) {
      options_ = As<v1::CallOptions>(part);
    }
  });
  own_mentions_ = mentions_.size();
}

void Arguments::Resolve(BufferStore& store, const Tenant& tenant, std::span<const Mention> more) {
  mentions_.insert(mentions_.end(), more.begin(), more.end());
  if (mentions_.empty()) return;
  Buffers found;
  found.reserve(mentions_.size());
  {
    const BufferStore::Snapshot snapshot(store);
    for (const Mention& mention : mentions_) {
      found.push_back(snapshot.Take(tenant, KeyOf(*mention.ref), mention.writes));
    }
  }
  absl::flat_hash_map<const Memory*, int> index_of;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!found[i]) continue;
    const auto [entry, is_new] = index_of.try_emplace(found[i].memory().get(), buffers_.size());
    mentions_[i].buffer = entry->second;
    if (is_new) buffers_.emplace_back();
    if (is_new || mentions_[i].writes) buffers_[entry->second] = std::move(found[i]);
  }
}

bool Arguments::AppendKey(Message& request, std::string& key) const {
  if (std::ranges::count(mentions_, Mention::kMissing, &Mention::buffer) > 0) return false;

  // A payload makes way for its size, and a name or id for nothing.
  absl::InlinedVector<absl::Cord, 4> payloads;
  for (const v1::Matrix* matrix : payloads_) {
    const size_t size = payloads.emplace_back(matrix->data()).size();
    Writable(*matrix).set_data(
        std::string_view(reinterpret_cast<const char*>(&size), sizeof(size)));
  }
  absl::InlinedVector<std::string, 4> texts(own_mentions_ + 1);
  auto swap_texts = [&] {
    for (size_t i = 0; i < own_mentions_; ++i) KeyText(*mentions_[i].ref).swap(texts[i]);
    if (options_ != nullptr) Writable(*options_).mutable_request_id()->swap(texts.back());
  };
  swap_texts();
  const size_t size = request.ByteSizeLong();
  AppendToKey(key, request.GetDescriptor(), size);
  const bool keyed = size <= kLargestKeyedRequest && request.AppendToString(&key);
  swap_texts();
  for (size_t i = 0; i < payloads.size(); ++i) Writable(*payloads_[i]).set_data(payloads[i]);
  if (!keyed) return false;

  for (const Mention& mention : mentions_) AppendToKey(key, mention.buffer);
  for (const BufferStore::Use& buffer : buffers_) AppendBuffer(key, buffer);
  return true;
}

}  // namespace gemmd::server
