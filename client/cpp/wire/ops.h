// Each op's way to its message and back, and what those are written with. An op is added in ops.cc.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>

#include "client/cpp/wire/decode.h"
#include "client/cpp/wire/encode.h"

namespace gemmd::client {

// Public enums have the API's numbers; see mirrors.cc.
template <typename Wire, typename Enum>
Wire As(Enum value) {
  return static_cast<Wire>(value);
}

// A matrix without elements needs no source.
inline bool IsGiven(const Matrix& matrix) { return matrix || matrix.type; }

// Roughly how large a matrix is; zeros where only the server knows. It chooses how a result
// travels, and so affects speed alone.
struct Guess {
  double batch = 1;
  double rows = 0;
  double cols = 0;
  int bits = 0;

  Guess After(Transpose transpose) const {
    const bool swaps =
        transpose == Transpose::kTranspose || transpose == Transpose::kConjugateTranspose;
    return swaps ? Guess{batch, cols, rows, bits} : *this;
  }
  Guess Of(int new_bits) const { return {batch, rows, cols, new_bits}; }
  // What both broadcast to.
  Guess With(const Guess& other) const {
    return {std::max(batch, other.batch), std::max(rows, other.rows), std::max(cols, other.cols),
            std::max(bits, other.bits)};
  }
  double& Along(Axis axis) { return axis == Axis::kRows ? rows : cols; }
};

// Writes operands and outputs, and lists them in a manifest. `name` is the field's, for messages.
class Encoder {
 public:
  using Kind = HostOperand::Kind;

  void Put(const Matrix& matrix, v1::Matrix& field, const char* name, Kind kind = Kind::kShaped);
  void Put(const Scalar& scalar, v1::Scalar& field, const char* name);
  void Put(const Quantization& quantization, v1::Quantization& field);
  void Put(const Output& output, v1::Output& field, Guess size);
  // Guesses take `open_rows` for the number of rows, if that is open.
  void Put(const ProgramInput& input, v1::ProgramInput& field, int64_t open_rows);

  Guess Size(const Matrix& matrix) const;

  Manifest manifest;
  // Of the op at hand.
  int op = 0;
  std::optional<int64_t> batch_count;
  DataType scale_type = DataType::kU8;

 private:
  std::unordered_map<std::string_view, Guess> named_;
};

// Reads an op's results, in the order that the encoder was given its outputs. Throws Error.
class Decoder {
 public:
  Decoder(Part part, Leases& leases, Fetches& fetches)
      : part_(part), leases_(leases), fetches_(fetches) {}

  Matrix Take(const v1::Matrix& field);
  Matrix TakeIf(bool present, const v1::Matrix& field) { return present ? Take(field) : Matrix(); }
  Scales Take(const v1::Scales& field);

  std::span<const ResultSlot> slots;  // What is left of the op at hand.

 private:
  const Part part_;
  Leases& leases_;
  Fetches& fetches_;
};

// These two require that `op` is no ProgramInput.
void EncodeOp(Encoder& encoder, const AnyOp& op, v1::Op& field);
void DecodeOp(Decoder& decoder, const AnyOp& op, const v1::OpResult& field,
              std::vector<AnyResult>& results);

}  // namespace gemmd::client
