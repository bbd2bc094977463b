#include "client/cpp/wire/encode.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace gemmd::client {
namespace {

using Kind = HostOperand::Kind;

// Public enums have the API's numbers.
template <typename Wire, typename Enum>
Wire As(Enum value) {
  return static_cast<Wire>(value);
}

void EncodeWindow(const Window& window, v1::Window& field) {
  field.set_row(window.row);
  field.set_col(window.col);
  if (window.rows) field.set_rows(*window.rows);
  if (window.cols) field.set_cols(*window.cols);
}

void EncodeLayout(const CuteLayout& layout, v1::CuteLayout& field) {
  field.mutable_row_shape()->Add(layout.row_shape.begin(), layout.row_shape.end());
  field.mutable_row_stride()->Add(layout.row_stride.begin(), layout.row_stride.end());
  field.mutable_col_shape()->Add(layout.col_shape.begin(), layout.col_shape.end());
  field.mutable_col_stride()->Add(layout.col_stride.begin(), layout.col_stride.end());
  field.mutable_swizzle()->set_bits(layout.swizzle.bits);
  field.mutable_swizzle()->set_base(layout.swizzle.base);
  field.mutable_swizzle()->set_shift(layout.swizzle.shift);
}

// The fields that matrices and outputs share.
template <typename Value, typename Field>
void EncodeStorage(const Value& value, Field& field) {
  if (value.type) field.set_type(As<v1::DataType>(*value.type));
  field.set_order(As<v1::Order>(value.order));
  field.set_leading_dimension(value.leading_dimension);
  if (value.batch_stride) field.set_batch_stride(*value.batch_stride);
  if (value.window) EncodeWindow(*value.window, *field.mutable_window());
  field.set_interleave(value.interleave);
  if (value.cute_layout) EncodeLayout(*value.cute_layout, *field.mutable_cute_layout());
}

void EncodeShape(const Matrix& matrix, v1::Matrix& field) {
  EncodeStorage(matrix, field);
  field.set_rows(matrix.rows);
  field.set_cols(matrix.cols);
  if (matrix.batch_count) field.set_batch_count(*matrix.batch_count);
}

// The fields that scales and quantizations share.
template <typename Value, typename Field>
void EncodeRecipe(const Value& value, Field& field) {
  field.set_recipe(As<v1::Recipe>(value.recipe));
  field.set_orientation(As<v1::Orientation>(value.orientation));
  field.set_layout(As<v1::ScaleLayout>(value.layout));
}

// A matrix without elements needs no source.
bool IsGiven(const Matrix& matrix) { return matrix || matrix.type; }

// Roughly how large a matrix is; zeros where only the server knows. It chooses how a result
// travels, and so affects speed alone.
struct Guess {
  double batch = 1;
  double rows = 0;
  double cols = 0;
  int bits = 0;

  Guess After(Transpose transpose) const {
    const bool swaps =
        transpose == Transpose::kTranspose || transpose == Transpose::kConjugateTranspose;
    return swaps ? Guess{batch, cols, rows, bits} : *this;
  }
  Guess Of(int new_bits) const { return {batch, rows, cols, new_bits}; }
};

class Encoder {
 public:
  explicit Encoder(Request& request) : request_(request) {}

  void Put(const Gemm& op, v1::Op& field) {
    const auto is_batch = [&](const Matrix& matrix) { return Size(matrix).batch != 1; };
    if (!op.batch_count && !is_batch(op.a) && !is_batch(op.b) && !is_batch(op.c)) {
      PutSettings(op, *field.mutable_gemm());
      return PutProblem(op, op, *field.mutable_gemm());
    }
    v1::GemmStridedBatchedRequest& batched = *field.mutable_gemm_strided_batched();
    if (op.batch_count) batched.set_batch_count(*op.batch_count);
    PutSettings(op, batched);
    batch_count_ = op.batch_count;
    PutProblem(op, op, batched);
    batch_count_.reset();
  }

  void Put(const GemmArray& op, v1::Op& field) {
    v1::GemmArrayRequest& array = *field.mutable_gemm_array();
    PutSettings(op, array);
    for (const GemmProblem& problem : op.problems) PutProblem(problem, op, *array.add_problems());
  }

