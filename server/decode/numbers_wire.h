// Between stored elements and a Matrix's `values` and `integers`.
#pragma once

#include <cstdint>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "gemmd/data_type.h"
#include "gemmd/v1/matrix.pb.h"
#include "server/decode/field.h"

namespace gemmd::server {

inline bool HasNumbers(const v1::Matrix& matrix) {
  return !matrix.values().empty() || !matrix.integers().empty();
}

// How many numbers stand for `elements` elements.
constexpr int64_t NumbersFor(DataType type, int64_t elements) {
  return IsComplex(type) ? 2 * elements : elements;
}

// The matrix's numbers as elements of `type`.
absl::StatusOr<absl::Cord> EncodeNumbers(const v1::Matrix& matrix, DataType type,
                                         const Field& field);

// Fills the matrix's `values`, or `integers` for I64, from elements of its type.
void DecodeNumbers(absl::Cord bytes, v1::Matrix& matrix);

}  // namespace gemmd::server
