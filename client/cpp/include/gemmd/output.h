// What a result looks like and where it goes. See Output in gemmd/v1/matrix.proto.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "gemmd/matrix.h"

namespace gemmd {

// The result comes back to the caller, whatever its size.
struct ToHost {
  // Receives the stored elements, with zeros in any gaps between them; it must stay valid until the
  // call has completed. If it has no address, the library allocates the memory.
  std::span<std::byte> memory{};
};

// The result stays on the server, in a buffer that lives while a copy of the result does.
struct ToNewBuffer {
  // How long the buffer outlives a process that dies: from 1 second to 24 hours.
  std::chrono::milliseconds lease = std::chrono::minutes(10);
};

struct Output {
  std::optional<DataType> type{};  // Each op has a default.
  // Unset: to the host, unless the result has a name.
  std::variant<std::monostate, ToHost, BufferRef, ToNewBuffer, ViewRef> destination{};
  Order order = Order::kDefault;
  int64_t leading_dimension = 0;
  std::optional<int64_t> batch_stride{};
  std::optional<Window> window{};  // Of a described buffer.
  std::string name{};              // For Matrix::Value.
  int32_t interleave = 0;
  std::shared_ptr<const CuteLayout> cute_layout{};

  // Writes the result, packed and row-major, into the caller's memory.
  template <Element T>
  static Output Into(std::span<T> memory) {
    return {kDataTypeOf<T>, ToHost{std::as_writable_bytes(memory)}};
  }
  // Overwrites `matrix`, or its window or view. Throws unless it lies in a buffer.
  static Output Over(const Matrix& matrix);
  static Output InLayout(CuteLayout layout) {
    return {.cute_layout = std::make_shared<const CuteLayout>(std::move(layout))};
  }
  static Output Resident() { return {.destination = ToNewBuffer{}}; }
  static Output Named(std::string name) { return {.name = std::move(name)}; }
};

// How to quantize a result. The element format is the output's type.
struct Quantization {
  Recipe recipe = Recipe::kNone;
  Orientation orientation = Orientation::kRowwise;
  ScaleLayout layout = ScaleLayout::kCompact;
  std::optional<bool> power_of_two{};
  float amax_floor = 0;
  Matrix scale{};  // Optional: a calibrated scale.
};

}  // namespace gemmd