  void Put(const GemmGrouped& op, v1::Op& field) {
    v1::GemmGroupedRequest& grouped = *field.mutable_gemm_grouped();
    grouped.set_transpose_a(As<v1::Transpose>(op.transpose_a));
    grouped.set_transpose_b(As<v1::Transpose>(op.transpose_b));
    if (IsGiven(op.a)) Put(op.a, *grouped.mutable_a(), "a");
    if (IsGiven(op.b)) Put(op.b, *grouped.mutable_b(), "b");
    for (const Matrix& b : op.b_list) Put(b, *grouped.add_b_list(), "b_list");
    Guess a = Size(op.a).After(op.transpose_a);
    if (const auto* sizes = std::get_if<Matrix>(&op.grouping)) {
      if (IsGiven(*sizes)) Put(*sizes, *grouped.mutable_group_sizes(), "group_sizes");
    } else {
      const auto& [ids, weights] = std::get<Routing>(op.grouping);
      v1::Routing& routing = *grouped.mutable_routing();
      if (IsGiven(ids)) Put(ids, *routing.mutable_expert_ids(), "expert_ids");
      if (IsGiven(weights)) Put(weights, *routing.mutable_weights(), "weights");
      a.rows = Size(ids).rows * (IsGiven(weights) ? 1 : Size(ids).cols);
    }
    const Guess b = Size(op.b_list.empty() ? op.b : op.b_list.front()).After(op.transpose_b);
    const int bits = std::max(a.bits, b.bits);
    Put(op.output, *grouped.mutable_output(), {1, a.rows, b.cols, bits > 8 ? bits : 32});
  }

  void Put(const SwizzleScales& op, v1::Op& field) {
    v1::SwizzleScalesRequest& swizzle = *field.mutable_swizzle_scales();
    swizzle.set_orientation(As<v1::Orientation>(op.orientation));
    swizzle.set_unchecked(op.unchecked);
    PutScaleOp(op, swizzle);
  }

  void Put(const UnswizzleScales& op, v1::Op& field) {
    field.mutable_unswizzle_scales()->set_orientation(As<v1::Orientation>(op.orientation));
    PutScaleOp(op, *field.mutable_unswizzle_scales());
  }

  void Put(const BlockScalesToMxfp8& op, v1::Op& field) {
    PutScaleOp(op, *field.mutable_block_scales_to_mxfp8());
  }

  void Put(const Convert& op, v1::Op& field) {
    v1::ConvertOp& convert = *field.mutable_convert();
    convert.set_transpose(As<v1::Transpose>(op.transpose));
    Put(op.input, *convert.mutable_input(), "input");
    Put(op.output, *convert.mutable_output(), Size(op.input).After(op.transpose));
  }

  void Put(const Quantize& op, v1::Op& field) {
    v1::QuantizeOp& quantize = *field.mutable_quantize();
    Put(op.input, *quantize.mutable_input(), "input");
    Put(op.quantization, *quantize.mutable_quantization());
    Put(op.output, *quantize.mutable_output(), Size(op.input).Of(8));
    if (op.amax) Put(*op.amax, *quantize.mutable_amax(), {});
  }

  void Put(const Dequantize& op, v1::Op& field) {
    v1::DequantizeOp& dequantize = *field.mutable_dequantize();
    Put(op.input, *dequantize.mutable_input(), "input");
    Put(op.output, *dequantize.mutable_output(), Size(op.input).Of(32));
  }

  void Put(const Elementwise& op, v1::Op& field) {
    v1::ElementwiseOp& elementwise = *field.mutable_elementwise();
    elementwise.set_function(As<v1::Function>(op.function));
    Put(op.x, *elementwise.mutable_x(), "x");
    if (IsGiven(op.y)) Put(op.y, *elementwise.mutable_y(), "y");
    const Guess x = Size(op.x);
    const Guess y = Size(op.y);
    Put(op.output, *elementwise.mutable_output(),
        {std::max(x.batch, y.batch), std::max(x.rows, y.rows), std::max(x.cols, y.cols),
         std::max(x.bits, y.bits)});
  }

  void Put(const AddRmsNorm& op, v1::Op& field) {
    v1::AddRmsNormOp& norm = *field.mutable_add_rms_norm();
    Put(op.x, *norm.mutable_x(), "x");
    if (IsGiven(op.residual)) Put(op.residual, *norm.mutable_residual(), "residual");
    if (IsGiven(op.weight)) Put(op.weight, *norm.mutable_weight(), "weight");
    if (op.epsilon) norm.set_epsilon(*op.epsilon);
    Put(op.output, *norm.mutable_output(), Size(op.x));
    if (op.sum) Put(*op.sum, *norm.mutable_sum(), Size(op.x));
  }

  void Put(const TopK& op, v1::Op& field) {
    v1::TopKOp& top = *field.mutable_top_k();
    top.set_k(op.k);
    Put(op.input, *top.mutable_input(), "input");
    Guess best = Size(op.input);
    best.cols = static_cast<double>(op.k);
    Put(op.scores, *top.mutable_scores(), best);
    Put(op.indices, *top.mutable_indices(), best.Of(64));
  }

