// Each op, from its wire form to steps of the decoder's program.
//
// `field` is the path of the request, which is empty at the top. The response gets a description of
// every result now, and their contents when the program has run. The caller ends the op.
#pragma once

#include <absl/status/status.h>

#include "gemmd/v1/program.pb.h"
#include "server/decode/decoder.h"

namespace gemmd::server {

// A row for each field of the API's Op: its case, its name, and the types of its request and its
// result. A file in ops/ defines its Decode.
#define GEMMD_OPS(X)                                                                    \
  X(Gemm, gemm, GemmRequest, GemmResponse)                                              \
  X(GemmStridedBatched, gemm_strided_batched, GemmStridedBatchedRequest,                \
    GemmStridedBatchedResponse)                                                         \
  X(GemmArray, gemm_array, GemmArrayRequest, GemmArrayResponse)                         \
  X(GemmGrouped, gemm_grouped, GemmGroupedRequest, GemmGroupedResponse)                 \
  X(SwizzleScales, swizzle_scales, SwizzleScalesRequest, SwizzleScalesResponse)         \
  X(UnswizzleScales, unswizzle_scales, UnswizzleScalesRequest, UnswizzleScalesResponse) \
  X(BlockScalesToMxfp8, block_scales_to_mxfp8, BlockScalesToMxfp8Request,               \
    BlockScalesToMxfp8Response)                                                         \
  X(Convert, convert, ConvertOp, MatrixResult)                                          \
  X(Quantize, quantize, QuantizeOp, QuantizeResult)                                     \
  X(Dequantize, dequantize, DequantizeOp, MatrixResult)                                 \
  X(Elementwise, elementwise, ElementwiseOp, MatrixResult)                              \
  X(AddRmsNorm, add_rms_norm, AddRmsNormOp, AddRmsNormResult)                           \
  X(TopK, top_k, TopKOp, TopKResult)                                                    \
  X(Reduce, reduce, ReduceOp, MatrixResult)                                             \
  X(Normalize, normalize, NormalizeOp, MatrixResult)                                    \
  X(Gather, gather, GatherOp, MatrixResult)                                             \
  X(Scatter, scatter, ScatterOp, MatrixResult)                                          \
  X(Concatenate, concatenate, ConcatenateOp, MatrixResult)                              \
  X(Attention, attention, AttentionOp, MatrixResult)

#define GEMMD_DECLARE(Kind, name, Request, Response) \
  absl::Status Decode(Decoder&, const v1::Request&, const Field&, v1::Response&);
GEMMD_OPS(GEMMD_DECLARE)
#undef GEMMD_DECLARE

absl::StatusOr<int64_t> Mxfp8ScalesSize(const v1::GetMxfp8ScalesSizeRequest& request,
                                        const Limits& limits);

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

// Emits the steps that quantize `rows` into a temporary with the recipe and type of `like`, whose
// scales stay in their rows.
Operand QuantizeRowsLike(Decoder& decoder, const Operand& like, const View& rows);

// For an op whose kernels follow any strides, and that tells booleans from numbers.
inline constexpr Defaults kAsItIs = {.any_strides = true, .booleans = true};

inline absl::Status CheckWideFloat(DataType type, const Field& matrix) {
  if (IsWideFloat(type)) return absl::OkStatus();
  return Invalid(matrix / "type", "is ", NameOf(type), "; it must be f64, f32, f16 or bf16");
}

inline absl::Status Required(bool present, const Field& field) {
  return present ? absl::OkStatus() : Invalid(field, "is unset; it is required");
}

// A result of `view`'s shape, row-major by default.
inline Layout ShapeOf(const Layout& view, DataType type) {
  return {type, view.batch, view.rows, view.cols};
}

// An op's steps run over one axis. This transposes its matrices, and back, if it names the other.
struct AxisTurn {
  bool transposes = false;

  static absl::StatusOr<AxisTurn> To(Axis own, int axis, const Field& op) {
    ABSL_ASSIGN_OR_RETURN(const auto named, EnumIn<Axis>(axis, 1, v1::Axis_MAX, op / "axis"));
    return AxisTurn{named != own};
  }
  template <typename Matrix>
  Matrix operator()(const Matrix& matrix) const {
    return transposes ? Transposed(matrix) : matrix;
  }
  Layout Shape(const Layout& turned) const { return ShapeOf((*this)(turned), turned.type); }
};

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
