// Which recipe a tensor of scales stands for, judged by types and shapes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gemmd/layout.h"
#include "gemmd/recipe.h"
#include "server/preload/inventory.h"

namespace gemmd::server {

// Axes before the last two make a batch. A vector is a row.
Layout LayoutOf(DataType type, std::span<const int64_t> shape);

// Whether scales of this type are turned into F32 as they load.
bool WidensToF32(DataType type);

// One F32 for each matrix of a tensor of this shape, or one for all of them.
std::optional<Layout> FitFactors(std::span<const int64_t> shape, const StoredTensor& factors);

struct ScaleFit {
  Recipe recipe = Recipe::kNone;
  bool columnwise = false;
  Layout scales;
};

// For elements of `type` and `shape`, which has at least two axes. Nothing if no recipe fits.
std::optional<ScaleFit> FitScales(DataType type, std::span<const int64_t> shape,
                                  const StoredTensor& scales, const ModelConfig& config);

// A block size that the config names, if by the config `elements` are not cut as `recipe` cuts
// them. Blocks of different sizes can give the same number of scales.
std::optional<ModelConfig::Block> OtherBlockSize(const ModelConfig& config, Recipe recipe,
                                                 const Layout& elements);

}  // namespace gemmd::server