 private:
  template <typename Op, typename Field>
  void PutSettings(const Op& op, Field& field) {
    if (op.alpha.index() != 0) Put(op.alpha, *field.mutable_alpha(), "alpha");
    if (op.beta.index() != 0) Put(op.beta, *field.mutable_beta(), "beta");
    field.set_transpose_a(As<v1::Transpose>(op.transpose_a));
    field.set_transpose_b(As<v1::Transpose>(op.transpose_b));
    field.set_activation(As<v1::Activation>(op.activation));
    field.set_precision(As<v1::Precision>(op.precision));
    if (op.quantization) Put(*op.quantization, *field.mutable_quantization());
  }

  template <typename Problem, typename Op, typename Field>
  void PutProblem(const Problem& problem, const Op& op, Field& field) {
    if (IsGiven(problem.a)) Put(problem.a, *field.mutable_a(), "a");
    if (IsGiven(problem.b)) Put(problem.b, *field.mutable_b(), "b");
    if (IsGiven(problem.c)) Put(problem.c, *field.mutable_c(), "c");
    if (IsGiven(problem.bias)) Put(problem.bias, *field.mutable_bias(), "bias");
    const Guess a = Size(problem.a).After(op.transpose_a);
    const Guess b = Size(problem.b).After(op.transpose_b);
    const int bits = std::max({a.bits, b.bits, Size(problem.c).bits});
    const Guess d = {std::max(a.batch, b.batch), a.rows, b.cols, bits > 8 ? bits : 32};
    Put(problem.output, *field.mutable_output(), d);
    if (problem.pre_activation) Put(*problem.pre_activation, *field.mutable_pre_activation(), d);
    if (problem.amax) Put(*problem.amax, *field.mutable_amax(), {});
  }

  template <typename Op, typename Field>
  void PutScaleOp(const Op& op, Field& field) {
    field.set_recipe(As<v1::Recipe>(op.recipe));
    for (const ScaleTensor& tensor : op.tensors) {
      PutScaleArray(tensor, *field.add_tensors(), Kind::kScales, 1);
    }
    if (!op.group) return;
    const ScaleGroup& group = *op.group;
    scale_type_ = ScaleTypeOf(op.recipe);
    v1::ScaleGroup& to = *field.mutable_group();
    to.set_count(group.count);
    to.set_packing(As<v1::GroupPacking>(group.packing));
    if (group.member_rows) {
      Put(group.member_rows, *to.mutable_member_rows(), "member_rows", Kind::kMustInline);
    }
    if (group.member_cols) {
      Put(group.member_cols, *to.mutable_member_cols(), "member_cols", Kind::kMustInline);
    }
    PutScaleArray(group, to, Kind::kGroup,
                  group.member_rows || group.member_cols ? 1 : group.count);
  }

  template <typename Array, typename Field>
  void PutScaleArray(const Array& array, Field& field, Kind kind, int64_t count) {
    field.set_rows(array.rows);
    field.set_cols(array.cols);
    Put(array.scales, *field.mutable_scales(), "scales", kind);
    // A result has about one byte for each block of 32 elements.
    const double blocks = static_cast<double>(array.cols) / 32;
    Put(array.output, *field.mutable_output(),
        {static_cast<double>(count), static_cast<double>(array.rows), blocks, 8});
  }

  void Put(const Quantization& quantization, v1::Quantization& field) {
    EncodeRecipe(quantization, field);
    if (quantization.power_of_two) field.set_power_of_two(*quantization.power_of_two);
    field.set_amax_floor(quantization.amax_floor);
    if (quantization.scale) Put(quantization.scale, *field.mutable_scale(), "scale", Kind::kScales);
  }

  void Put(const Scalar& scalar, v1::Scalar& field, const char* name) {
    if (const auto* real = std::get_if<double>(&scalar)) return field.set_real(*real);
    if (const auto* integer = std::get_if<int64_t>(&scalar)) return field.set_integer(*integer);
    if (const auto* matrix = std::get_if<Matrix>(&scalar)) {
      return Put(*matrix, *field.mutable_matrix(), name);
    }
    field.mutable_complex()->set_real(std::get<std::complex<double>>(scalar).real());
    field.mutable_complex()->set_imag(std::get<std::complex<double>>(scalar).imag());
  }

