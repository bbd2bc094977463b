#include "server/decode/numbers_wire.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "common/tensor/elements.h"

namespace gemmd::server {
namespace {

// A complex array is an array of twice as many reals.
DataType PartType(DataType type) {
  if (!IsComplex(type)) return StoredType(type);
  return type == DataType::kC64 ? DataType::kF32 : DataType::kF64;
}

Tensor RowOver(std::string& bytes, DataType type, int64_t count) {
  return {Layout::RowMajor(type, 1, count), bytes.data()};
}

}  // namespace

absl::StatusOr<absl::Cord> EncodeNumbers(const v1::Matrix& matrix, DataType type,
                                         const Field& field) {
  auto is_truth = [](auto value) { return value == 0 || value == 1; };
  if (type == DataType::kBool && !(std::ranges::all_of(matrix.integers(), is_truth) &&
                                   std::ranges::all_of(matrix.values(), is_truth))) {
    return Invalid(field / (matrix.values().empty() ? "integers" : "values"),
                   "has a number that is neither 0 nor 1, which bool cannot hold");
  }
  if (!matrix.integers().empty() && !IsInteger(StoredType(type))) {
    return Invalid(field / "integers", "is set, but the type is ", NameOf(type), "; use values");
  }
  type = PartType(type);
  const int count = matrix.values_size() + matrix.integers_size();
  std::string bytes(BytesOf(type, count), '\0');
  const Tensor row = RowOver(bytes, type, count);

  for (int i = 0; i < matrix.integers_size(); ++i) {
    const auto value = static_cast<uint64_t>(matrix.integers(i));
    Store(row, 0, 0, i, value);
    if (Load<uint64_t>(row, 0, 0, i) != value) {
      return Invalid((field / "integers")[i], "is ", matrix.integers(i), ", which ", NameOf(type),
                     " cannot hold");
    }
  }
  const bool must_be_exact = IsInteger(type) || type == DataType::kF8E8M0;
  for (int i = 0; i < matrix.values_size(); ++i) {
    const double value = matrix.values(i);
    Store(row, 0, 0, i, value);
    if (!must_be_exact) continue;
    // The largest I64 reads back as 2^63, which it is not.
    const auto stored = Load<double>(row, 0, 0, i);
    if (std::isnan(stored) ? !std::isnan(value)
                           : stored != value || (IsInteger(type) && value >= 0x1p63)) {
      return Invalid((field / "values")[i], "is ", value, ", which ", NameOf(type), " cannot hold");
    }
  }
  return absl::Cord(std::move(bytes));
}

void DecodeNumbers(absl::Cord bytes, v1::Matrix& matrix) {
  const DataType type = PartType(static_cast<DataType>(matrix.type()));
  std::string flat(bytes);
  bytes.Clear();
  const int64_t count = std::ssize(flat) * 8 / BitsOf(type);
  const Tensor row = RowOver(flat, type, count);
  for (int64_t i = 0; i < count; ++i) {
    if (type == DataType::kI64) {
      matrix.add_integers(static_cast<int64_t>(Load<uint64_t>(row, 0, 0, i)));
    } else {
      matrix.add_values(Load<double>(row, 0, 0, i));
    }
  }
}

}  // namespace gemmd::server
