// Each op has a Put, which writes it into its message, and a Take, which reads its results.
#include "client/cpp/wire/ops.h"

#include <algorithm>
#include <type_traits>
#include <variant>

namespace gemmd::client {
namespace {

using Kind = Encoder::Kind;

// Products.

template <typename Op, typename Field>
void PutSettings(Encoder& to, const Op& op, Field& field) {
  if (op.alpha.index() != 0) to.Put(op.alpha, *field.mutable_alpha(), "alpha");
  if (op.beta.index() != 0) to.Put(op.beta, *field.mutable_beta(), "beta");
  field.set_transpose_a(As<v1::Transpose>(op.transpose_a));
  field.set_transpose_b(As<v1::Transpose>(op.transpose_b));
  field.set_activation(As<v1::Activation>(op.activation));
  field.set_precision(As<v1::Precision>(op.precision));
  if (op.quantization) to.Put(*op.quantization, *field.mutable_quantization());
}

template <typename Problem, typename Op, typename Field>
void PutProblem(Encoder& to, const Problem& problem, const Op& op, Field& field) {
  if (IsGiven(problem.a)) to.Put(problem.a, *field.mutable_a(), "a");
  if (IsGiven(problem.b)) to.Put(problem.b, *field.mutable_b(), "b");
  if (IsGiven(problem.c)) to.Put(problem.c, *field.mutable_c(), "c");
  if (IsGiven(problem.bias)) to.Put(problem.bias, *field.mutable_bias(), "bias");
  const Guess a = to.Size(problem.a).After(op.transpose_a);
  const Guess b = to.Size(problem.b).After(op.transpose_b);
  const int bits = std::max({a.bits, b.bits, to.Size(problem.c).bits});
  const Guess d = {std::max(a.batch, b.batch), a.rows, b.cols, bits > 8 ? bits : 32};
  to.Put(problem.output, *field.mutable_output(), d);
  if (problem.pre_activation) to.Put(*problem.pre_activation, *field.mutable_pre_activation(), d);
  if (problem.amax) to.Put(*problem.amax, *field.mutable_amax(), {});
}

template <typename Response>
GemmResult TakeProduct(Decoder& from, const Response& product) {
  return {from.Take(product.d()),
          from.TakeIf(product.has_pre_activation(), product.pre_activation()),
          from.TakeIf(product.has_amax(), product.amax())};
}

void Put(Encoder& to, const Gemm& op, v1::Op& field) {
  const auto is_batch = [&](const Matrix& matrix) { return to.Size(matrix).batch != 1; };
  if (!op.batch_count && !is_batch(op.a) && !is_batch(op.b) && !is_batch(op.c)) {
    PutSettings(to, op, *field.mutable_gemm());
    return PutProblem(to, op, op, *field.mutable_gemm());
  }
  v1::GemmStridedBatchedRequest& batched = *field.mutable_gemm_strided_batched();
  if (op.batch_count) batched.set_batch_count(*op.batch_count);
  PutSettings(to, op, batched);
  to.batch_count = op.batch_count;
  PutProblem(to, op, op, batched);
  to.batch_count.reset();
}
GemmResult Take(Decoder& from, const Gemm& /*op*/, const v1::OpResult& field) {
  if (field.has_gemm()) return TakeProduct(from, field.gemm());
  return TakeProduct(from, field.gemm_strided_batched());
}

void Put(Encoder& to, const GemmArray& op, v1::Op& field) {
  v1::GemmArrayRequest& array = *field.mutable_gemm_array();
  PutSettings(to, op, array);
  for (const GemmProblem& problem : op.problems) PutProblem(to, problem, op, *array.add_problems());
}
GemmArrayResult Take(Decoder& from, const GemmArray& op, const v1::OpResult& field) {
  GemmArrayResult array;
  array.results.reserve(op.problems.size());
  for (const v1::GemmResponse& one : field.gemm_array().results()) {
    array.results.push_back(TakeProduct(from, one));
  }
  return array;
}

void Put(Encoder& to, const GemmGrouped& op, v1::Op& field) {
  v1::GemmGroupedRequest& grouped = *field.mutable_gemm_grouped();
  grouped.set_transpose_a(As<v1::Transpose>(op.transpose_a));
  grouped.set_transpose_b(As<v1::Transpose>(op.transpose_b));
  if (IsGiven(op.a)) to.Put(op.a, *grouped.mutable_a(), "a");
  if (IsGiven(op.b)) to.Put(op.b, *grouped.mutable_b(), "b");
  for (const Matrix& b : op.b_list) to.Put(b, *grouped.add_b_list(), "b_list");
  Guess a = to.Size(op.a).After(op.transpose_a);
  if (const auto* sizes = std::get_if<Matrix>(&op.grouping)) {
    if (IsGiven(*sizes)) to.Put(*sizes, *grouped.mutable_group_sizes(), "group_sizes");
  } else {
    const auto& [ids, weights] = std::get<Routing>(op.grouping);
    v1::Routing& routing = *grouped.mutable_routing();
    if (IsGiven(ids)) to.Put(ids, *routing.mutable_expert_ids(), "expert_ids");
    if (IsGiven(weights)) to.Put(weights, *routing.mutable_weights(), "weights");
    a.rows = to.Size(ids).rows * (IsGiven(weights) ? 1 : to.Size(ids).cols);
  }
  const Guess b = to.Size(op.b_list.empty() ? op.b : op.b_list.front()).After(op.transpose_b);
  const int bits = std::max(a.bits, b.bits);
  to.Put(op.output, *grouped.mutable_output(), {1, a.rows, b.cols, bits > 8 ? bits : 32});
}
GemmGroupedResult Take(Decoder& from, const GemmGrouped& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.gemm_grouped().d())};
}

