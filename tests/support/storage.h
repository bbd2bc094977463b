// Puts reference matrices into requests and buffers in any layout, and takes results out again.
// Functions throw when a call fails or a result is not stored as it was asked to be.
#pragma once

#include <cstdint>
#include <string>

#include "tests/reference/dense.h"
#include "tests/reference/scales.h"
#include "tests/support/client.h"

namespace gemmd::test {

// Fills whatever must not be read or written. It is NaN in every float that has one.
inline constexpr char kPoison = '\xFF';

enum class Place {
  kInline,     // `data`.
  kNumbers,    // `values` or `integers`.
  kBuffer,     // A buffer without a description.
  kDescribed,  // A described buffer, which the request names and no more.
  kNewBuffer,  // For results only.
};

// Sizes are in elements.
struct Storage {
  Place place = Place::kInline;
  bool column_major = false;
  int64_t pad = 0;           // Added to the leading dimension.
  int64_t gap = 0;           // Added to the batch stride.
  bool interleaved = false;  // The members of a batch lie side by side.
  int64_t offset = 0;        // From the start of a kBuffer.
  int64_t margin = 0;        // Makes it a window, with this much around it on every side.
};

inline constexpr Storage kResident = {.place = Place::kBuffer};

enum class ScaleForm {
  kTransformerEngine,  // No shape given.
  kUnpadded,
  kPadded,
  kTransposed,  // Unpadded, in column-major order, with a leading dimension.
  kSwizzled,
};

// The elements, packed in row-major order.
std::string Pack(const Dense& matrix);

// An operand.
v1::Matrix Put(const Client& client, const Dense& matrix, Storage storage = {});
// The scales are inline if the elements are, and else in buffers of their own.
v1::Matrix Put(const Client& client, const Quantized& matrix, Storage storage, ScaleForm form);

// The elements of a fully described matrix, ignoring its scales.
Dense Read(const Client& client, const v1::Matrix& matrix);

// The bytes of a packed matrix.
std::string ReadBytes(const Client& client, const v1::Matrix& matrix);

// What is wrong with the scales and the multiplier of a quantized result, or "".
std::string ScalesMismatch(const Client& client, const v1::Scales& got, const Quantized& want,
                           bool swizzled);

// Room for one result. An existing buffer is poisoned, and reaches past the result.
class Destination {
 public:
  Destination(const Client& client, Type type, Shape shape, Storage storage = {});
  // The result replaces `contents`, which operand() names.
  Destination(const Client& client, const Dense& contents, Storage storage);

  const v1::Output& output() const { return output_; }
  const v1::Matrix& operand() const { return operand_; }

  // The result that `reply` describes, which must be where and how it was asked for, with the
  // bytes between and around its elements untouched (or zero).
  Dense Fetch(const v1::Matrix& reply) const;

 private:
  const Client* client_;
  Type type_;
  Shape shape_;
  Storage storage_;
  v1::Output output_;
  v1::Matrix operand_;
};

}  // namespace gemmd::test
