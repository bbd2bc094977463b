// Views, and the ops of array.proto, as plain loops.
#pragma once

#include <optional>
#include <vector>

#include "gemmd/v1/array.pb.h"
#include "tests/reference/product.h"

namespace gemmd::test {

using Axis = v1::Axis;
inline constexpr Axis kRows = v1::AXIS_ROWS;
inline constexpr Axis kColumns = v1::AXIS_COLUMNS;
inline constexpr Axis kAxes[] = {kRows, kColumns};

// The extent or the index that `axis` stands for.
inline int64_t& Along(Axis axis, Shape& shape) { return axis == kRows ? shape.rows : shape.cols; }
inline int64_t& Along(Axis axis, At& at) { return axis == kRows ? at.i : at.j; }
inline Shape WithLength(Shape shape, Axis axis, int64_t length) {
  Along(axis, shape) = length;
  return shape;
}

// For each element of a view of a matrix of `size` elements, its number in the matrix, as I64.
Dense NumbersOf(const v1::View& view, int64_t size);
// Throws if the view leaves the matrix.
Dense Through(const v1::View& view, const Dense& matrix);

Type DefaultType(v1::Reduction reduction, Type input);
Expected Reduce(v1::Reduction reduction, const Dense& input, Axis axis, Type type);

struct LayerTerms {
  std::optional<Dense> weight;
  std::optional<Dense> bias;
  Real epsilon = 1e-5;
};

Expected Normalize(v1::Normalization normalization, const Dense& input, Axis axis, Type type,
                   const LayerTerms& layer = {});

// In these two, a negative index counts from the end.
Dense Gather(const Dense& input, const Dense& indices, Axis axis);
Dense Scatter(Dense input, const Dense& indices, const Dense& updates, Axis axis);

Dense Concatenate(const std::vector<Dense>& inputs, Axis axis, Type type);

struct AttentionTerms {
  Dense query;
  Dense key;
  Dense value;
  std::optional<Dense> mask;
  std::optional<int64_t> causal_offset;
  std::optional<double> scale;
};

Expected Attend(const AttentionTerms& terms, Type type);

}  // namespace gemmd::test
