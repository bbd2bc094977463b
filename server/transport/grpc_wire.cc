#include "server/transport/grpc_wire.h"

#include <algorithm>

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpc/event_engine/event_engine.h>
#include <grpcpp/impl/proto_utils.h>
#include <grpcpp/impl/server_callback_handlers.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "common/wire/attendant.h"
#include "common/wire/error_details.h"
#include "server/base/errors.h"

namespace gemmd::server {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;
using Wire = google::protobuf::internal::WireFormatLite;

// Room for the programs of a stream's message, each of which has limits of its own.
constexpr int64_t kSpareEntries = 1 << 18;
// At the default limits, enough for a list of products that use every field.
constexpr int64_t kPartsPerEntry = 16;
// A larger message may keep its thread for over a millisecond.
constexpr size_t kQuickMessageBytes = 256 << 10;
// A tag and a length.
constexpr int64_t kLeastPartBytes = 2;

// Counts what parsing a message would allocate.
class ParseBudget {
 public:
  explicit ParseBudget(int64_t most_entries)
      : entries_left_(most_entries), parts_left_(kPartsPerEntry * most_entries) {}

  bool exceeded() const { return entries_left_ < 0 || parts_left_ < 0; }

  // Reads up to the limit of `input`. False if it stops early, also for malformed bytes.
  bool Count(CodedInputStream& input, const Descriptor& type) {
    for (uint32_t tag = 0; (tag = input.ReadTag()) != 0;) {
      const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
      const Wire::WireType wire_type = Wire::GetTagWireType(tag);
      const bool delimited = wire_type == Wire::WIRETYPE_LENGTH_DELIMITED;
      // Protobuf keeps a field that it does not know, or that has the wrong wire type.
      const bool known =
          field != nullptr &&
          (wire_type == Wire::WireTypeForFieldType(static_cast<Wire::FieldType>(field->type())) ||
           (delimited && field->is_packable()));
      const Descriptor* nested = known ? field->message_type() : nullptr;
      entries_left_ -= known && field->is_repeated() && !field->is_packable();
      parts_left_ -= !known || nested != nullptr;
      if (exceeded() || wire_type == Wire::WIRETYPE_START_GROUP) return false;
      if (!(nested != nullptr ? CountNested(input, *nested) : Wire::SkipField(&input, tag))) {
        return false;
      }
    }
    return input.ConsumedEntireMessage();
  }

 private:
  bool CountNested(CodedInputStream& input, const Descriptor& type) {
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length)) return false;
    const auto [limit, depth_left] = input.IncrementRecursionDepthAndPushLimit(length);
    return depth_left >= 0 && Count(input, type) && input.DecrementRecursionDepthAndPopLimit(limit);
  }

  int64_t entries_left_;  // Of repeated messages and strings.
  int64_t parts_left_;    // Messages and unknown fields.
};

absl::Status Malformed(const google::protobuf::Message& request) {
  return Error(Reason::kInvalidField, "the request is not a well-formed ", request.GetTypeName());
}

}  // namespace

absl::Status Parse(const grpc::ByteBuffer& bytes, const Limits& limits,
                   google::protobuf::Message& request) {
  if (bytes.Length() > kQuickMessageBytes) wire::Attendant::StepAside();
  // A reader wants a mutable buffer, and changes nothing in it.
  auto* source = const_cast<grpc::ByteBuffer*>(&bytes);
  const int64_t most_entries = std::min(limits.max_list_entries, limits.max_message_bytes) +
                               std::min(limits.max_ops, limits.max_message_bytes) + kSpareEntries;
  if (static_cast<int64_t>(bytes.Length()) > kLeastPartBytes * most_entries) {
    grpc::ProtoBufferReader reader(source);
    CodedInputStream input(&reader);
    ParseBudget budget(most_entries);
    if (!budget.Count(input, *request.GetDescriptor())) {
      if (!budget.exceeded()) return Malformed(request);
      return Error(Reason::kLimitExceeded, "the message has far more entries than the ",
                   limits.max_list_entries, " (max_list_entries) and ", limits.max_ops,
                   " (max_ops) that a request may have; split it");
    }
  }
  grpc::ProtoBufferReader reader(source);
  if (!reader.status().ok() || !request.ParseFromZeroCopyStream(&reader)) return Malformed(request);
  return absl::OkStatus();
}

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  const std::optional<absl::Duration> delay = RetryDelayOf(status);
  return wire::StatusWithReason(
      static_cast<grpc::StatusCode>(status.code()), std::string(status.message()),
      static_cast<v1::ErrorReason>(ReasonOf(status)),
      delay ? std::optional(absl::ToChronoNanoseconds(*delay)) : std::nullopt);
}

grpc::Status Serialize(const google::protobuf::Message& response, grpc::ByteBuffer& bytes) {
  bool owned = false;
  return grpc::SerializationTraits<google::protobuf::Message>::Serialize(response, &bytes, &owned);
}

void Send(bool one_of_many, absl::AnyInvocable<void()> send) {
  if (!one_of_many) return send();
  grpc_event_engine::experimental::GetDefaultEventEngine()->Run(std::move(send));
}

grpc::internal::MethodHandler* NewUnaryHandler(
    std::function<grpc::ServerUnaryReactor*(grpc::CallbackServerContext*, const grpc::ByteBuffer*,
                                            grpc::ByteBuffer*)>
        handle) {
  return new grpc::internal::CallbackUnaryHandler<grpc::ByteBuffer, grpc::ByteBuffer>(
      std::move(handle));
}

grpc::internal::MethodHandler* NewStreamHandler(
    std::function<ProgramReactor*(grpc::CallbackServerContext*)> open) {
  return new grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, v1::ExecuteStreamResponse>(
      std::move(open));
}

}  // namespace gemmd::server
