// Everything that a server computes. The messages of the same names in gemmd/v1/*.proto give each
// field's meaning and default. Later releases add fields at the end: initialize these by name.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "gemmd/functions.h"
#include "gemmd/matrix.h"
#include "gemmd/output.h"

namespace gemmd {

enum class Transpose : uint8_t { kNone = 1, kTranspose, kConjugateTranspose, kConjugate };

// A result that was not asked for has no source.
struct GemmResult {
  Matrix d{};
  Matrix pre_activation{};
  Matrix amax{};
};

// D = activation(alpha * op(A) * op(B) + beta * C + bias). It is a strided batch if it or one of
// its operands has a batch count.
struct Gemm {
  using Result = GemmResult;

  Matrix a{};
  Matrix b{};
  Matrix c{};
  Scalar alpha{};  // Unset: 1.
  Scalar beta{};   // Unset: 0.
  Transpose transpose_a = Transpose::kNone;
  Transpose transpose_b = Transpose::kNone;
  Matrix bias{};
  Activation activation = Activation::kNone;
  Precision precision = Precision::kFull;
  Output output{};
  std::optional<Output> pre_activation{};
  std::optional<Quantization> quantization{};
  std::optional<Output> amax{};
  std::optional<int64_t> batch_count{};
};

struct GemmProblem {
  Matrix a{};
  Matrix b{};
  Matrix c{};
  Matrix bias{};
  Output output{};
  std::optional<Output> pre_activation{};
  std::optional<Output> amax{};
};

struct GemmArrayResult {
  std::vector<GemmResult> results{};
};

// Independent products, each anywhere and of any shape.
struct GemmArray {
  using Result = GemmArrayResult;

  std::vector<GemmProblem> problems{};
  Scalar alpha{};
  Scalar beta{};
  Transpose transpose_a = Transpose::kNone;
  Transpose transpose_b = Transpose::kNone;
  Activation activation = Activation::kNone;
  Precision precision = Precision::kFull;
  std::optional<Quantization> quantization{};
};

// Which experts each token goes to.
struct Routing {
  Matrix expert_ids{};  // Tokens x picks; -1 for none.
  Matrix weights{};     // Optional, and shaped alike: each token's products are weighted and added.
};

struct GemmGroupedResult {
  Matrix d{};
};

// Multiplies each row of op(A) by one of many matrices op(B). It takes `b` or `b_list`.
struct GemmGrouped {
  using Result = GemmGroupedResult;

  Matrix a{};
  Matrix b{};  // A batch.
  std::vector<Matrix> b_list{};
  Transpose transpose_a = Transpose::kNone;
  Transpose transpose_b = Transpose::kNone;
  std::variant<Matrix, Routing> grouping{};  // A Matrix has the size of each group of rows.
  Output output{};
};

// The scales of one quantized matrix of `rows` x `cols` elements.
struct ScaleTensor {
  int64_t rows = 0;
  int64_t cols = 0;
  Matrix scales{};
  Output output{};
};

enum class GroupPacking : uint8_t { kPadded = 1, kTight };

// The scales of several matrices, back to back.
struct ScaleGroup {
  int64_t count = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  Matrix member_rows{};
  Matrix member_cols{};
  Matrix scales{};
  GroupPacking packing = GroupPacking::kPadded;
  Output output{};
};

struct ScalesResult {
  std::vector<Scales> scales{};  // One for each tensor, or one for the group.
  int64_t inexact_scales = 0;    // Of BlockScalesToMxfp8.
};

// Compact scales to the tensor cores' tiles. These three ops take `tensors` or a `group`.
struct SwizzleScales {
  using Result = ScalesResult;

  Recipe recipe = Recipe::kNone;
  Orientation orientation = Orientation::kRowwise;
  std::vector<ScaleTensor> tensors{};
  std::optional<ScaleGroup> group{};
  bool unchecked = false;
};

struct UnswizzleScales {
  using Result = ScalesResult;

