// Each request and op, from its wire form to steps of the decoder's program.
//
// `field` is the path of the request, which is empty at the top. The response gets a description of
// every result now, and their contents when the program has run. The caller ends the op.
#pragma once

#include <absl/status/status.h>

#include "gemmd/v1/buffer.pb.h"
#include "gemmd/v1/program.pb.h"
#include "server/decode/decoder.h"

namespace gemmd::server {

// decode_gemm.cc
absl::Status Decode(Decoder&, const v1::GemmRequest&, const Field&, v1::GemmResponse&);
absl::Status Decode(Decoder&, const v1::GemmStridedBatchedRequest&, const Field&,
                    v1::GemmStridedBatchedResponse&);
absl::Status Decode(Decoder&, const v1::GemmArrayRequest&, const Field&, v1::GemmArrayResponse&);

// decode_grouped.cc
absl::Status Decode(Decoder&, const v1::GemmGroupedRequest&, const Field&,
                    v1::GemmGroupedResponse&);

// decode_swizzle.cc
absl::Status Decode(Decoder&, const v1::SwizzleScalesRequest&, const Field&,
                    v1::SwizzleScalesResponse&);
absl::Status Decode(Decoder&, const v1::UnswizzleScalesRequest&, const Field&,
                    v1::UnswizzleScalesResponse&);
absl::Status Decode(Decoder&, const v1::BlockScalesToMxfp8Request&, const Field&,
                    v1::BlockScalesToMxfp8Response&);
absl::StatusOr<int64_t> Mxfp8ScalesSize(const v1::GetMxfp8ScalesSizeRequest& request,
                                        const Limits& limits);

// decode_quantize.cc
absl::Status Decode(Decoder&, const v1::QuantizeOp&, const Field&, v1::QuantizeResult&);
absl::Status Decode(Decoder&, const v1::DequantizeOp&, const Field&, v1::MatrixResult&);

// The fields with which an op asks for a quantized result, and where to describe it.
struct QuantizedOutput {
  const v1::Quantization& quantization;
  Field quantization_field;
  Field field;  // The message that has `output` and `amax`.
  const v1::Output& output;
  v1::Matrix& reply;
  const v1::Output* amax;  // Optional, with `amax_reply`.
  v1::Matrix* amax_reply;
};
// Appends the ops that quantize `input` to `ops`.
absl::Status DecodeQuantization(Decoder& decoder, const View& input, const QuantizedOutput& wanted,
                                std::vector<Op>& ops);

// decode_matrix_ops.cc
absl::Status Decode(Decoder&, const v1::ConvertOp&, const Field&, v1::MatrixResult&);
absl::Status Decode(Decoder&, const v1::ElementwiseOp&, const Field&, v1::MatrixResult&);
absl::Status Decode(Decoder&, const v1::AddRmsNormOp&, const Field&, v1::AddRmsNormResult&);
absl::Status Decode(Decoder&, const v1::TopKOp&, const Field&, v1::TopKResult&);

// decode_program.cc
absl::Status Decode(Decoder&, const v1::ExecuteRequest&, const Field&, v1::ExecuteResponse&);
absl::Status Decode(Decoder&, const v1::WriteBufferRequest&, const Field&,
                    v1::WriteBufferResponse&);
absl::Status Decode(Decoder&, const v1::ReadBufferRequest&, const Field&, v1::ReadBufferResponse&);

struct Turn {
  bool transpose = false;
  bool conjugate = false;
};
inline absl::StatusOr<Turn> ReadTranspose(int transpose, const Field& field) {
  ABSL_RETURN_IF_ERROR(EnumIn<int>(transpose, 0, v1::Transpose_MAX, field).status());
  return Turn{
      transpose == v1::TRANSPOSE_TRANSPOSE || transpose == v1::TRANSPOSE_CONJUGATE_TRANSPOSE,
      transpose == v1::TRANSPOSE_CONJUGATE || transpose == v1::TRANSPOSE_CONJUGATE_TRANSPOSE};
}

}  // namespace gemmd::server
