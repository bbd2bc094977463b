// Turns a short description of a product into a request with random operands, and checks the reply.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/reference/product.h"
#include "tests/support/storage.h"

namespace gemmd::test {

struct Size {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
};

// The GPU plans differently from m * n * k = 2^21, and again where rows are not on 16 bytes.
inline constexpr Size kTiny = {5, 7, 3};
inline constexpr Size kRagged = {37, 70, 45};
inline constexpr Size kSmallAligned = {32, 48, 64};
inline constexpr Size kLargeAligned = {160, 144, 256};
inline constexpr Size kLargeOdd = {131, 133, 255};

struct OperandCase {
  Type type = kF32;
  Storage storage;
  v1::Transpose transpose = v1::TRANSPOSE_UNSPECIFIED;
  bool broadcast = false;  // One matrix for the whole batch.
  Recipe recipe = kNoRecipe;
  bool columnwise = false;  // As stored.
  ScaleForm scales = ScaleForm::kTransformerEngine;
};

enum class Bias { kNone, kPerColumn, kPerRow };

struct GemmCase {
  Size size;
  int64_t batch = 1;
  Values values = Values::kSmallIntegers;
  OperandCase a;
  OperandCase b;
  OperandCase d;
  std::optional<OperandCase> c;
  bool in_place = false;  // C is D, which must be in an existing buffer.
  Number alpha = 1;
  Number beta = 0;
  Bias bias = Bias::kNone;
  std::optional<OperandCase> bias_operand;  // Unset: inline, of D's type.
  v1::Activation activation = v1::ACTIVATION_UNSPECIFIED;
  std::optional<OperandCase> pre_activation;
  bool tf32 = false;
  // With amax. The F32 values must be exact, so that the result can be checked bit for bit.
  std::optional<v1::Quantization> quantization;
};

struct Types {
  Type a;
  Type b;
  Type d;
};

inline GemmCase Plain(Size size, Types types, Values values = Values::kSmallIntegers) {
  return {.size = size, .values = values, .a = {types.a}, .b = {types.b}, .d = {types.d}};
}

// An operand as it is sent, and its values after decoding and transposing.
struct Operand {
  v1::Matrix matrix;
  Dense values;
};

// `shape` is that after the transpose.
Operand RandomOperand(const Client& client, const OperandCase& operand, Shape shape, Values values,
                      Rng& rng);

class Product {
 public:
  // Puts resident operands on the server. A and B are random unless given.
  Product(const Client& client, const GemmCase& gemm, Rng& rng,
          const std::optional<Operand>& a = std::nullopt,
          const std::optional<Operand>& b = std::nullopt);

  // For a batch of 1.
  const v1::GemmRequest& request() const { return request_; }
  v1::GemmStridedBatchedRequest StridedRequest() const;

  // What is wrong with the reply, with the request and the kernel; or "".
  std::string Mismatch(const v1::GemmResponse& response) const;
  std::string Mismatch(const v1::GemmStridedBatchedResponse& response) const;

  // Calls Gemm, or GemmStridedBatched for a batch, and returns the mismatch or the failure.
  std::string Run() const;

 private:
  std::string ResultMismatch(const v1::GemmResponse& response) const;

  const Client* client_;
  GemmCase case_;
  v1::GemmRequest request_;
  std::optional<Destination> d_;
  std::optional<Destination> pre_activation_;
  Expected want_d_;
  Expected want_pre_activation_;
};

// Runs products that share their scalars, transposes and epilogue as one GemmArray call, and
// returns the first mismatch or the failure.
std::string RunArray(const Client& client, const std::vector<Product>& products);

}  // namespace gemmd::test
