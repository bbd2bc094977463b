// The wire's View: an array of up to 8 axes, laid over the elements of a packed, row-major matrix.
#pragma once

#include <cstdint>
#include <optional>

#include <absl/status/statusor.h>

#include "gemmd/layout_ops.h"
#include "gemmd/v1/matrix.pb.h"
#include "server/decode/field.h"
#include "server/program/view.h"

namespace gemmd::server {

class ArrayView {
 public:
  // Proves that every element of the view is one of `matrix`, whose strides do not matter yet.
  static absl::StatusOr<ArrayView> Read(const v1::View& view, const Layout& matrix,
                                        const Field& field);

  // The batch of matrices that an op sees, packed and row-major.
  const Layout& shape() const { return shape_; }

  // The rest is for a view that is not empty.

  // The places of all members' rows, and of their columns, counted from the first element.
  NestedLayout Nested() const;

  // Its place in `matrix`, which is packed and row-major, if a stride for each of the batch, the
  // rows and the columns can say it. Unless `any_strides`, it must be row- or column-major as well.
  std::optional<View> Within(const View& matrix, bool any_strides) const;
  // The op that fills `copy`, which has the layout of `shape()`, from `matrix`; or, if it `packs`,
  // the reverse.
  ops::Rearrange<View> Copy(const View& copy, const View& matrix, bool packs) const;

 private:
  using Mode = NestedAxis::Mode;

  Layout shape_;
  int64_t offset_ = 0;  // In elements.
  int64_t span_ = 0;    // From the first element to the last.
  NestedAxis batch_;    // In as few modes as its strides allow.
  Mode rows_;
  Mode cols_;
};

}  // namespace gemmd::server
