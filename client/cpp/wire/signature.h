// Tells whether two calls differ in anything but the elements of their host matrices.
#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include <absl/container/inlined_vector.h>

#include "gemmd/matrix.h"

namespace gemmd::client {

// Far cheaper to make than a message, and it keeps no buffer alive. It takes no views.
class Signature {
 public:
  template <typename... Fields>
  void Add(const Fields&... fields) {
    (Append(fields), ...);
  }

  std::string_view text() const { return {bytes_.data(), size_}; }

 private:
  template <typename T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  void Append(T value) {
    std::memcpy(Extend(sizeof(value)), &value, sizeof(value));
  }
  template <typename T>
  void Append(const std::optional<T>& value) {
    Append(value.has_value());
    if (value) Append(*value);
  }
  void Append(const std::string& text);
  void Append(const Window& window);
  void Append(const CuteLayout& layout);
  void Append(const Matrix& matrix);
  void Append(const Scalar& scalar);

  char* Extend(size_t count) {
    size_ += count;
    if (size_ > bytes_.size()) bytes_.resize(2 * size_);
    return bytes_.data() + size_ - count;
  }

  absl::InlinedVector<char, 512> bytes_ = absl::InlinedVector<char, 512>(512);
  size_t size_ = 0;
};

}  // namespace gemmd::client
