#include "server/preload/scale_fit.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace gemmd::server {
namespace {

using enum DataType;
using Axes = std::span<const int64_t>;
using Shape = std::vector<int64_t>;

int64_t CountOf(Axes axes) {
  return std::accumulate(axes.begin(), axes.end(), int64_t{1}, std::multiplies());
}

Axes BatchAxes(Axes shape) { return shape.first(shape.size() - std::min<size_t>(shape.size(), 2)); }

// The shape of one matrix's scales, which follows the axes of the batch.
std::optional<Shape> MemberShape(Axes shape, Axes scales) {
  const Axes batch = BatchAxes(shape);
  const int64_t members = CountOf(batch);
  // Model Optimizer gives each block its own two axes of length 1.
  const bool spaced =
      scales.size() == batch.size() + 4 && scales.back() == 1 && scales[scales.size() - 3] == 1;
  Shape axes(scales.begin(), scales.end());
  if (spaced) {
    axes.pop_back();
    axes.erase(axes.end() - 2);
  }
  while (axes.size() > shape.size() && axes[0] == 1) axes.erase(axes.begin());
  if (axes.size() >= batch.size() && std::ranges::equal(Axes(axes).first(batch.size()), batch)) {
    return Shape(axes.begin() + std::ssize(batch), axes.end());
  }
  if (members == 1) return axes;
  if (!axes.empty() && axes[0] == members) return Shape(axes.begin() + 1, axes.end());
  return std::nullopt;
}

ScaleFit Fit(Recipe recipe, bool columnwise, const Layout& elements) {
  const Layout lines = columnwise ? Transposed(elements) : elements;
  const ScaleShape shape = ScaleShapeOf(recipe, lines.rows, lines.cols);
  return {recipe, columnwise,
          Layout::RowMajor(ScaleTypeOf(recipe), shape.lines, shape.blocks, elements.batch)};
}

// A list of scales, [n], [n, 1] or [1, n], has one for each row or one for each column.
std::optional<ScaleFit> FitLines(const Layout& elements, const Shape& list, bool prefer_columns) {
  const int64_t count = CountOf(list);
  if (list.size() > 2 || std::ranges::find(list, count) == list.end()) return std::nullopt;
  const bool is_row = list == Shape{1, count};
  // A bare vector as long as a row could as well be the blocks' scales, flattened.
  const bool columns = count == elements.cols &&
                       (prefer_columns || is_row || (list.size() == 2 && count != elements.rows));
  if (!columns && count != elements.rows) return std::nullopt;
  return Fit(Recipe::kPerLine, columns, elements);
}

}  // namespace

Layout LayoutOf(DataType type, Axes shape) {
  const size_t axes = shape.size();
  return Layout::RowMajor(type, axes >= 2 ? shape[axes - 2] : 1, axes >= 1 ? shape.back() : 1,
                          CountOf(BatchAxes(shape)));
}

bool WidensToF32(DataType type) { return type == kF32 || type == kF16 || type == kBF16; }

std::optional<Layout> FitFactors(Axes shape, const StoredTensor& factors) {
  Layout layout = Layout::RowMajor(kF32, 1, 1, CountOf(BatchAxes(shape)));
  const std::optional<Shape> member = MemberShape(shape, factors.shape);
  if (member && CountOf(*member) == 1) return layout;
  layout.batch_stride = 0;
  return CountOf(factors.shape) == 1 ? std::optional(layout) : std::nullopt;
}

std::optional<ScaleFit> FitScales(DataType type, Axes shape, const StoredTensor& scales,
                                  const ModelConfig& config) {
  const Layout elements = LayoutOf(type, shape);
  const std::optional<Shape> member = MemberShape(shape, scales.shape);
  const auto blocks = [&](Recipe recipe) -> std::optional<ScaleFit> {
    const ScaleFit fit = Fit(recipe, /*columnwise=*/false, elements);
    if (!member) return std::nullopt;
    const Layout given = LayoutOf(scales.type, *member);
    const bool fits =
        given.batch == 1 && given.rows == fit.scales.rows && given.cols == fit.scales.cols;
    return fits ? std::optional(fit) : std::nullopt;
  };

  const bool exponents = scales.type == kF8E8M0 || scales.type == kU8;
  if (type == kF4E2M1) {
    if (scales.type == kF8E4M3) return blocks(Recipe::kNvfp4);
    return exponents ? blocks(Recipe::kMxfp4) : std::nullopt;
  }
  if (const auto fit = blocks(Recipe::kMxfp8); fit && exponents && IsFp8(type)) return fit;
  if (!WidensToF32(scales.type) && scales.type != kF8E8M0) return std::nullopt;
  if (const auto factors = FitFactors(shape, scales)) {
    return ScaleFit{Recipe::kPerTensor, false, *factors};
  }
  if (!member) return std::nullopt;
  if (const auto fit = blocks(Recipe::kBlock2d); fit && member->size() == 2) return fit;
  // FBGEMM keeps stacked experts transposed, but not their scales.
  const bool prefer_columns =
      config.channels_are_columns || (config.method == "fbgemm_fp8" && shape.size() > 2);
  if (const auto fit = FitLines(elements, *member, prefer_columns)) return fit;
  return blocks(Recipe::kBlock1d);
}

std::optional<ModelConfig::Block> OtherBlockSize(const ModelConfig& config, Recipe recipe,
                                                 const Layout& elements) {
  if (!HasBlocks(recipe)) return std::nullopt;
  const ModelConfig::Block ours = {int64_t{1} << LineShift(recipe),
                                   int64_t{1} << DepthShift(recipe)};
  std::optional<ModelConfig::Block> other;
  for (const ModelConfig::Block& block : config.blocks) {
    if (std::min(block.rows, elements.rows) == std::min(ours.rows, elements.rows) &&
        std::min(block.cols, elements.cols) == std::min(ours.cols, elements.cols)) {
      return std::nullopt;
    }
    // A size that would give another number of scales is meant for other matrices.
    if (CeilDiv(elements.rows, block.rows) == CeilDiv(elements.rows, ours.rows) &&
        CeilDiv(elements.cols, block.cols) == CeilDiv(elements.cols, ours.cols)) {
      other = block;
    }
  }
  return other;
}

}  // namespace gemmd::server