  void Put(const Matrix& matrix, v1::Matrix& field, const char* name, Kind kind = Kind::kShaped) {
    EncodeShape(matrix, field);
    if (const auto* bytes = std::get_if<Bytes>(&matrix.source)) {
      request_.operands.push_back({&matrix, &field, kind, name, batch_count_, scale_type_});
      request_.operand_bytes += bytes->size();
    } else if (const auto* buffer = std::get_if<BufferRef>(&matrix.source)) {
      Encode(*buffer, *field.mutable_buffer());
      (buffer->id.empty() ? request_.named : request_.reads).push_back(buffer);
    } else if (const auto* value = std::get_if<ValueRef>(&matrix.source)) {
      field.set_value(value->name);
    }
    if (!matrix.scales) return;
    const Scales& scales = *matrix.scales;
    v1::Scales& to = *field.mutable_scales();
    EncodeRecipe(scales, to);
    if (IsGiven(scales.matrix)) Put(scales.matrix, *to.mutable_matrix(), "scales", Kind::kScales);
    if (IsGiven(scales.multiplier)) {
      Put(scales.multiplier, *to.mutable_multiplier(), "multiplier", Kind::kScales);
    }
  }

  void Put(const Output& output, v1::Output& field, Guess size) {
    EncodeStorage(output, field);
    if (output.type) size.bits = BitsOf(*output.type);
    if (!output.name.empty()) {
      field.set_name(output.name);
      named_[output.name] = size;
    }
    ResultSlot slot = {&output, &field, 0, false};
    const auto* host = std::get_if<ToHost>(&output.destination);
    if (const auto* buffer = std::get_if<BufferRef>(&output.destination)) {
      Encode(*buffer, *field.mutable_buffer());
      request_.writes.push_back(buffer);
      if (buffer->id.empty()) request_.named.push_back(buffer);
    } else if (const auto* fresh = std::get_if<ToNewBuffer>(&output.destination)) {
      Encode(fresh->lease, *field.mutable_new_buffer()->mutable_lease());
      request_.creates_buffers = request_.keeps_results = true;
    } else if (host != nullptr || output.name.empty()) {
      field.set_reply(v1::ENCODING_DATA);
      slot.to_host = true;
      slot.guessed_bytes = size.batch * size.rows * size.cols * size.bits / 8;
      if (host != nullptr && slot.guessed_bytes == 0) slot.guessed_bytes = host->memory.size();
      request_.guessed_result_bytes += slot.guessed_bytes;
    }
    request_.slots.push_back(slot);
  }

  Guess Size(const Matrix& matrix) const {
    Guess size = {static_cast<double>(matrix.batch_count.value_or(batch_count_.value_or(1))),
                  static_cast<double>(matrix.rows), static_cast<double>(matrix.cols),
                  matrix.type ? BitsOf(*matrix.type) : 0};
    if (const auto* value = std::get_if<ValueRef>(&matrix.source)) {
      if (const auto found = named_.find(value->name); found != named_.end()) size = found->second;
    }
    if (const std::optional<Window>& window = matrix.window) {
      size.rows = window->rows ? *window->rows : std::max(size.rows - window->row, 0.0);
      size.cols = window->cols ? *window->cols : std::max(size.cols - window->col, 0.0);
    }
    return size;
  }

  Request& request_;
  // Of the op at hand.
  std::optional<int64_t> batch_count_;
  DataType scale_type_ = DataType::kU8;
  std::unordered_map<std::string_view, Guess> named_;
};

}  // namespace

Request::Request(const Program& program, const CallOptions& options) {
  Encoder encoder(*this);
  for (const AnyOp& any : program.ops()) {
    std::visit([&](const auto& op) { encoder.Put(op, *message.add_ops()); }, any);
  }
  if (options.reproducible) message.mutable_options()->set_reproducible(true);
  if (!options.request_id.empty()) message.mutable_options()->set_request_id(options.request_id);
}

void EncodeDescription(const Matrix& matrix, v1::Matrix& field) {
  EncodeShape(matrix, field);
  if (!matrix.scales) return;
  const Scales& scales = *matrix.scales;
  v1::Scales& to = *field.mutable_scales();
  EncodeRecipe(scales, to);
  EncodeShape(scales.matrix, *to.mutable_matrix());
  if (IsGiven(scales.multiplier)) EncodeShape(scales.multiplier, *to.mutable_multiplier());
}

void Encode(const BufferRef& buffer, v1::BufferRef& field) {
  if (buffer.id.empty() && !buffer.name.empty()) {
    field.set_name(buffer.name);
  } else {
    field.set_id(buffer.id);
  }
  field.set_offset(buffer.offset);
}

void Encode(std::chrono::nanoseconds duration, google::protobuf::Duration& field) {
  constexpr int64_t kNanosPerSecond = 1'000'000'000;
  field.set_seconds(duration.count() / kNanosPerSecond);
  field.set_nanos(static_cast<int32_t>(duration.count() % kNanosPerSecond));
}

}  // namespace gemmd::client