// Scale layouts.

template <typename Array, typename Field>
void PutScaleArray(Encoder& to, const Array& array, Field& field, Kind kind, int64_t count) {
  field.set_rows(array.rows);
  field.set_cols(array.cols);
  to.Put(array.scales, *field.mutable_scales(), "scales", kind);
  // A result has about one byte for each block of 32 elements.
  const double blocks = static_cast<double>(array.cols) / 32;
  to.Put(array.output, *field.mutable_output(),
         {static_cast<double>(count), static_cast<double>(array.rows), blocks, 8});
}

template <typename Op, typename Field>
void PutScaleOp(Encoder& to, const Op& op, Field& field) {
  field.set_recipe(As<v1::Recipe>(op.recipe));
  for (const ScaleTensor& tensor : op.tensors) {
    PutScaleArray(to, tensor, *field.add_tensors(), Kind::kScales, 1);
  }
  if (!op.group) return;
  const ScaleGroup& group = *op.group;
  to.scale_type = ScaleTypeOf(op.recipe);
  v1::ScaleGroup& members = *field.mutable_group();
  members.set_count(group.count);
  members.set_packing(As<v1::GroupPacking>(group.packing));
  if (group.member_rows) {
    to.Put(group.member_rows, *members.mutable_member_rows(), "member_rows", Kind::kMustInline);
  }
  if (group.member_cols) {
    to.Put(group.member_cols, *members.mutable_member_cols(), "member_cols", Kind::kMustInline);
  }
  PutScaleArray(to, group, members, Kind::kGroup,
                group.member_rows || group.member_cols ? 1 : group.count);
}

template <typename Response>
std::vector<Scales> TakeScales(Decoder& from, const Response& response) {
  std::vector<Scales> all;
  all.reserve(response.scales_size());
  for (const v1::Scales& scales : response.scales()) all.push_back(from.Take(scales));
  return all;
}

void Put(Encoder& to, const SwizzleScales& op, v1::Op& field) {
  v1::SwizzleScalesRequest& swizzle = *field.mutable_swizzle_scales();
  swizzle.set_orientation(As<v1::Orientation>(op.orientation));
  swizzle.set_unchecked(op.unchecked);
  PutScaleOp(to, op, swizzle);
}
ScalesResult Take(Decoder& from, const SwizzleScales& /*op*/, const v1::OpResult& field) {
  return {TakeScales(from, field.swizzle_scales())};
}

void Put(Encoder& to, const UnswizzleScales& op, v1::Op& field) {
  field.mutable_unswizzle_scales()->set_orientation(As<v1::Orientation>(op.orientation));
  PutScaleOp(to, op, *field.mutable_unswizzle_scales());
}
ScalesResult Take(Decoder& from, const UnswizzleScales& /*op*/, const v1::OpResult& field) {
  return {TakeScales(from, field.unswizzle_scales())};
}

void Put(Encoder& to, const BlockScalesToMxfp8& op, v1::Op& field) {
  PutScaleOp(to, op, *field.mutable_block_scales_to_mxfp8());
}
ScalesResult Take(Decoder& from, const BlockScalesToMxfp8& /*op*/, const v1::OpResult& field) {
  return {TakeScales(from, field.block_scales_to_mxfp8()),
          field.block_scales_to_mxfp8().inexact_scales()};
}

// Conversions.

