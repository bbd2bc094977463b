// Element formats. Usable from host and device code.
#pragma once

#include <cstdint>
#include <string_view>

namespace gemmd {

// The numbers are those of the API's DataType.
enum class DataType : uint8_t {
  kF64 = 1,
  kF32,
  kF16,
  kBF16,
  kF8E4M3,
  kF8E5M2,
  kF8E8M0,
  kF4E2M1,  // Two to a byte, the even-indexed element in the low nibble.
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kC64,
  kC128,
};

constexpr int BitsOf(DataType type) {
  using enum DataType;
  if (type == kC128) return 128;
  if (type == kF64 || type == kI64 || type == kC64) return 64;
  if (type == kF32 || type == kI32) return 32;
  if (type == kF16 || type == kBF16 || type == kI16) return 16;
  return type == kF4E2M1 ? 4 : 8;
}

// The bytes that `count` adjacent elements occupy.
constexpr int64_t BytesOf(DataType type, int64_t count) {
  return type == DataType::kF4E2M1 ? (count + 1) / 2 : count * (BitsOf(type) / 8);
}

constexpr bool IsInteger(DataType type) { return type >= DataType::kI8 && type <= DataType::kU8; }
constexpr bool IsComplex(DataType type) { return type >= DataType::kC64; }
constexpr bool IsFp8(DataType type) {
  return type == DataType::kF8E4M3 || type == DataType::kF8E5M2;
}
// F64, F32, F16 or BF16.
constexpr bool IsWideFloat(DataType type) { return type <= DataType::kBF16; }

// "f32", "bf16", "f8_e4m3", ...
constexpr std::string_view NameOf(DataType type) {
  constexpr std::string_view kNames[] = {"f64",     "f32",     "f16",     "bf16", "f8_e4m3",
                                         "f8_e5m2", "f8_e8m0", "f4_e2m1", "i8",   "i16",
                                         "i32",     "i64",     "u8",      "c64",  "c128"};
  return kNames[static_cast<int>(type) - 1];
}

}  // namespace gemmd
