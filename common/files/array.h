// Arrays as tensor files hold them.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "gemmd/data_type.h"

namespace gemmd::files {

// A file cannot be read or written. The message names the cause.
class FileError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Packed, little-endian elements, which need not be aligned.
struct Array {
  DataType type = DataType::kF32;
  std::vector<int64_t> shape;
  bool column_major = false;  // Only with two axes.
  std::string_view bytes;
  // Keeps `bytes` alive. Null when a parser has left them in the memory that it was given.
  std::shared_ptr<const void> owner;
};

// The size of an array. Throws FileError if an extent is negative or the size is absurd.
inline int64_t BytesOf(DataType type, const std::vector<int64_t>& shape) {
  constexpr int64_t kMostElements = int64_t{1} << 56;
  int64_t nonzero = 1;
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > kMostElements / nonzero) {
      throw FileError("its shape has an impossible extent, " + std::to_string(extent));
    }
    empty = empty || extent == 0;
    if (extent != 0) nonzero *= extent;
  }
  return empty ? 0 : gemmd::BytesOf(type, nonzero);
}

[[noreturn]] inline void ThrowTruncated(std::string_view part, uint64_t needed, uint64_t present) {
  throw FileError("it is truncated: " + std::string(part) + " needs " + std::to_string(needed) +
                  " bytes but only " + std::to_string(present) + " are there");
}

// Throws FileError if a boolean is neither 0 nor 1.
inline void CheckElements(const Array& array) {
  if (array.type != DataType::kBool) return;
  const size_t index = array.bytes.find_first_not_of(std::string_view("\0\1", 2));
  if (index == std::string_view::npos) return;
  throw FileError("its booleans must be 0 or 1, but one is " +
                  std::to_string(static_cast<uint8_t>(array.bytes[index])));
}

// The unsigned little-endian number that up to 8 bytes hold.
inline uint64_t LittleEndian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i)
    value |= uint64_t{static_cast<uint8_t>(bytes[i])} << 8 * i;
  return value;
}

}  // namespace gemmd::files