void Put(Encoder& to, const Convert& op, v1::Op& field) {
  v1::ConvertOp& convert = *field.mutable_convert();
  convert.set_transpose(As<v1::Transpose>(op.transpose));
  to.Put(op.input, *convert.mutable_input(), "input");
  to.Put(op.output, *convert.mutable_output(), to.Size(op.input).After(op.transpose));
}
MatrixResult Take(Decoder& from, const Convert& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.convert().output())};
}

void Put(Encoder& to, const Quantize& op, v1::Op& field) {
  v1::QuantizeOp& quantize = *field.mutable_quantize();
  to.Put(op.input, *quantize.mutable_input(), "input");
  to.Put(op.quantization, *quantize.mutable_quantization());
  to.Put(op.output, *quantize.mutable_output(), to.Size(op.input).Of(8));
  if (op.amax) to.Put(*op.amax, *quantize.mutable_amax(), {});
}
QuantizeResult Take(Decoder& from, const Quantize& op, const v1::OpResult& field) {
  return {from.Take(field.quantize().output()),
          from.TakeIf(op.amax.has_value(), field.quantize().amax())};
}

void Put(Encoder& to, const Dequantize& op, v1::Op& field) {
  v1::DequantizeOp& dequantize = *field.mutable_dequantize();
  to.Put(op.input, *dequantize.mutable_input(), "input");
  to.Put(op.output, *dequantize.mutable_output(), to.Size(op.input).Of(32));
}
MatrixResult Take(Decoder& from, const Dequantize& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.dequantize().output())};
}

// Functions of elements and of rows.

void Put(Encoder& to, const Elementwise& op, v1::Op& field) {
  v1::ElementwiseOp& elementwise = *field.mutable_elementwise();
  elementwise.set_function(As<v1::Function>(op.function));
  to.Put(op.x, *elementwise.mutable_x(), "x");
  if (IsGiven(op.y)) to.Put(op.y, *elementwise.mutable_y(), "y");
  const Guess size = to.Size(op.x).With(to.Size(op.y));
  to.Put(op.output, *elementwise.mutable_output(),
         InfoOf(op.function).predicate ? size.Of(8) : size);
}
MatrixResult Take(Decoder& from, const Elementwise& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.elementwise().output())};
}

void Put(Encoder& to, const Where& op, v1::Op& field) {
  v1::ElementwiseOp& where = *field.mutable_elementwise();
  where.set_function(v1::FUNCTION_WHERE);
  to.Put(op.condition, *where.mutable_condition(), "condition");
  to.Put(op.x, *where.mutable_x(), "x");
  to.Put(op.y, *where.mutable_y(), "y");
  to.Put(op.output, *where.mutable_output(),
         to.Size(op.condition).With(to.Size(op.x)).With(to.Size(op.y)));
}
MatrixResult Take(Decoder& from, const Where& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.elementwise().output())};
}

void Put(Encoder& to, const AddRmsNorm& op, v1::Op& field) {
  v1::AddRmsNormOp& norm = *field.mutable_add_rms_norm();
  to.Put(op.x, *norm.mutable_x(), "x");
  if (IsGiven(op.residual)) to.Put(op.residual, *norm.mutable_residual(), "residual");
  if (IsGiven(op.weight)) to.Put(op.weight, *norm.mutable_weight(), "weight");
  if (op.epsilon) norm.set_epsilon(*op.epsilon);
  to.Put(op.output, *norm.mutable_output(), to.Size(op.x));
  if (op.sum) to.Put(*op.sum, *norm.mutable_sum(), to.Size(op.x));
}
AddRmsNormResult Take(Decoder& from, const AddRmsNorm& op, const v1::OpResult& field) {
  return {from.Take(field.add_rms_norm().output()),
          from.TakeIf(op.sum.has_value(), field.add_rms_norm().sum())};
}

void Put(Encoder& to, const TopK& op, v1::Op& field) {
  v1::TopKOp& top = *field.mutable_top_k();
  top.set_k(op.k);
  to.Put(op.input, *top.mutable_input(), "input");
  Guess best = to.Size(op.input);
  best.cols = static_cast<double>(op.k);
  to.Put(op.scores, *top.mutable_scores(), best);
  to.Put(op.indices, *top.mutable_indices(), best.Of(64));
}
TopKResult Take(Decoder& from, const TopK& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.top_k().scores()), from.Take(field.top_k().indices())};
}

// Ops along an axis.

