#include "tests/support/storage.h"

#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace gemmd::test {
namespace {

constexpr int64_t kGuardBytes = 256;

// Where the elements of a matrix lie, in elements from the start of its bytes.
struct Layout {
  Shape whole;  // With the margin.
  bool column_major = false;
  int64_t leading = 0;
  int64_t batch_stride = 0;
  int64_t offset = 0;
  int64_t first_row = 0;
  int64_t first_col = 0;

  int64_t inner() const { return column_major ? whole.rows : whole.cols; }
  int64_t outer() const { return column_major ? whole.cols : whole.rows; }

  int64_t Index(At at) const {
    const int64_t i = first_row + at.i;
    const int64_t j = first_col + at.j;
    return offset + at.b * batch_stride + (column_major ? j * leading + i : i * leading + j);
  }

  int64_t End() const {
    if (whole.size() == 0) return offset;
    return offset + (whole.batch - 1) * batch_stride + (outer() - 1) * leading + inner();
  }
};

Layout LayoutOf(Shape shape, Storage storage) {
  Layout layout{
      .whole = {shape.rows + 2 * storage.margin, shape.cols + 2 * storage.margin, shape.batch},
      .column_major = storage.column_major,
      .offset = storage.place == Place::kBuffer ? storage.offset : 0,
      .first_row = storage.margin,
      .first_col = storage.margin};
  if (storage.interleaved) {
    layout.batch_stride = layout.inner() + storage.gap;
    layout.leading = shape.batch * layout.batch_stride + storage.pad;
  } else {
    layout.leading = layout.inner() + storage.pad;
    layout.batch_stride = layout.outer() * layout.leading + storage.gap;
  }
  return layout;
}

Layout LayoutOf(const v1::Matrix& matrix) {
  Layout layout{
      .whole = {matrix.rows(), matrix.cols(), matrix.has_batch_count() ? matrix.batch_count() : 1},
      .column_major = matrix.order() == v1::ORDER_COLUMN_MAJOR,
      .offset = matrix.buffer().offset() * 8 / Bits(matrix.type()),
      .first_row = matrix.window().row(),
      .first_col = matrix.window().col()};
  layout.leading = matrix.leading_dimension() != 0 ? matrix.leading_dimension() : layout.inner();
  layout.batch_stride =
      matrix.has_batch_stride() ? matrix.batch_stride() : layout.outer() * layout.leading;
  return layout;
}

// Sets the fields that Matrix and Output share, leaving defaults unset.
template <typename Message>
void Describe(Type type, const Layout& layout, Message& message) {
  message.set_type(type);
  if (layout.column_major) message.set_order(v1::ORDER_COLUMN_MAJOR);
  if (layout.leading != layout.inner()) message.set_leading_dimension(layout.leading);
  if (layout.batch_stride != layout.outer() * layout.leading) {
    message.set_batch_stride(layout.batch_stride);
  }
}

void Scatter(const Dense& matrix, const Layout& layout, std::string& bytes) {
  ForEach(matrix.shape, [&](At at) { Store(matrix.type, bytes, layout.Index(at), matrix[at]); });
}

Dense Gather(Type type, Shape shape, const Layout& layout, std::string_view bytes) {
  return Exact(type, shape, [&](At at) { return Load(type, bytes, layout.Index(at)); });
}

// The whole source of a matrix. Numbers must be values of its type.
std::string SourceBytes(const Client& client, const v1::Matrix& matrix) {
  if (matrix.has_buffer()) {
    v1::ReadBufferRequest request;
    *request.mutable_buffer() = matrix.buffer();
    request.mutable_buffer()->clear_offset();
    return std::string(client.Call(request).data());
  }
  std::vector<Number> numbers(matrix.integers().begin(), matrix.integers().end());
  const int parts = IsComplex(matrix.type()) ? 2 : 1;
  for (int i = 0; i < matrix.values_size(); i += parts) {
    numbers.emplace_back(matrix.values(i), parts == 2 ? matrix.values().at(i + 1) : 0);
  }
  if (numbers.empty()) return std::string(matrix.data());
  const Dense row{matrix.type(), {1, std::ssize(numbers)}, numbers};
  std::string bytes = Pack(row);
  for (int64_t i = 0; i < row.shape.cols; ++i) {
    if (!std::isnan(std::abs(numbers[i])) && Load(row.type, bytes, i) != numbers[i]) {
      throw std::runtime_error(absl::StrCat("number ", i, " is not a ", Name(row.type)));
    }
  }
  return bytes;
}

void AddNumbers(std::string_view bytes, int64_t count, v1::Matrix& matrix) {
  for (int64_t i = 0; i < count; ++i) {
    const Number x = Load(matrix.type(), bytes, i);
    if (matrix.type() == kI64) {
      matrix.add_integers(static_cast<int64_t>(x.real()));
      continue;
    }
    matrix.add_values(static_cast<double>(x.real()));
    if (IsComplex(matrix.type())) matrix.add_values(static_cast<double>(x.imag()));
  }
}

// An operand that holds `contents`, or only poison if it has no elements.
v1::Matrix PutOrPoison(const Client& client, const Dense& contents, Storage storage,
                       int64_t guard_bytes) {
  const Layout layout = LayoutOf(contents.shape, storage);
  std::string bytes(Bytes(contents.type, layout.End()) + guard_bytes, kPoison);
  if (!contents.elements.empty()) Scatter(contents, layout, bytes);

  v1::Matrix matrix;
  Describe(contents.type, layout, matrix);
  matrix.set_rows(layout.whole.rows);
  matrix.set_cols(layout.whole.cols);
  if (layout.whole.batch != 1) matrix.set_batch_count(layout.whole.batch);
  if (storage.place == Place::kInline) {
    matrix.set_data(bytes);
  } else if (storage.place == Place::kNumbers) {
    AddNumbers(bytes, layout.End(), matrix);
  } else if (storage.place == Place::kBuffer) {
    matrix.mutable_buffer()->set_id(client.Upload(bytes));
    matrix.mutable_buffer()->set_offset(Bytes(contents.type, layout.offset));
  } else {
    v1::CreateBufferRequest create;
    create.set_bytes(std::ssize(bytes));
    create.mutable_description()->Swap(&matrix);
    matrix.mutable_buffer()->set_id(client.Call(create).buffer().id());
    client.Write(matrix.buffer().id(), bytes);
  }
  if (storage.margin != 0) {
    v1::Window& window = *matrix.mutable_window();
    window.set_row(storage.margin);
    window.set_col(storage.margin);
    window.set_rows(contents.shape.rows);
    window.set_cols(contents.shape.cols);
  }
  return matrix;
}

v1::Matrix PutScales(const Client& client, const Quantized& matrix, Place place, ScaleForm form) {
  const Dense& scales = matrix.scales;
  if (form == ScaleForm::kTransformerEngine || form == ScaleForm::kSwizzled) {
    const std::string bytes = ScaleBytes(matrix, form == ScaleForm::kSwizzled, kPoison);
    v1::Matrix array;
    if (scales.shape.batch != 1) array.set_batch_count(scales.shape.batch);
    if (place == Place::kInline) {
      array.set_data(bytes);
    } else {
      array.mutable_buffer()->set_id(client.Upload(bytes));
    }
    return array;
  }
  const ScaleGrid grid = matrix.grid();
  const Shape padded{grid.padded_lines, grid.padded_blocks, scales.shape.batch};
  const Dense stored = Exact(
      scales.type, form == ScaleForm::kPadded ? padded : scales.shape,
      [&](At at) { return at.i < grid.lines && at.j < grid.blocks ? scales[at] : Number(kNan); });
  const bool transposed = form == ScaleForm::kTransposed;
  return Put(client, matrix.columnwise ? Transposed(stored) : stored,
             {.place = place, .column_major = transposed, .pad = transposed ? 3 : 0});
}

void Require(const std::string& mismatch, std::string_view what) {
  if (!mismatch.empty()) throw std::runtime_error(absl::StrCat(what, ": ", mismatch));
}

}  // namespace

