#include "server/decode/reply_template.h"

#include <cstring>

#include <absl/container/flat_hash_map.h>

#include "gemmd/v1/buffer.pb.h"
#include "server/decode/numbers_wire.h"

namespace gemmd::server {
namespace {

// Calls `visit(part, ordinal)` for the message and everything in it.
void ForEachMessage(const Message& message,
                    absl::FunctionRef<void(const Message&, int64_t)> visit) {
  int64_t ordinal = 0;
  visit(message, ordinal);
  ForEachNested(message, [&](const Message& part, const Message&) { visit(part, ++ordinal); });
}

void SetCount(Message& part, int field, absl::Cord result) {
  int64_t count = 0;
  std::memcpy(&count, result.Flatten().data(), sizeof(count));
  part.GetReflection()->SetInt64(&part, part.GetDescriptor()->FindFieldByNumber(field), count);
}

}  // namespace

ReplyTemplate::ReplyTemplate(std::unique_ptr<Message> response,
                             std::span<const Delivery> deliveries)
    : response_(std::move(response)) {
  absl::flat_hash_map<const Message*, const Delivery*> by_part;
  for (const Delivery& delivery : deliveries) {
    by_part.emplace(delivery.part, &delivery);
    only_bytes_ &= delivery.kind == Delivery::Kind::kBytes;
  }
  ForEachMessage(*response_, [&](const Message& part, int64_t ordinal) {
    if (const auto found = by_part.find(&part); found != by_part.end()) {
      places_.push_back({ordinal, *found->second});
    }
  });
}

void ReplyTemplate::Fill(Message& response, Bindings& bindings,
                         absl::FunctionRef<std::string_view(int)> id_of) const {
  response.MergeFrom(*response_);
  auto place = places_.begin();
  ForEachMessage(response, [&](const Message& part, int64_t ordinal) {
    if (place == places_.end() || place->ordinal != ordinal) return;
    const Delivery& delivery = place++->delivery;
    auto result = [&] { return std::move(bindings.results[delivery.index]); };
    const auto* matrix = As<v1::Matrix>(part);
    switch (delivery.kind) {
      case Delivery::Kind::kBytes:
        return matrix != nullptr ? Writable(*matrix).set_data(result())
                                 : Writable(*As<v1::ReadBufferResponse>(part)).set_data(result());
      case Delivery::Kind::kNumbers:
        return DecodeNumbers(result(), Writable(*matrix));
      case Delivery::Kind::kCount:
        return SetCount(Writable(part), delivery.field, result());
      case Delivery::Kind::kBufferId:
        return Writable(*As<v1::BufferRef>(part)).set_id(id_of(delivery.index));
    }
  });
}

}  // namespace gemmd::server
