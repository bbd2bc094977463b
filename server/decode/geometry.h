// Between the wire's type, shape, order and leading dimension, and strides.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "gemmd/v1/matrix.pb.h"
#include "server/decode/field.h"
#include "server/program/view.h"

namespace gemmd::server {

// Far beyond any memory, and far enough from 2^63 for padding, bytes and sums of a few.
inline constexpr double kMostElements = 0x1p50;

// The fields that a Matrix and an Output have in common, as they came.
struct Geometry {
  int type = 0;
  int order = 0;
  int64_t leading_dimension = 0;
  std::optional<int64_t> batch_stride;
  int64_t interleave = 0;
  const v1::CuteLayout* cute_layout = nullptr;

  template <typename Message>
  static Geometry Of(const Message& m) {
    return {m.type(),
            m.order(),
            m.leading_dimension(),
            m.has_batch_stride() ? std::optional(m.batch_stride()) : std::nullopt,
            m.interleave(),
            m.has_cute_layout() ? &m.cute_layout() : nullptr};
  }
};

absl::StatusOr<DataType> ReadType(int type, const Field& field);

// A layout with the type and shape of `natural` and the strides of `geometry`, whose order is
// row-major, column-major or by default that of `natural`. Its sizes are small enough that no
// arithmetic on them overflows.
absl::StatusOr<Layout> MakeLayout(const Layout& natural, const Geometry& geometry,
                                  const Field& field);

// Refuses a type, order or stride of such a `geometry` that is set and contradicts `known`.
absl::Status CheckStridesAgree(const Geometry& geometry, const Layout& known, const Field& field);

bool IsColumnMajor(const Layout& layout);
// The elements of a whole array with this layout, its padding included.
int64_t StoredElements(const Layout& layout);
// The most elements that an array with this layout may come with.
int64_t MostElements(const Layout& layout);

absl::StatusOr<Operand> ApplyWindow(const Operand& operand, const v1::Window& window,
                                    const Field& field);

// Sets everything about `matrix` but its source and scales.
void Describe(const Layout& layout, v1::Matrix& matrix);

// "4 x 8", or "3 x 4 x 8" for a batch.
std::string ShapeText(const Layout& layout);

// `view` with the batch, rows and columns of `shape`. Each of its own must be that, or 1.
absl::StatusOr<View> BroadcastTo(const Layout& shape, const View& view, const Field& field);

// The batch that operands of these batches broadcast to. `batch` starts as 1.
absl::Status JoinBatch(int64_t& batch, const View& view, const Field& field);

}  // namespace gemmd::server