std::string Pack(const Dense& matrix) {
  std::string bytes(Bytes(matrix.type, matrix.shape.size()), 0);
  Scatter(matrix, LayoutOf(matrix.shape, {}), bytes);
  return bytes;
}

v1::Matrix Put(const Client& client, const Dense& matrix, Storage storage) {
  return PutOrPoison(client, matrix, storage, /*guard_bytes=*/0);
}

v1::Matrix Put(const Client& client, const Quantized& matrix, Storage storage, ScaleForm form) {
  const Place place = storage.place == Place::kInline ? Place::kInline : Place::kBuffer;
  v1::Matrix operand = Put(client, matrix.elements, storage);
  v1::Scales& scales = *operand.mutable_scales();
  scales.set_recipe(matrix.recipe);
  if (matrix.columnwise) scales.set_orientation(v1::ORIENTATION_COLUMNWISE);
  if (form == ScaleForm::kSwizzled) scales.set_layout(v1::SCALE_LAYOUT_SWIZZLED);
  *scales.mutable_matrix() = PutScales(client, matrix, place, form);
  if (matrix.multiplier) *scales.mutable_multiplier() = Put(client, *matrix.multiplier, {place});
  return operand;
}

Dense Read(const Client& client, const v1::Matrix& matrix) {
  const Layout layout = LayoutOf(matrix);
  const v1::Window& window = matrix.window();
  const Shape shape{window.has_rows() ? window.rows() : matrix.rows() - window.row(),
                    window.has_cols() ? window.cols() : matrix.cols() - window.col(),
                    layout.whole.batch};
  return Gather(matrix.type(), shape, layout, SourceBytes(client, matrix));
}

