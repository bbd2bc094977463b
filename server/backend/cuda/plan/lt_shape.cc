#include "server/backend/cuda/plan/lt_shape.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace gemmd::server {
namespace {

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();
// INT8 sums cannot overflow below this depth. Whether cuBLAS wraps beyond it is not documented.
constexpr int64_t kSafeInt8Depth = 131072;

// Slots are aligned to 256 bytes, so an offset tells the alignment of an address.
int64_t AlignmentOf(const View& view, int64_t ld) {
  const int64_t bits = view.offset | BytesOf(view.type, ld) |
                       (view.batch > 1 ? BytesOf(view.type, view.batch_stride) : 0);
  return int64_t{1} << std::countr_zero(static_cast<uint64_t>(bits | 256));
}

LtShape::Matrix MatrixOf(const View& view, int64_t ld) {
  return {static_cast<int64_t>(view.type), ld, view.batch > 1 ? view.batch_stride : 0,
          AlignmentOf(view, ld)};
}

// Absent views are fine.
bool TakeAsIs(const View& view, LtShape::Matrix& matrix) {
  const std::optional<int64_t> ld = view ? ColumnMajorLd(view) : std::nullopt;
  if (ld) matrix = MatrixOf(view, *ld);
  return !view || ld;
}

// cuBLAS conjugates only what it also transposes. Where both forms fit, as for a vector, the one
// that is contiguous along k wins.
bool TakeFactor(const View& view, bool conjugate, bool prefer_turned, LtShape::Matrix& matrix,
                LtShape::Turn& turn) {
  for (const bool turned : {prefer_turned, !prefer_turned}) {
    if ((conjugate && !turned) || !TakeAsIs(turned ? Transposed(view) : view, matrix)) continue;
    turn = conjugate ? LtShape::Turn::kConjugateTranspose
           : turned  ? LtShape::Turn::kTranspose
                     : LtShape::Turn::kNone;
    return true;
  }
  return false;
}

// The library does not reliably refuse other combinations; it may read them as something else.
bool TypesAreListed(DataType a, DataType b, DataType d, DataType accumulator) {
  using enum DataType;
  if (IsFp8(a))
    return IsFp8(b) && (a == kF8E4M3 || b == kF8E4M3) && accumulator == kF32 && IsWideFloat(d) &&
           d != kF64;
  if (a != b) return false;
  if (a == kI8) return d == kI32 && accumulator == kI32;
  if (a == kF16 || a == kBF16) return accumulator == kF32 && (d == a || d == kF32);
  return !IsInteger(a) && d == a && accumulator == a;
}

bool TakeEpilogue(const ops::Arithmetic<View>& arithmetic, const Product& product, LtShape& shape) {
  const auto& [c, bias, d, pre_activation] = product.results;
  const Activation activation = arithmetic.activation;
  if (IsInteger(d.type))
    return arithmetic.alpha.Is(1) && !c && !bias && !pre_activation &&
           activation == Activation::kNone;
  if (IsComplex(d.type) && bias) return false;

  // The fused GELU uses the hardware's approximate tanh, which only a 16-bit result can afford.
  const bool gelu = activation == Activation::kGeluTanh && BitsOf(d.type) == 16;
  if (activation != Activation::kNone && activation != Activation::kRelu && !gelu) return false;
  if (pre_activation && !(gelu && pre_activation.type == d.type && IsVectorAligned(pre_activation)))
    return false;
  if (!TakeAsIs(pre_activation, shape.pre_activation) || !TakeAsIs(c, shape.c) ||
      (c && c.type != d.type))
    return false;
  if (!bias) return true;

  const bool narrow = IsFp8(product.a.elements.type);
  const DataType bias_type = narrow && d.type == DataType::kF32 ? DataType::kBF16 : d.type;
  const bool one_for_each_row =
      (bias.rows == 1 || bias.row_stride == 1) && (bias.cols == 1 || bias.col_stride == 0);
  shape.bias = MatrixOf(bias, 0);
  return one_for_each_row && bias.type == bias_type && shape.bias.alignment >= 16;
}

}  // namespace

std::optional<int64_t> ColumnMajorLd(const Layout& layout) {
  const int64_t ld = layout.cols > 1 ? layout.col_stride : layout.rows;
  if ((layout.rows > 1 && layout.row_stride != 1) || ld < layout.rows || ld > kInt32Max)
    return std::nullopt;
  return ld;
}

bool IsVectorAligned(const View& view) {
  const std::optional<int64_t> ld = ColumnMajorLd(view.RunsAlongRows() ? Transposed(view) : view);
  return ld && AlignmentOf(view, *ld) >= 16;
}

bool AddsInItsStore(const ops::Arithmetic<View>& arithmetic, const Product& product) {
  const auto& [c, bias, d, pre_activation] = product.results;
  return BitsOf(d.type) == 16 && arithmetic.beta.Is(1) && SameElements(c, d);
}

std::optional<LtShape> ShapeForLt(const ops::Arithmetic<View>& arithmetic, const Product& product) {
  const View& a = product.a.elements;
  const View& b = product.b.elements;
  LtShape shape = {.m = product.m(),
                   .n = product.n(),
                   .k = product.k(),
                   .batch = product.batch(),
                   .accumulator = arithmetic.accumulator,
                   .precision = arithmetic.precision,
                   .activation = arithmetic.activation,
                   .recipe_a = product.a.recipe,
                   .recipe_b = product.b.recipe,
                   .scalars_on_device = static_cast<bool>(arithmetic.alpha.matrix),
                   .adds_in_place = AddsInItsStore(arithmetic, product)};
  if (a.type != DataType::kF32 && a.type != DataType::kC64) shape.precision = Precision::kFull;
  if (shape.k == 0 || std::max({shape.m, shape.n, shape.k, shape.batch}) > kInt32Max ||
      !TypesAreListed(a.type, b.type, product.results.d.type, arithmetic.accumulator) ||
      !TakeFactor(a, product.conjugate_a, /*prefer_turned=*/true, shape.a, shape.turn_a) ||
      !TakeFactor(b, product.conjugate_b, /*prefer_turned=*/false, shape.b, shape.turn_b) ||
      !TakeAsIs(product.results.d, shape.d) || !TakeEpilogue(arithmetic, product, shape)) {
    return std::nullopt;
  }
  if (a.type == DataType::kI8 && shape.k >= kSafeInt8Depth) return std::nullopt;
  return shape;
}

}  // namespace gemmd::server