  Recipe recipe = Recipe::kNone;
  Orientation orientation = Orientation::kRowwise;
  std::vector<ScaleTensor> tensors{};
  std::optional<ScaleGroup> group{};
};

// Row-wise F32 block scales to swizzled MXFP8 scales.
struct BlockScalesToMxfp8 {
  using Result = ScalesResult;

  Recipe recipe = Recipe::kNone;
  std::vector<ScaleTensor> tensors{};
  std::optional<ScaleGroup> group{};
};

struct MatrixResult {
  Matrix output{};
};

// Copies a matrix into another type, order or place.
struct Convert {
  using Result = MatrixResult;

  Matrix input{};
  Output output{};
  Transpose transpose = Transpose::kNone;
};

struct QuantizeResult {
  Matrix output{};
  Matrix amax{};
};

struct Quantize {
  using Result = QuantizeResult;

  Matrix input{};
  Quantization quantization{};
  Output output{};
  std::optional<Output> amax{};
};

struct Dequantize {
  using Result = MatrixResult;

  Matrix input{};
  Output output{};
};

// A function of each element. An extent of 1 is broadcast. For Function::kWhere, see Where.
struct Elementwise {
  using Result = MatrixResult;

  Function function = Function::kAdd;
  Matrix x{};
  Matrix y{};
  Output output{};
};

// x where the BOOL `condition` is true, else y. An extent of 1 is broadcast.
struct Where {
  using Result = MatrixResult;

  Matrix condition{};
  Matrix x{};
  Matrix y{};
  Output output{};
};

struct AddRmsNormResult {
  Matrix output{};
  Matrix sum{};
};

// sum = x + residual; output = sum / sqrt(mean(sum^2) + epsilon) * weight, row by row.
struct AddRmsNorm {
  using Result = AddRmsNormResult;

  Matrix x{};
  Matrix residual{};
  Matrix weight{};
  std::optional<float> epsilon{};
  Output output{};
  std::optional<Output> sum{};
};

struct TopKResult {
  Matrix scores{};
  Matrix indices{};
};

// The k largest elements of each row, largest first.
struct TopK {
  using Result = TopKResult;

  Matrix input{};
  int64_t k = 0;
  Output scores{};
  Output indices{};
};

// Combines the elements along an axis: by default, those of each row.
struct Reduce {
  using Result = MatrixResult;

  Reduction reduction = Reduction::kSum;
  Matrix input{};
  Axis axis = Axis::kColumns;
  Output output{};
};

// Softmax, its logarithm or layer norm along an axis: by default, of each row.
struct Normalize {
  using Result = MatrixResult;

  Normalization normalization = Normalization::kSoftmax;
  Matrix input{};
  Axis axis = Axis::kColumns;
  Matrix weight{};  // This and the next two are optional, and only for Normalization::kLayer.
  Matrix bias{};
  std::optional<double> epsilon{};
  Output output{};
};

// Picks elements by index. By default a column of indices picks rows, as an embedding does.
struct Gather {
  using Result = MatrixResult;

  Matrix input{};
  Matrix indices{};
  Axis axis = Axis::kRows;
  bool wrap_negative = false;
  Output output{};
};

// The input, with `updates` in the places that Gather would read. With Output::Over(input), nothing
// else is touched.
struct Scatter {
  using Result = MatrixResult;

  Matrix input{};
  Matrix indices{};
  Matrix updates{};
  Axis axis = Axis::kRows;
  bool wrap_negative = false;
  Output output{};
};

struct Concatenate {
  using Result = MatrixResult;

  std::vector<Matrix> inputs{};
  Axis axis = Axis::kRows;  // The one that grows.
  Output output{};
};

// softmax(scale * query * key^T + mask) * value. Each member of the query's batch is one head.
struct Attention {
  using Result = MatrixResult;

  Matrix query{};
  Matrix key{};
  Matrix value{};
  Matrix mask{};                           // Optional.
  std::optional<int64_t> causal_offset{};  // Query i then sees no key after i + causal_offset.
  std::optional<double> scale{};           // Unset: 1 / sqrt(depth).
  Output output{};
};

}  // namespace gemmd
