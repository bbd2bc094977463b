// Element formats. Usable from host and device code.
#pragma once

#include <bit>
#include <cstdint>
#include <iterator>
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
  kBool,  // A byte that is 0 or 1. Kernels take it as its StoredType.
};

enum class TypeKind : uint8_t { kWideFloat, kFp8, kOtherFloat, kInteger, kComplex, kBool };

struct DataTypeInfo {
  DataType type;
  std::string_view name;
  int bits;
  TypeKind kind;
};

// A row for each type, in order.
inline constexpr DataTypeInfo kDataTypes[] = {
    {DataType::kF64, "f64", 64, TypeKind::kWideFloat},
    {DataType::kF32, "f32", 32, TypeKind::kWideFloat},
    {DataType::kF16, "f16", 16, TypeKind::kWideFloat},
    {DataType::kBF16, "bf16", 16, TypeKind::kWideFloat},
    {DataType::kF8E4M3, "f8_e4m3", 8, TypeKind::kFp8},
    {DataType::kF8E5M2, "f8_e5m2", 8, TypeKind::kFp8},
    {DataType::kF8E8M0, "f8_e8m0", 8, TypeKind::kOtherFloat},
    {DataType::kF4E2M1, "f4_e2m1", 4, TypeKind::kOtherFloat},
    {DataType::kI8, "i8", 8, TypeKind::kInteger},
    {DataType::kI16, "i16", 16, TypeKind::kInteger},
    {DataType::kI32, "i32", 32, TypeKind::kInteger},
    {DataType::kI64, "i64", 64, TypeKind::kInteger},
    {DataType::kU8, "u8", 8, TypeKind::kInteger},
    {DataType::kC64, "c64", 64, TypeKind::kComplex},
    {DataType::kC128, "c128", 128, TypeKind::kComplex},
    {DataType::kBool, "bool", 8, TypeKind::kBool},
};

namespace detail {

// Device code cannot index the table, so each column is packed into one number when compiling.
template <int kWidth, typename Column>
constexpr uint64_t PackColumn(Column column) {
  static_assert(kWidth * (std::size(kDataTypes) + 1) <= 64);
  uint64_t packed = 0;
  for (const DataTypeInfo& row : kDataTypes) {
    packed |= static_cast<uint64_t>(column(row)) << (kWidth * static_cast<int>(row.type));
  }
  return packed;
}

template <TypeKind kKind>
inline constexpr auto kTypesOfKind =
    static_cast<uint32_t>(PackColumn<1>([](const DataTypeInfo& row) { return row.kind == kKind; }));
inline constexpr uint64_t kLog2OfBits = PackColumn<3>(
    [](const DataTypeInfo& row) { return std::countr_zero(static_cast<unsigned>(row.bits)); });

template <TypeKind kKind>
constexpr bool IsOfKind(DataType type) {
  return (kTypesOfKind<kKind> >> static_cast<int>(type) & 1) != 0;
}

}  // namespace detail

constexpr int BitsOf(DataType type) {
  return 1 << (detail::kLog2OfBits >> (3 * static_cast<int>(type)) & 7);
}

// The bytes that `count` adjacent elements occupy.
constexpr int64_t BytesOf(DataType type, int64_t count) {
  return type == DataType::kF4E2M1 ? (count + 1) / 2 : count * (BitsOf(type) / 8);
}

constexpr bool IsInteger(DataType type) { return detail::IsOfKind<TypeKind::kInteger>(type); }
constexpr bool IsComplex(DataType type) { return detail::IsOfKind<TypeKind::kComplex>(type); }
constexpr bool IsFp8(DataType type) { return detail::IsOfKind<TypeKind::kFp8>(type); }
// F64, F32, F16 or BF16.
constexpr bool IsWideFloat(DataType type) { return detail::IsOfKind<TypeKind::kWideFloat>(type); }

// The type of numbers that has the same bytes.
constexpr DataType StoredType(DataType type) {
  return type == DataType::kBool ? DataType::kU8 : type;
}

// "f32", "bf16", "f8_e4m3", ... Host code only.
constexpr std::string_view NameOf(DataType type) {
  return kDataTypes[static_cast<int>(type) - 1].name;
}

}  // namespace gemmd
