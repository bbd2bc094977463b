// Between the wire's interleaved and CuTe orders, and packings.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "gemmd/v1/matrix.pb.h"
#include "server/decode/field.h"
#include "server/decode/geometry.h"
#include "server/program/nested_storage.h"

namespace gemmd::server {

// A matrix as it lies in memory. With a packing, its `elements` are the array that holds them.
struct Stored : Operand {
  std::shared_ptr<const NestedStorage> packing;
};

// The matrix with its own shape, as ops see it. Where it is packed, its elements have no place yet.
Operand Logical(const Stored& stored);

// As MakeLayout, for any order. The elements have no place yet. With `shape_from_layout`, an extent
// of 0 is unset, and a CuTe layout supplies it.
absl::StatusOr<Stored> Arrange(const Layout& natural, const Geometry& geometry, const Field& field,
                               bool shape_from_layout = false);

// Refuses any part of `geometry` that is set and contradicts `known`.
absl::Status CheckAgrees(const Geometry& geometry, const Stored& known, const Field& field);

// Turns the description of an array into that of the matrix which `packing`, if any, puts in it.
void DescribePacking(const NestedStorage* packing, v1::Matrix& matrix);

}  // namespace gemmd::server
