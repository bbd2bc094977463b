#include "server/decode/decode_program.h"

#include "gemmd/v1/buffer.pb.h"
#include "server/decode/decode_ops.h"
#include "server/decode/inputs.h"

namespace gemmd::server {
namespace {

template <typename Request, typename Response>
absl::Status DecodeNested(Decoder& decoder, const Request& request, const Field& field,
                          Response& response) {
  if constexpr (requires { request.has_options(); }) {
    if (request.has_options())
      return Invalid(field / "options", "is set on an op; it belongs to the program");
  }
  ABSL_RETURN_IF_ERROR(Decode(decoder, request, field, response));
  return decoder.EndOp();
}

absl::Status DecodeOp(Decoder& decoder, const v1::Op& op, const Field& field,
                      v1::OpResult& result) {
  switch (op.kind_case()) {
#define GEMMD_CASE(Kind, name, Request, Response) \
  case v1::Op::k##Kind:                           \
    return DecodeNested(decoder, op.name(), field / #name, *result.mutable_##name());
    GEMMD_OPS(GEMMD_CASE)
#undef GEMMD_CASE
    case v1::Op::KIND_NOT_SET:
      break;
  }
  return Invalid(field, "has no kind that this server knows; set one, such as gemm");
}

absl::Status CheckOpCount(int ops, const Limits& limits) {
  if (ops <= limits.max_ops) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, "ops has ", ops, " entries, but a program may have ",
               limits.max_ops, " (max_ops); split it");
}

absl::Status DecodeWhole(Decoder& decoder, const v1::ExecuteRequest& request,
                         v1::ExecuteResponse& response) {
  ABSL_RETURN_IF_ERROR(CheckOpCount(request.ops_size(), decoder.limits()));
  for (int i = 0; i < request.ops_size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        DecodeOp(decoder, request.ops(i), (Field() / "ops")[i], *response.add_results()));
  }
  return absl::OkStatus();
}

constexpr int64_t kToTheEnd = -1;

// Reads and writes of buffers are programs without ops. This narrows the slot of a whole buffer to
// `bytes` bytes at the reference's offset.
absl::StatusOr<int> ChunkSlot(Decoder& decoder, const v1::BufferRef& ref, int64_t bytes,
                              bool to_write) {
  const Field field = Field() / "buffer";
  ABSL_ASSIGN_OR_RETURN(const Decoder::Resident buffer, decoder.FindBuffer(ref, field, to_write));
  ABSL_RETURN_IF_ERROR(Decoder::CheckBounds(ref, std::max<int64_t>(bytes, 0), buffer, field));
  Slot& slot = decoder.flow().slots[buffer.slot];
  slot.base = ref.offset();
  slot.bytes = bytes == kToTheEnd ? slot.bytes - slot.base : bytes;
  return buffer.slot;
}

absl::Status DecodeWhole(Decoder& decoder, const v1::WriteBufferRequest& request,
                         v1::WriteBufferResponse&) {
  ABSL_ASSIGN_OR_RETURN(const int slot, ChunkSlot(decoder, request.buffer(), request.data().size(),
                                                  /*to_write=*/true));
  decoder.flow().slots[slot].input = decoder.AddConstant(request.data());
  return absl::OkStatus();
}

absl::Status DecodeWhole(Decoder& decoder, const v1::ReadBufferRequest& request,
                         v1::ReadBufferResponse& response) {
  if (request.bytes() < 0)
    return Invalid(Field() / "bytes", "is ", request.bytes(), "; it cannot be negative");
  const int64_t bytes = request.has_bytes() ? request.bytes() : kToTheEnd;
  ABSL_ASSIGN_OR_RETURN(const int index,
                        ChunkSlot(decoder, request.buffer(), bytes, /*to_write=*/false));
  Slot& slot = decoder.flow().slots[index];
  slot.result = decoder.flow().results++;
  decoder.Deliver({&response, Delivery::Kind::kBytes, slot.result}, slot.bytes, slot.bytes);
  return absl::OkStatus();
}

// An op that is an RPC of its own.
template <typename Request, typename Response>
absl::Status DecodeWhole(Decoder& decoder, const Request& request, Response& response) {
  ABSL_RETURN_IF_ERROR(Decode(decoder, request, {}, response));
  return decoder.EndOp();
}

}  // namespace

absl::Status DecodeRequest(Decoder& decoder, const Message& request, Message& response) {
#define GEMMD_TRY(Kind, name, Request, Response)    \
  if (const auto* typed = As<v1::Request>(request)) \
    return DecodeWhole(decoder, *typed, google::protobuf::DownCastMessage<v1::Response>(response));
  GEMMD_OPS(GEMMD_TRY)
  GEMMD_TRY(, , ExecuteRequest, ExecuteResponse)
  GEMMD_TRY(, , WriteBufferRequest, WriteBufferResponse)
  GEMMD_TRY(, , ReadBufferRequest, ReadBufferResponse)
#undef GEMMD_TRY
  return absl::UnimplementedError(absl::StrCat("no decoder takes a ", request.GetTypeName()));
}

absl::StatusOr<std::vector<int>> DecodePrepared(Decoder& decoder,
                                                const v1::PrepareProgramRequest& definition,
                                                const v1::RunProgramRequest* call,
                                                v1::ExecuteResponse& response) {
  ABSL_RETURN_IF_ERROR(CheckOpCount(definition.ops_size(), decoder.limits()));
  ABSL_RETURN_IF_ERROR(DecodeInputs(decoder, definition, call));
  std::vector<int> returning;
  for (int i = 0; i < definition.ops_size(); ++i) {
    const Decoder::Mark mark = decoder.mark();
    ABSL_RETURN_IF_ERROR(
        DecodeOp(decoder, definition.ops(i), (Field() / "ops")[i], *response.add_results()));
    if (decoder.ReturnsAnythingSince(mark)) {
      returning.push_back(i);
    } else {
      decoder.DropDeliveriesSince(mark);
      response.mutable_results()->RemoveLast();
    }
  }
  return returning;
}

}  // namespace gemmd::server
