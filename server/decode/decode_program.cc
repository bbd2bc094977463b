// Whole programs, and the reads and writes of buffers, which are programs without ops.
#include "server/decode/decode_ops.h"

namespace gemmd::server {
namespace {

template <typename Request, typename Response>
absl::Status DecodeNested(Decoder& decoder, const Request& request, const Field& field,
                          Response* response) {
  if constexpr (requires { request.has_options(); }) {
    if (request.has_options())
      return Invalid(field / "options", "is set on an op; it belongs to the program");
  }
  return Decode(decoder, request, field, *response);
}

absl::Status DecodeOp(Decoder& d, const v1::Op& op, const Field& field, v1::OpResult& r) {
  switch (op.kind_case()) {
    case v1::Op::kGemm:
      return DecodeNested(d, op.gemm(), field / "gemm", r.mutable_gemm());
    case v1::Op::kGemmStridedBatched:
      return DecodeNested(d, op.gemm_strided_batched(), field / "gemm_strided_batched",
                          r.mutable_gemm_strided_batched());
    case v1::Op::kGemmArray:
      return DecodeNested(d, op.gemm_array(), field / "gemm_array", r.mutable_gemm_array());
    case v1::Op::kGemmGrouped:
      return DecodeNested(d, op.gemm_grouped(), field / "gemm_grouped", r.mutable_gemm_grouped());
    case v1::Op::kSwizzleScales:
      return DecodeNested(d, op.swizzle_scales(), field / "swizzle_scales",
                          r.mutable_swizzle_scales());
    case v1::Op::kUnswizzleScales:
      return DecodeNested(d, op.unswizzle_scales(), field / "unswizzle_scales",
                          r.mutable_unswizzle_scales());
    case v1::Op::kBlockScalesToMxfp8:
      return DecodeNested(d, op.block_scales_to_mxfp8(), field / "block_scales_to_mxfp8",
                          r.mutable_block_scales_to_mxfp8());
    case v1::Op::kConvert:
      return DecodeNested(d, op.convert(), field / "convert", r.mutable_convert());
    case v1::Op::kQuantize:
      return DecodeNested(d, op.quantize(), field / "quantize", r.mutable_quantize());
    case v1::Op::kDequantize:
      return DecodeNested(d, op.dequantize(), field / "dequantize", r.mutable_dequantize());
    case v1::Op::kElementwise:
      return DecodeNested(d, op.elementwise(), field / "elementwise", r.mutable_elementwise());
    case v1::Op::kAddRmsNorm:
      return DecodeNested(d, op.add_rms_norm(), field / "add_rms_norm", r.mutable_add_rms_norm());
    case v1::Op::kTopK:
      return DecodeNested(d, op.top_k(), field / "top_k", r.mutable_top_k());
    case v1::Op::KIND_NOT_SET:
      break;
  }
  return Invalid(field, "has no kind that this server knows; set one, such as gemm");
}

// Narrows the slot of a whole buffer to `bytes` bytes at the reference's offset.
absl::StatusOr<int> ChunkSlot(Decoder& decoder, const v1::BufferRef& ref,
                              std::optional<int64_t> bytes, const Field& field, bool to_write) {
  ABSL_ASSIGN_OR_RETURN(const Decoder::Resident buffer, decoder.FindBuffer(ref, field, to_write));
  ABSL_RETURN_IF_ERROR(Decoder::CheckBounds(ref, bytes.value_or(0), buffer, field));
  Slot& slot = decoder.program().slots[buffer.slot];
  slot.base = ref.offset();
  slot.bytes = bytes.value_or(slot.bytes - slot.base);
  return buffer.slot;
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::ExecuteRequest& request, const Field& field,
                    v1::ExecuteResponse& response) {
  if (request.ops_size() > decoder.limits().max_ops) {
    return Error(Reason::kLimitExceeded, field / "ops", " has ", request.ops_size(),
                 " entries, but a program may have ", decoder.limits().max_ops,
                 " (max_ops); split it");
  }
  for (int i = 0; i < request.ops_size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        DecodeOp(decoder, request.ops(i), (field / "ops")[i], *response.add_results()));
    ABSL_RETURN_IF_ERROR(decoder.EndOp());
  }
  return absl::OkStatus();
}

absl::Status Decode(Decoder& decoder, const v1::WriteBufferRequest& request, const Field& field,
                    v1::WriteBufferResponse&) {
  ABSL_ASSIGN_OR_RETURN(const int index, ChunkSlot(decoder, request.buffer(), request.data().size(),
                                                   field / "buffer", true));
  Slot& slot = decoder.program().slots[index];
  slot.upload = true;
  slot.contents = request.data();
  return absl::OkStatus();
}

absl::Status Decode(Decoder& decoder, const v1::ReadBufferRequest& request, const Field& field,
                    v1::ReadBufferResponse& response) {
  if (request.bytes() < 0)
    return Invalid(field / "bytes", "is ", request.bytes(), "; it cannot be negative");
  const auto bytes = request.has_bytes() ? std::optional(request.bytes()) : std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const int index,
                        ChunkSlot(decoder, request.buffer(), bytes, field / "buffer", false));
  Slot& slot = decoder.program().slots[index];
  slot.reply = true;
  decoder.decoded().result_bytes = decoder.decoded().delivered_bytes = slot.bytes;
  decoder.decoded().deliveries.push_back(
      {index, [&response](const absl::Cord& data) { response.set_data(data); }});
  return absl::OkStatus();
}

}  // namespace gemmd::server
