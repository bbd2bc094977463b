#include "server/decode/matrix_wire.h"

#include "gemmd/scale_ops.h"
#include "server/decode/geometry.h"

namespace gemmd::server {
namespace {

std::string_view NameOf(Recipe recipe) { return v1::Recipe_Name(static_cast<v1::Recipe>(recipe)); }

absl::Status WrongScales(const Layout& given, const Operand& operand, const Field& field) {
  const Recipe recipe = operand.recipe;
  const ScaleShape real = ScaleShapeOf(recipe, operand.lines(), operand.depth());
  const ScaleShape padded = Padded(recipe, real);
  auto text = [&](ScaleShape shape) {
    return ShapeText(LikeData(Layout{.rows = shape.lines, .cols = shape.blocks},
                              operand.columnwise && !operand.swizzled));
  };
  const std::string expected =
      operand.swizzled ? absl::StrCat(text(padded), " (", padded.size(), " packed bytes)")
      : real == padded ? text(real)
                       : absl::StrCat(text(real), " (or padded to ", text(padded), ")");
  return Invalid(field, "is ", given.rows, " x ", given.cols, " ", NameOf(given.type), ", but ",
                 operand.columnwise ? "column-wise " : "row-wise ", NameOf(recipe), " scales of ",
                 operand.elements.rows, " x ", operand.elements.cols, " data are ", expected, " ",
                 NameOf(ScaleTypeOf(recipe)));
}

// Scales follow the elements' batch: one for all where one matrix serves the whole batch.
Defaults BatchDefaults(const Layout& elements) {
  return {.batch = elements.batch_stride == 0 && !elements.empty() ? 1 : elements.batch,
          .single_if_short = true};
}

absl::StatusOr<View> SpreadOverBatch(const View& view, int64_t batch, const Field& field) {
  if (view.batch != 1 && view.batch != batch) {
    return Invalid(field / "batch_count", "is ", view.batch, ", but the elements have ", batch,
                   " members; it must be that or 1");
  }
  return Broadcast(view, batch, view.rows, view.cols);
}

}  // namespace

absl::StatusOr<Stored> DeclaredLayout(const v1::Matrix& matrix, const Defaults& defaults,
                                      const Field& field) {
  Layout natural = {.rows = matrix.rows(), .cols = matrix.cols()};
  if (natural.rows == 0 && natural.cols == 0 && defaults.shape) natural = *defaults.shape;
  if (defaults.each_extent) {
    if (natural.rows == 0) natural.rows = defaults.shape->rows;
    if (natural.cols == 0) natural.cols = defaults.shape->cols;
  }
  natural.batch = matrix.has_batch_count() ? matrix.batch_count() : defaults.batch;

  if (matrix.type() != 0) {
    ABSL_ASSIGN_OR_RETURN(natural.type, ReadType(matrix.type(), field / "type"));
  } else if (!matrix.integers().empty()) {
    natural.type = defaults.type && IsInteger(*defaults.type) ? *defaults.type : DataType::kI64;
  } else if (defaults.type || !matrix.values().empty() || natural.empty()) {
    natural.type = defaults.type.value_or(DataType::kF64);
  } else {
    return Invalid(field / "type",
                   "is unset; only values, integers, a value and a described buffer bring a type");
  }
  return Arrange(natural, Geometry::Of(matrix), field, /*shape_from_layout=*/true);
}

absl::Status ReadRecipe(int recipe, int orientation, int layout, const Field& field,
                        Operand& operand) {
  ABSL_ASSIGN_OR_RETURN(operand.recipe,
                        EnumIn<Recipe>(recipe, 1, v1::Recipe_MAX, field / "recipe"));
  ABSL_RETURN_IF_ERROR(
      EnumIn<int>(orientation, 0, v1::Orientation_MAX, field / "orientation").status());
  ABSL_RETURN_IF_ERROR(EnumIn<int>(layout, 0, v1::ScaleLayout_MAX, field / "layout").status());
  operand.columnwise = orientation == v1::ORIENTATION_COLUMNWISE;
  operand.swizzled = layout == v1::SCALE_LAYOUT_SWIZZLED;
  if (operand.swizzled && !HasByteScales(operand.recipe)) {
    return Invalid(field / "layout", "is swizzled, but ", NameOf(operand.recipe),
                   " scales are always compact; only MXFP8, MXFP4 and NVFP4 are swizzled");
  }
  return absl::OkStatus();
}

absl::Status CheckElementType(const Operand& operand, const Field& field) {
  const DataType type = operand.elements.type;
  auto need = [&](bool ok, const char* types) {
    return ok ? absl::OkStatus()
              : Invalid(field, "is ", NameOf(type), ", but ", NameOf(operand.recipe), " has ",
                        types, " elements");
  };
  if (operand.recipe == Recipe::kMxfp8) return need(IsFp8(type), "f8_e4m3 or f8_e5m2");
  if (HasByteScales(operand.recipe)) return need(type == DataType::kF4E2M1, "f4_e2m1");
  return need(IsFp8(type) || type == DataType::kI8, "f8_e4m3, f8_e5m2 or i8");
}

absl::StatusOr<View> ReadScaleArray(const v1::Matrix& matrix, const Operand& operand,
                                    const Field& field, Locator locate, bool any_whole_tiles) {
  const Recipe recipe = operand.recipe;
  const DataType type = ScaleTypeOf(recipe);
  const ScaleShape real = ScaleShapeOf(recipe, operand.lines(), operand.depth());
  const ScaleShape padded = Padded(recipe, real);
  const Layout tiled = Layout::RowMajor(type, padded.lines, padded.blocks);

  Defaults defaults = BatchDefaults(operand.elements);
  defaults.type = HasByteScales(recipe) && !matrix.integers().empty() ? DataType::kU8 : type;
  defaults.shape = operand.swizzled
                       ? tiled
                       : LikeData(ops::PaddedCompactLayout(recipe, operand.columnwise, real),
                                  operand.columnwise);
  ABSL_ASSIGN_OR_RETURN(const View given, locate(matrix, defaults, field));

  bool fits = given.type == type || (HasByteScales(recipe) && given.type == DataType::kU8);
  View scales = LikeData(given, operand.columnwise);
  scales.type = type;
  if (operand.swizzled) {
    fits &= given.rows * given.cols == padded.size() && IsDense(Member(given, 0));
    scales = {{type, given.batch, tiled.rows, tiled.cols, given.batch_stride, tiled.cols, 1},
              given.slot,
              given.offset};
  } else if (any_whole_tiles) {
    if (scales.rows % kTileLines != 0 || scales.cols % kTileBlocks != 0) {
      return Invalid(field, "has ", scales.rows, " lines of ", scales.cols,
                     " blocks; unchecked, they must be multiples of 128 and 4");
    }
  } else {
    if (recipe == Recipe::kPerLine && scales.rows == 1 && scales.cols == real.lines)
      scales = Transposed(scales);
    fits &= (scales.rows == real.lines || scales.rows == padded.lines) &&
            (scales.cols == real.blocks || scales.cols == padded.blocks);
  }
  if (!fits) return WrongScales(given, operand, field);
  return scales;
}

absl::StatusOr<View> ReadFactor(const v1::Matrix& matrix, int64_t batch, const Field& field,
                                Locator locate) {
  const Defaults defaults = {DataType::kF32, batch, true, Layout::RowMajor(DataType::kF32, 1, 1)};
  ABSL_ASSIGN_OR_RETURN(const View view, locate(matrix, defaults, field));
  if (view.rows != 1 || view.cols != 1 || view.type != DataType::kF32) {
    return Invalid(field, "is ", view.rows, " x ", view.cols, " ", NameOf(view.type),
                   "; it must be 1 x 1 f32");
  }
  return view;
}

absl::StatusOr<Operand> ReadScaled(const View& elements, const v1::Scales& scales,
                                   const Field& field, Locator locate) {
  Operand operand = {.elements = elements};
  const Field at = field / "scales";
  ABSL_RETURN_IF_ERROR(
      ReadRecipe(scales.recipe(), scales.orientation(), scales.layout(), at, operand));
  ABSL_RETURN_IF_ERROR(CheckElementType(operand, field / "type"));
  ABSL_ASSIGN_OR_RETURN(const View array,
                        ReadScaleArray(scales.matrix(), operand, at / "matrix", locate));
  ABSL_ASSIGN_OR_RETURN(operand.scales, SpreadOverBatch(array, elements.batch, at / "matrix"));
  if (scales.has_multiplier()) {
    ABSL_ASSIGN_OR_RETURN(
        const View factor,
        ReadFactor(scales.multiplier(), BatchDefaults(elements).batch, at / "multiplier", locate));
    ABSL_ASSIGN_OR_RETURN(operand.multiplier,
                          SpreadOverBatch(factor, elements.batch, at / "multiplier"));
  }
  return operand;
}

void DescribeRecipe(const Operand& operand, v1::Scales& scales) {
  scales.set_recipe(static_cast<v1::Recipe>(operand.recipe));
  scales.set_orientation(operand.columnwise ? v1::ORIENTATION_COLUMNWISE : v1::ORIENTATION_ROWWISE);
  scales.set_layout(operand.swizzled ? v1::SCALE_LAYOUT_SWIZZLED : v1::SCALE_LAYOUT_COMPACT);
}

void Describe(const Operand& operand, v1::Matrix& matrix,
              absl::FunctionRef<void(const View&, v1::Matrix&)> add_source) {
  auto part = [&](const View& view, v1::Matrix& message) {
    Describe(view, message);
    add_source(view, message);
  };
  part(operand.elements, matrix);
  if (!operand.quantized()) return;
  v1::Scales& scales = *matrix.mutable_scales();
  DescribeRecipe(operand, scales);
  part(LikeData(operand.scales, operand.columnwise && !operand.swizzled), *scales.mutable_matrix());
  if (operand.multiplier) part(operand.multiplier, *scales.mutable_multiplier());
}

void DescribeResident(const Operand& operand, const std::string& buffer_id, v1::Matrix& matrix) {
  Describe(operand, matrix, [&](const View& view, v1::Matrix& part) {
    part.mutable_buffer()->set_id(buffer_id);
    part.mutable_buffer()->set_offset(view.offset);
  });
}

}  // namespace gemmd::server
