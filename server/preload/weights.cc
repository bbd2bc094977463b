#include "server/preload/weights.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "server/base/errors.h"

namespace gemmd::server {
namespace {

using enum DataType;
using Tensors = std::map<std::string, StoredTensor>;
using Change = Weight::Change;

constexpr size_t kLongestName = 255;
constexpr int64_t kAlignment = 256;

// The endings that the tensors of one quantized matrix have, after a common stem.
struct Convention {
  const char* elements;
  const char* scales;
  const char* matrix;
};
constexpr Convention kConventions[] = {
    {"_packed", "_scale", ""},         // compressed-tensors' FP4.
    {"_blocks", "_scales", ""},        // gpt-oss; the last axis is one block.
    {"", "_scale_inv", ""},            // Block FP8. Despite the name, it multiplies.
    {"", "_scale", ""},                // Model Optimizer, and compressed-tensors' FP8 and INT8.
    {".weight", ".scale", ".weight"},  // DeepSeek's own format.
};

// Axes before the last two make a batch. A vector is a row.
Layout LayoutOf(DataType type, std::vector<int64_t> shape) {
  while (shape.size() < 2) shape.insert(shape.begin(), 1);
  int64_t batch = 1;
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) batch *= shape[axis];
  return Layout::RowMajor(type, shape[shape.size() - 2], shape.back(), batch);
}

int64_t CountOf(const StoredTensor& tensor) {
  return LayoutOf(tensor.type, tensor.shape).elements();
}

std::string TextOf(const StoredTensor& tensor) {
  return absl::StrCat(NameOf(tensor.type), " [", absl::StrJoin(tensor.shape, ", "), "]");
}

bool WidensToF32(DataType type) { return type == kF32 || type == kF16 || type == kBF16; }

// The recipes that these types allow, in the order in which to try them.
std::vector<Recipe> RecipesFor(DataType elements, DataType scales) {
  const bool exponents = scales == kF8E8M0 || scales == kU8;
  if (elements == kF4E2M1) {
    if (scales == kF8E4M3) return {Recipe::kNvfp4};
    return exponents ? std::vector{Recipe::kMxfp4} : std::vector<Recipe>();
  }
  std::vector<Recipe> recipes;
  if (exponents && IsFp8(elements)) recipes.push_back(Recipe::kMxfp8);
  if (WidensToF32(scales) || scales == kF8E8M0) {
    recipes.insert(recipes.end(),
                   {Recipe::kPerTensor, Recipe::kPerLine, Recipe::kBlock2d, Recipe::kBlock1d});
  }
  return recipes;
}

// One number for each member, or one for all of them.
std::optional<Layout> LayoutOfFactors(const StoredTensor& factors, int64_t batch) {
  Layout layout = Layout::RowMajor(kF32, 1, 1, batch);
  if (CountOf(factors) == batch) return layout;
  layout.batch_stride = 0;
  return CountOf(factors) == 1 ? std::optional(layout) : std::nullopt;
}

std::optional<Layout> LayoutOfScales(Recipe recipe, const StoredTensor& scales,
                                     const Layout& elements) {
  if (recipe == Recipe::kPerTensor) return LayoutOfFactors(scales, elements.batch);
  const ScaleShape shape = ScaleShapeOf(recipe, elements.rows, elements.cols);
  const DataType type = ScaleTypeOf(recipe);
  const Layout wanted = Layout::RowMajor(type, shape.lines, shape.blocks, elements.batch);
  const bool as_vectors = recipe == Recipe::kPerLine && !scales.shape.empty() &&
                          scales.shape.back() == shape.lines &&
                          CountOf(scales) == wanted.elements();
  if (as_vectors || LayoutOf(type, scales.shape) == wanted) return wanted;
  return std::nullopt;
}

View Append(Weight& weight, const Layout& layout, const StoredTensor& tensor, Change change) {
  const int64_t offset = RoundUp(weight.bytes, kAlignment);
  weight.parts.push_back({&tensor, offset, change});
  // Not the layout's span: an empty batch has none, but may come with a scale.
  weight.bytes = offset + (change == Change::kNone ? tensor.bytes : BytesOf(kF32, CountOf(tensor)));
  return {layout, 0, offset};
}

class Assembler {
 public:
  explicit Assembler(const Tensors& tensors) : tensors_(tensors) {}

  // Whether the tensor has become part of a quantized weight.
  bool Used(const StoredTensor& tensor) const { return used_.contains(&tensor); }