void Put(Encoder& to, const Reduce& op, v1::Op& field) {
  v1::ReduceOp& reduce = *field.mutable_reduce();
  reduce.set_reduction(As<v1::Reduction>(op.reduction));
  reduce.set_axis(As<v1::Axis>(op.axis));
  to.Put(op.input, *reduce.mutable_input(), "input");
  Guess size = to.Size(op.input);
  if (op.reduction != Reduction::kRunningSum) size.Along(op.axis) = 1;
  // Integers and indices come back in 64 bits.
  to.Put(op.output, *reduce.mutable_output(), size.Of(std::max(size.bits, 64)));
}
MatrixResult Take(Decoder& from, const Reduce& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.reduce().output())};
}

void Put(Encoder& to, const Normalize& op, v1::Op& field) {
  v1::NormalizeOp& normalize = *field.mutable_normalize();
  normalize.set_normalization(As<v1::Normalization>(op.normalization));
  normalize.set_axis(As<v1::Axis>(op.axis));
  to.Put(op.input, *normalize.mutable_input(), "input");
  if (IsGiven(op.weight)) to.Put(op.weight, *normalize.mutable_weight(), "weight");
  if (IsGiven(op.bias)) to.Put(op.bias, *normalize.mutable_bias(), "bias");
  if (op.epsilon) normalize.set_epsilon(*op.epsilon);
  to.Put(op.output, *normalize.mutable_output(), to.Size(op.input));
}
MatrixResult Take(Decoder& from, const Normalize& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.normalize().output())};
}

template <typename Op, typename Field>
void PutIndexing(Encoder& to, const Op& op, Field& field) {
  field.set_axis(As<v1::Axis>(op.axis));
  field.set_wrap_negative(op.wrap_negative);
  to.Put(op.input, *field.mutable_input(), "input");
  to.Put(op.indices, *field.mutable_indices(), "indices");
}

void Put(Encoder& to, const Gather& op, v1::Op& field) {
  PutIndexing(to, op, *field.mutable_gather());
  Guess line = to.Size(op.input);
  line.Along(op.axis) = 0;
  to.Put(op.output, *field.mutable_gather()->mutable_output(),
         line.With(to.Size(op.indices)).Of(op.input.scales ? 32 : line.bits));
}
MatrixResult Take(Decoder& from, const Gather& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.gather().output())};
}

void Put(Encoder& to, const Scatter& op, v1::Op& field) {
  v1::ScatterOp& scatter = *field.mutable_scatter();
  PutIndexing(to, op, scatter);
  to.Put(op.updates, *scatter.mutable_updates(), "updates");
  to.Put(op.output, *scatter.mutable_output(), to.Size(op.input));
}
MatrixResult Take(Decoder& from, const Scatter& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.scatter().output())};
}

void Put(Encoder& to, const Concatenate& op, v1::Op& field) {
  v1::ConcatenateOp& concatenate = *field.mutable_concatenate();
  concatenate.set_axis(As<v1::Axis>(op.axis));
  Guess size;
  double length = 0;
  for (const Matrix& input : op.inputs) {
    to.Put(input, *concatenate.add_inputs(), "inputs");
    Guess part = to.Size(input);
    length += part.Along(op.axis);
    size = size.With(part);
  }
  size.Along(op.axis) = length;
  to.Put(op.output, *concatenate.mutable_output(), size);
}
MatrixResult Take(Decoder& from, const Concatenate& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.concatenate().output())};
}

void Put(Encoder& to, const Attention& op, v1::Op& field) {
  v1::AttentionOp& attention = *field.mutable_attention();
  to.Put(op.query, *attention.mutable_query(), "query");
  to.Put(op.key, *attention.mutable_key(), "key");
  to.Put(op.value, *attention.mutable_value(), "value");
  if (IsGiven(op.mask)) to.Put(op.mask, *attention.mutable_mask(), "mask");
  if (op.causal_offset) attention.set_causal_offset(*op.causal_offset);
  if (op.scale) attention.set_scale(*op.scale);
  Guess size = to.Size(op.query);
  size.cols = to.Size(op.value).cols;
  to.Put(op.output, *attention.mutable_output(), size);
}
MatrixResult Take(Decoder& from, const Attention& /*op*/, const v1::OpResult& field) {
  return {from.Take(field.attention().output())};
}

}  // namespace

void EncodeOp(Encoder& encoder, const AnyOp& op, v1::Op& field) {
  const auto put = [&]<typename Op>(const Op& one) {
    if constexpr (Operation<Op>) Put(encoder, one, field);
  };
  std::visit(put, op);
}

void DecodeOp(Decoder& decoder, const AnyOp& op, const v1::OpResult& field,
              std::vector<AnyResult>& results) {
  const auto take = [&]<typename Op>(const Op& one) {
    if constexpr (Operation<Op>) results.emplace_back(Take(decoder, one, field));
  };
  std::visit(take, op);
}

}  // namespace gemmd::client
