#include "client/cpp/wire/encode.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/refuse.h"
#include "client/cpp/wire/ops.h"

namespace gemmd::client {
namespace {

// The matrix under the view.
const Matrix& Beneath(const ViewRef& viewed) {
  if (!viewed.matrix || std::holds_alternative<ViewRef>(viewed.matrix->source)) {
    Refuse("a ViewRef needs a matrix that is no view; make it with Matrix::WithView");
  }
  return *viewed.matrix;
}

bool HasOnlyASource(const Matrix& matrix) {
  const auto& [type, rows, cols, source, order, leading_dimension, batch_count, batch_stride,
               window, scales, interleave, cute_layout] = matrix;
  return !type && rows == 0 && cols == 0 && order == Order::kDefault && leading_dimension == 0 &&
         !batch_count && !batch_stride && !window && !scales && interleave == 0 && !cute_layout;
}

void EncodeView(const View& view, v1::View& field) {
  field.mutable_shape()->Add(view.shape.begin(), view.shape.end());
  field.mutable_strides()->Add(view.strides.begin(), view.strides.end());
  field.set_offset(view.offset);
}

// An axis of -1 is taken to cover all of the matrix that the others leave.
Guess Through(const View& view, const Guess& matrix) {
  std::vector<double> lengths(view.shape.begin(), view.shape.end());
  if (const auto open = std::ranges::find(lengths, -1); open != lengths.end()) {
    const size_t axis = open - lengths.begin();
    double step = 1;
    for (const double length : lengths) step *= std::max(length, 1.0);
    if (axis < view.strides.size()) step = std::max(static_cast<double>(view.strides[axis]), 1.0);
    *open = std::ceil(matrix.batch * matrix.rows * matrix.cols / step);
  }
  Guess size = {1, 1, 1, matrix.bits};
  for (const double length : lengths) size = {size.batch * size.rows, size.cols, length, size.bits};
  return size;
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

template <typename Request>
void EncodeOptions(const CallOptions& options, Request& request) {
  if (options.reproducible) request.mutable_options()->set_reproducible(true);
  if (!options.request_id.empty()) request.mutable_options()->set_request_id(options.request_id);
}

}  // namespace

const BufferRef* BufferOf(const Output& output) {
  const auto* viewed = std::get_if<ViewRef>(&output.destination);
  if (viewed == nullptr) return std::get_if<BufferRef>(&output.destination);
  const auto* buffer = std::get_if<BufferRef>(&Beneath(*viewed).source);
  if (buffer == nullptr) Refuse("only a matrix in a buffer can be written through a view");
  return buffer;
}

void Encoder::Put(const Quantization& quantization, v1::Quantization& field) {
  EncodeRecipe(quantization, field);
  if (quantization.power_of_two) field.set_power_of_two(*quantization.power_of_two);
  field.set_amax_floor(quantization.amax_floor);
  if (quantization.scale) Put(quantization.scale, *field.mutable_scale(), "scale", Kind::kScales);
}

void Encoder::Put(const Scalar& scalar, v1::Scalar& field, const char* name) {
  if (const auto* real = std::get_if<double>(&scalar)) return field.set_real(*real);
  if (const auto* integer = std::get_if<int64_t>(&scalar)) return field.set_integer(*integer);
  if (const auto* matrix = std::get_if<Matrix>(&scalar)) {
    return Put(*matrix, *field.mutable_matrix(), name);
  }
  field.mutable_complex()->set_real(std::get<std::complex<double>>(scalar).real());
  field.mutable_complex()->set_imag(std::get<std::complex<double>>(scalar).imag());
}

void Encoder::Put(const Matrix& matrix, v1::Matrix& field, const char* name, Kind kind) {
  if (const auto* viewed = std::get_if<ViewRef>(&matrix.source)) {
    if (!HasOnlyASource(matrix)) {
      Refuse(std::string(name) + " is a view, so its other fields belong on the matrix under it");
    }
    EncodeView(viewed->view, *field.mutable_view());
    manifest.has_views = true;
    return Put(Beneath(*viewed), field, name, kind);
  }
  EncodeShape(matrix, field);
  manifest.AddOperand(matrix);
  if (std::holds_alternative<Bytes>(matrix.source)) {
    manifest.operands.push_back({&matrix, &field, kind, name, batch_count, scale_type});
  } else if (const auto* buffer = std::get_if<BufferRef>(&matrix.source)) {
    Encode(*buffer, *field.mutable_buffer());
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

void Encoder::Put(const Output& output, v1::Output& field, Guess size) {
  EncodeStorage(output, field);
  if (output.type) size.bits = BitsOf(*output.type);
  if (!output.name.empty()) {
    field.set_name(output.name);
    named_[output.name] = size;
  }
  ResultSlot slot = {&output, &field, op};
  const auto* host = std::get_if<ToHost>(&output.destination);
  if (const auto* viewed = std::get_if<ViewRef>(&output.destination)) {
    EncodeView(viewed->view, *field.mutable_view());
    manifest.has_views = true;
  }
  if (const BufferRef* buffer = BufferOf(output)) {
    Encode(*buffer, *field.mutable_buffer());
    manifest.writes.push_back(buffer);
    if (buffer->id.empty()) manifest.named.push_back(buffer);
  } else if (const auto* fresh = std::get_if<ToNewBuffer>(&output.destination)) {
    Encode(fresh->lease, *field.mutable_new_buffer()->mutable_lease());
    manifest.creates_buffers = manifest.keeps_results = true;
  } else if (host != nullptr || output.name.empty()) {
    field.set_reply(v1::ENCODING_DATA);
    slot.to_host = true;
    slot.guessed_bytes = size.batch * size.rows * size.cols * size.bits / 8;
    if (host != nullptr && slot.guessed_bytes == 0) slot.guessed_bytes = host->memory.size();
    manifest.guessed_result_bytes += slot.guessed_bytes;
  }
  manifest.slots.push_back(slot);
}

Guess Encoder::Size(const Matrix& matrix) const {
  if (const auto* viewed = std::get_if<ViewRef>(&matrix.source)) {
    return Through(viewed->view, Size(Beneath(*viewed)));
  }
  Guess size = {static_cast<double>(matrix.batch_count.value_or(batch_count.value_or(1))),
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

void Encoder::Put(const ProgramInput& input, v1::ProgramInput& field, int64_t open_rows) {
  field.set_name(input.name);
  field.set_type(As<v1::DataType>(input.type));
  field.set_rows(input.rows);
  field.set_cols(input.cols);
  field.set_open_rows(input.open_rows);
  if (input.batch_count) field.set_batch_count(*input.batch_count);
  named_[input.name] = Size({.type = input.type,
                             .rows = input.open_rows ? open_rows : input.rows,
                             .cols = input.cols,
                             .batch_count = input.batch_count});
}

Manifest Encode(const Program& program, const CallOptions& options, v1::ExecuteRequest& request) {
  Encoder encoder;
  for (const AnyOp& op : program.ops()) {
    if (std::holds_alternative<ProgramInput>(op)) {
      Refuse("the program has inputs; Prepare it, and pass them to each call");
    }
    encoder.op = request.ops_size();
    EncodeOp(encoder, op, *request.add_ops());
  }
  EncodeOptions(options, request);
  return std::move(encoder.manifest);
}

Manifest Encode(const Program& program, int64_t open_rows, v1::PrepareProgramRequest& request) {
  Encoder encoder;
  for (const AnyOp& op : program.ops()) {
    if (const auto* input = std::get_if<ProgramInput>(&op)) {
      encoder.Put(*input, *request.add_inputs(), open_rows);
    } else {
      encoder.op = request.ops_size();
      EncodeOp(encoder, op, *request.add_ops());
    }
  }
  return std::move(encoder.manifest);
}

Manifest Encode(std::span<const Matrix> inputs, int64_t repeat, const CallOptions& options,
                v1::RunProgramRequest& request) {
  Encoder encoder;
  for (const Matrix& input : inputs) encoder.Put(input, *request.add_inputs(), "an input");
  if (repeat != 1) request.set_repeat(repeat);
  EncodeOptions(options, request);
  return std::move(encoder.manifest);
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
