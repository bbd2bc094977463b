// The path of a field in a request, such as ops[2].gemm.b.rows, and errors about it.
#pragma once

#include <array>
#include <cstdint>

#include <absl/status/statusor.h>

#include "server/base/errors.h"

namespace gemmd::server {

// Cheap to extend and to copy: it becomes text only when there is an error.
class Field {
 public:
  // `name` is a string literal.
  Field operator/(const char* name) const {
    Field field = *this;
    field.names_.at(field.depth_++) = name;
    return field;
  }
  Field operator[](int64_t index) const {
    Field field = *this;
    field.ordinals_.at(depth_ - 1) = static_cast<int32_t>(index + 1);
    return field;
  }

  template <typename Sink>
  friend void AbslStringify(Sink& sink, const Field& field) {
    for (int i = 0; i < field.depth_; ++i) {
      sink.Append(absl::StrCat(i > 0 ? "." : "", field.names_[i]));
      if (field.ordinals_[i] > 0) sink.Append(absl::StrCat("[", field.ordinals_[i] - 1, "]"));
    }
  }

 private:
  static constexpr int kDeepest = 10;

  std::array<const char*, kDeepest> names_ = {};
  std::array<int32_t, kDeepest> ordinals_ = {};  // An index plus one, or 0 for none.
  int depth_ = 0;
};

// An INVALID_ARGUMENT whose message is the field and then `parts`.
template <typename... Parts>
absl::Status Invalid(const Field& field, const Parts&... parts) {
  return Error(Reason::kInvalidField, field, " ", parts...);
}

// Puts the field in front of an error that reads as the rest of a sentence about it.
inline absl::Status About(const Field& field, const absl::Status& status) {
  return status.ok() ? status : Error(ReasonOf(status), field, " ", status.message());
}

// The value of a wire enum as our enum with the same numbers. Proto3 lets any number through.
template <typename Ours>
absl::StatusOr<Ours> EnumIn(int value, int first, int last, const Field& field) {
  if (value >= first && value <= last) return static_cast<Ours>(value);
  if (value == 0) return Invalid(field, "is unset; it is required");
  return Invalid(field, "is ", value, "; this server knows the values up to ", last);
}

}  // namespace gemmd::server
