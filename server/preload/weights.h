// How the tensors of a checkpoint become matrices. A pure function.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "server/preload/inventory.h"
#include "server/program/view.h"

namespace gemmd::server {

// One buffer: a matrix and then, if it is quantized, its scales and its multiplier.
struct Weight {
  enum class Change : uint8_t { kNone, kToF32, kToF32Reciprocal, kToF32Over127 };
  struct Part {
    const StoredTensor* tensor;
    int64_t offset;  // In the buffer.
    Change change;
  };

  std::string name;
  Operand description;
  int64_t bytes = 0;
  std::vector<Part> parts;
  // The description is right only if these, such as zero points, hold nothing but zeros.
  std::map<std::string, const StoredTensor*> zeros;
};

struct Weights {
  std::vector<Weight> served;  // In order of name.
  LeftOut left_out;
};

// Joins quantized tensors with their scales, by the names that published checkpoints use. Every
// other tensor is a weight by itself, unless it may be the elements of a format that gemmd lacks:
// those would give wrong products, and are left out. A matrix that has scales, but that cannot be
// described in full, is an error. The weights point into `inventory`. Errors read well after the
// folder's name.
absl::StatusOr<Weights> AssembleWeights(const Inventory& inventory);

}  // namespace gemmd::server