std::string ReadBytes(const Client& client, const v1::Matrix& matrix) {
  if (!matrix.has_buffer()) return SourceBytes(client, matrix);
  return SourceBytes(client, matrix)
      .substr(matrix.buffer().offset(), Bytes(matrix.type(), LayoutOf(matrix).whole.size()));
}

std::string ScalesMismatch(const Client& client, const v1::Scales& got, const Quantized& want,
                           bool swizzled) {
  if (got.recipe() != want.recipe ||
      (got.orientation() == v1::ORIENTATION_COLUMNWISE) != want.columnwise ||
      (got.layout() == v1::SCALE_LAYOUT_SWIZZLED) != swizzled ||
      got.has_multiplier() != want.multiplier.has_value()) {
    return absl::StrCat("the scales are described as ", Brief(got));
  }
  std::string wrong = ByteMismatch(ReadBytes(client, got.matrix()), ScaleBytes(want, swizzled, 0));
  if (!wrong.empty()) return "scales: " + wrong;
  if (want.multiplier) wrong = Mismatch(Read(client, got.multiplier()), *want.multiplier);
  return wrong.empty() ? "" : "multiplier: " + wrong;
}

Destination::Destination(const Client& client, Type type, Shape shape, Storage storage)
    : Destination(client, Dense{type, shape}, storage) {}

Destination::Destination(const Client& client, const Dense& contents, Storage storage)
    : client_(&client), type_(contents.type), shape_(contents.shape), storage_(storage) {
  if (storage.place != Place::kDescribed) Describe(type_, LayoutOf(shape_, storage), output_);
  if (storage.place == Place::kInline) {
    output_.set_reply(v1::ENCODING_DATA);
  } else if (storage.place == Place::kNumbers) {
    output_.set_reply(v1::ENCODING_VALUES);
  } else if (storage.place == Place::kNewBuffer) {
    output_.mutable_new_buffer();
  } else {
    operand_ = PutOrPoison(client, contents, storage, kGuardBytes);
    *output_.mutable_buffer() = operand_.buffer();
    if (operand_.has_window()) *output_.mutable_window() = operand_.window();
  }
}

Dense Destination::Fetch(const v1::Matrix& reply) const {
  const bool in_reply = output_.has_reply();
  const bool as_numbers = reply.values_size() + reply.integers_size() > 0;
  if (shape_.size() != 0 &&
      (reply.has_buffer() == in_reply || as_numbers != (storage_.place == Place::kNumbers) ||
       (output_.has_buffer() && reply.buffer().id() != output_.buffer().id()))) {
    throw std::runtime_error(absl::StrCat("the result is in the wrong place: ", Brief(reply)));
  }
  const Layout layout = LayoutOf(shape_, storage_);
  std::string bytes = SourceBytes(*client_, reply);
  Dense result = Gather(type_, shape_, layout, bytes);
  Require(Mismatch(Read(*client_, reply), result), "as the reply describes it");

  // Scales follow the elements of a quantized result.
  if (reply.has_scales()) bytes.resize(Bytes(type_, layout.End()));
  const char filler = output_.has_buffer() ? kPoison : '\0';
  ForEach(shape_, [&](At at) {
    const int64_t size = Bytes(type_, 1);
    bytes.replace(layout.Index(at) * Bits(type_) / 8, size, size, filler);
  });
  Require(ByteMismatch(bytes, std::string(bytes.size(), filler)), "outside the result");
  return result;
}

}  // namespace gemmd::test