  // Nothing if the tensor is not the elements of a quantized matrix.
  absl::StatusOr<std::optional<Weight>> Quantized(const std::string& name,
                                                  const StoredTensor& tensor) {
    if (BitsOf(tensor.type) > 8 || tensor.shape.size() < 2 || tensor.type == kF8E8M0)
      return std::nullopt;
    for (const Convention& convention : kConventions) {
      if (!name.ends_with(convention.elements)) continue;
      const std::string stem =
          name.substr(0, name.size() - std::string_view(convention.elements).size());
      const StoredTensor* scales = Find(stem + convention.scales);
      if (scales == nullptr) continue;
      Weight weight = {.name = stem + convention.matrix};
      AddElements(weight, tensor, /*in_blocks=*/convention.elements == std::string_view("_blocks"));
      if (!AddScales(weight, *scales)) {
        return absl::InvalidArgumentError(absl::StrCat(
            "the tensor ", Quoted(name), " is ", TextOf(tensor), " and its scales ",
            Quoted(stem + convention.scales), " are ", TextOf(*scales), ", which fits no recipe"));
      }
      ABSL_RETURN_IF_ERROR(AddMultiplier(weight, stem));
      if (Find(stem + "_zero_point") != nullptr) {
        return absl::InvalidArgumentError(
            absl::StrCat("the tensor ", Quoted(name), " has a zero point, which no recipe has"));
      }
      for (const Weight::Part& part : weight.parts) used_.insert(part.tensor);
      return weight;
    }
    return std::nullopt;
  }

 private:
  const StoredTensor* Find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found != tensors_.end() ? &found->second : nullptr;
  }

  // Bytes that have scales are pairs of FP4.
  static void AddElements(Weight& weight, const StoredTensor& tensor, bool in_blocks) {
    std::vector<int64_t> shape = tensor.shape;
    if (in_blocks) {
      shape[shape.size() - 2] *= shape.back();
      shape.pop_back();
    }
    const bool pairs = tensor.type == kU8;
    if (pairs) shape.back() *= 2;
    weight.description.elements =
        Append(weight, LayoutOf(pairs ? kF4E2M1 : tensor.type, shape), tensor, Change::kNone);
  }

  static bool AddScales(Weight& weight, const StoredTensor& scales) {
    Operand& matrix = weight.description;
    for (const Recipe recipe : RecipesFor(matrix.elements.type, scales.type)) {
      const std::optional<Layout> layout = LayoutOfScales(recipe, scales, matrix.elements);
      if (!layout) continue;
      matrix.recipe = recipe;
      matrix.scales =
          Append(weight, *layout, scales, HasByteScales(recipe) ? Change::kNone : Change::kToF32);
      return true;
    }
    return false;
  }

  absl::Status AddMultiplier(Weight& weight, const std::string& stem) const {
    for (const auto& [ending, change] : {std::pair("_scale_2", Change::kToF32),
                                         std::pair("_global_scale", Change::kToF32Reciprocal)}) {
      const StoredTensor* factors = Find(stem + ending);
      if (factors == nullptr) continue;
      const auto layout = LayoutOfFactors(*factors, weight.description.elements.batch);
      if (!layout || !WidensToF32(factors->type) || weight.description.multiplier) {
        return absl::InvalidArgumentError(
            absl::StrCat("the tensor ", Quoted(stem + ending), " is ", TextOf(*factors),
                         "; a matrix can have one second-level scale, a float"));
      }
      weight.description.multiplier = Append(weight, *layout, *factors, change);
    }
    return absl::OkStatus();
  }

  const Tensors& tensors_;
  std::set<const StoredTensor*> used_;
};

absl::Status Check(const Weight& weight) {
  const std::string& name = weight.name;
  if (name.empty() || name.size() > kLongestName ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the name ", Quoted(name), " must have 1 to 255 bytes and no control characters"));
  }
  const View& elements = weight.description.elements;
  if (elements.type == kF4E2M1 && elements.cols % 2 != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the tensor ", Quoted(name), " has rows of an odd number of f4_e2m1 elements"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Weight>> AssembleWeights(const Tensors& tensors) {
  std::vector<Weight> weights;
  Assembler assembler(tensors);
  for (const auto& [name, tensor] : tensors) {
    // One-byte scales sort after their elements, and must not be taken for elements themselves.
    if (assembler.Used(tensor)) continue;
    ABSL_ASSIGN_OR_RETURN(std::optional<Weight> weight, assembler.Quantized(name, tensor));
    if (weight) weights.push_back(*std::move(weight));
  }
  for (const auto& [name, tensor] : tensors) {
    if (assembler.Used(tensor)) continue;
    Weight& weight = weights.emplace_back(name);
    weight.description.elements =
        Append(weight, LayoutOf(tensor.type, tensor.shape), tensor, Change::kNone);
  }
  std::ranges::sort(weights, {}, &Weight::name);
  const auto twin = std::ranges::adjacent_find(weights, {}, &Weight::name);
  if (twin != weights.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("two matrices would be named ", Quoted(twin->name)));
  }
  for (const Weight& weight : weights) {
    ABSL_RETURN_IF_ERROR(Check(weight));
  }
  return weights;
}

}  // namespace gemmd::server
