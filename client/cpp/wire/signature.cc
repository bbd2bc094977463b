// Structs are taken apart by position, so that a new field stops the build until it is added here.
#include "client/cpp/wire/signature.h"

namespace gemmd::client {

void Signature::Append(const std::string& text) {
  Append(text.size());
  text.copy(Extend(text.size()), text.size());
}

void Signature::Append(const Window& window) {
  const auto& [row, col, rows, cols] = window;
  Add(row, col, rows, cols);
}

void Signature::Append(const CuteLayout& layout) {
  const auto& [row_shape, row_stride, col_shape, col_stride, swizzle] = layout;
  for (const auto* mode : {&row_shape, &row_stride, &col_shape, &col_stride}) {
    Append(mode->size());
    for (const int64_t number : *mode) Append(number);
  }
  Add(swizzle.bits, swizzle.base, swizzle.shift);
}

void Signature::Append(const Matrix& matrix) {
  const auto& [type, rows, cols, source, order, leading_dimension, batch_count, batch_stride,
               window, scales, interleave, cute_layout] = matrix;
  Add(static_cast<uint8_t>(source.index()), type);
  if (!matrix && !type) return;  // It is absent.
  Add(rows, cols, order, leading_dimension, batch_count, batch_stride, window, interleave,
      scales != nullptr, cute_layout != nullptr);
  if (const auto* bytes = std::get_if<Bytes>(&source)) Append(bytes->size());
  if (const auto* value = std::get_if<ValueRef>(&source)) Append(value->name);
  if (const auto* buffer = std::get_if<BufferRef>(&source)) {
    Add(buffer->id, buffer->name, buffer->offset);
  }
  if (scales) {
    const auto& [recipe, orientation, layout, factors, multiplier] = *scales;
    Add(recipe, orientation, layout, factors, multiplier);
  }
  if (cute_layout) Append(*cute_layout);
}

void Signature::Append(const Scalar& scalar) {
  Append(static_cast<uint8_t>(scalar.index()));
  const auto append = [this]<typename T>(const T& value) {
    if constexpr (std::is_same_v<T, std::complex<double>>) {
      Add(value.real(), value.imag());
    } else if constexpr (!std::is_same_v<T, std::monostate>) {
      Append(value);
    }
  };
  std::visit(append, scalar);
}

}  // namespace gemmd::client
