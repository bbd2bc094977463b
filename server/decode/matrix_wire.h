// The rules for a Matrix and its Scales that hold wherever its bytes come from.
#pragma once

#include <cstdint>
#include <optional>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "gemmd/v1/matrix.pb.h"
#include "server/decode/field.h"
#include "server/decode/nested_wire.h"
#include "server/program/view.h"

namespace gemmd::server {

// The parts of a quantized matrix in one buffer start at multiples of this.
inline constexpr int64_t kPartAlignment = 256;

// What a Matrix's unset fields mean in the place where it is used, and what that place can take.
struct Defaults {
  std::optional<DataType> type;
  int64_t batch = 1;
  // Inline bytes that are just one member's mean a batch of 1 rather than `batch`.
  bool single_if_short = false;
  std::optional<Layout> shape;  // With its order, for unset rows and cols.
  bool each_extent = false;     // Whether `shape` also serves when only one of them is unset.
  bool any_strides = false;     // Otherwise a view that is neither row- nor column-major is copied.
  bool booleans = false;        // Otherwise they come as U8.
};

// The layout that a matrix's own fields give to its elements, which have no place yet.
absl::StatusOr<Stored> DeclaredLayout(const v1::Matrix& matrix, const Defaults& defaults,
                                      const Field& field);

// Finds the bytes of a matrix that has no scales.
using Locator =
    absl::FunctionRef<absl::StatusOr<View>(const v1::Matrix&, const Defaults&, const Field&)>;

// Reads the recipe, orientation and layout of a Scales or a Quantization into `operand`.
absl::Status ReadRecipe(int recipe, int orientation, int layout, const Field& field,
                        Operand& operand);
absl::Status CheckElementType(const Operand& operand, const Field& field);

// Between a lines x blocks view and the wire's compact scales, which are shaped like the data.
template <typename M>
M LikeData(const M& scales, bool columnwise) {
  return columnwise ? Transposed(scales) : scales;
}

// The scale array, as lines x blocks, of an operand that has its recipe and shape. With
// `any_whole_tiles`, compact scales may have any padded shape.
absl::StatusOr<View> ReadScaleArray(const v1::Matrix& matrix, const Operand& operand,
                                    const Field& field, Locator locate,
                                    bool any_whole_tiles = false);

// A 1 x 1 F32 for each of `batch` members.
absl::StatusOr<View> ReadFactor(const v1::Matrix& matrix, int64_t batch, const Field& field,
                                Locator locate);

// `elements` with their scales. `field` is the matrix.
absl::StatusOr<Operand> ReadScaled(const View& elements, const v1::Scales& scales,
                                   const Field& field, Locator locate);

void DescribeRecipe(const Operand& operand, v1::Scales& scales);
// Describes an operand, calling `add_source` for the elements, the scales and the multiplier.
void Describe(const Operand& operand, v1::Matrix& matrix,
              absl::FunctionRef<void(const View&, v1::Matrix&)> add_source);
// The same for an operand that lies in one buffer.
void DescribeResident(const Operand& operand, const std::string& buffer_id, v1::Matrix& matrix);

}  // namespace gemmd::server
