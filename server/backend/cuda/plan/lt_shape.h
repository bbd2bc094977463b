// A product in cuBLAS's terms. Needs no CUDA, so that planning can be tested anywhere.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "server/program/dataflow.h"

namespace gemmd::server {

// Everything that cuBLASLt's choice of algorithm depends on. Matrices are column-major.
struct LtShape {
  enum class Turn : int64_t { kNone, kTranspose, kConjugateTranspose };

  struct Matrix {
    int64_t type = 0;  // A DataType; 0 if the matrix is absent.
    int64_t ld = 0;
    int64_t batch_stride = 0;
    int64_t alignment = 0;  // In bytes, of every member of the batch.

    explicit operator bool() const { return type != 0; }
    DataType data_type() const { return static_cast<DataType>(type); }
    bool operator==(const Matrix&) const = default;
  };

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batch = 0;
  Matrix a, b, c, d, bias, pre_activation;
  Turn turn_a = Turn::kNone;
  Turn turn_b = Turn::kNone;
  DataType accumulator = DataType::kF32;
  Precision precision{};
  Activation activation{};
  Recipe recipe_a{};
  Recipe recipe_b{};
  bool scalars_on_device = false;
  bool adds_in_place = false;  // See AddsInItsStore.
  bool by_address = false;     // The members of the batch are given by arrays of addresses.

  bool operator==(const LtShape&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const LtShape& shape) {
    static_assert(std::has_unique_object_representations_v<LtShape>);
    return Hash::combine(std::move(hash),
                         std::string_view(reinterpret_cast<const char*>(&shape), sizeof(shape)));
  }
};

// A cublasLtMatmulAlgo_t.
using LtAlgorithm = std::array<uint64_t, 8>;

// Answers whether cuBLASLt takes a shape, and how.
class LtOracle {
 public:
  virtual ~LtOracle() = default;
  virtual std::optional<LtAlgorithm> Find(const LtShape& shape) = 0;
};

// The leading dimension, if cuBLAS can take the view as a column-major matrix.
std::optional<int64_t> ColumnMajorLd(const Layout& layout);
// Whether its members start, and its columns or rows are spaced, at multiples of 16 bytes.
bool IsVectorAligned(const View& view);

// Whether Hopper's kernels would round the product to 16 bits and then have the store add it to C.
// They do not if beta is on the device.
bool AddsInItsStore(const ops::Arithmetic<View>& arithmetic, const Product& product);

// The product as one call, with D column-major; nothing if that would change its meaning or the
// manual does not allow it. Scales must be in the very layouts that cuBLASLt reads, and
// coefficients either both numbers or both F32 matrices.
std::optional<LtShape> ShapeForLt(const ops::Arithmetic<View>& arithmetic, const Product& product);

}  // namespace gemmd::server
