#include "server/preload/weights.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string_view>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "server/base/errors.h"
#include "server/preload/scale_fit.h"
#include "server/preload/siblings.h"

namespace gemmd::server {
namespace {

using enum DataType;
using Change = Weight::Change;

constexpr size_t kLongestName = 255;
constexpr int64_t kAlignment = 256;

enum class Quirk : uint8_t {
  kNone,
  kInBlocks,     // The last axis of the elements is one block.
  kSignedPairs,  // I8 elements are more likely pairs of FP4 than integers.
  kMagnitudes,   // A "scale" is the largest magnitude of its row, which is stored as 127.
  kMaySwizzle,   // One-byte scales may be swizzled, which no shape shows.
};

// The endings that the tensors of one quantized matrix have, after a common stem. Where the matrix
// is "weight", they are whole leaves.
struct Convention {
  std::string_view elements;
  std::string_view scales;
  std::string_view matrix;
  Quirk quirk = Quirk::kNone;
};
constexpr Convention kConventions[] = {
    {"_packed", "_scale", ""},      // compressed-tensors' FP4.
    {"", "_scale_inv", ""},         // Block FP8. Despite the name, it multiplies.
    {"", "_scale", ""},             // Model Optimizer, compressed-tensors, Quark and FBGEMM.
    {"", "_weight_scale", ""},      // Model Optimizer's stacked experts,
    {"", "_weight_scale_inv", ""},  // and the same in block FP8.
    {"._data", "._scale", ""},      // Quanto.

    {"_blocks", "_scales", "", Quirk::kInBlocks},                      // gpt-oss on Hugging Face,
    {".blocks", ".scales", "", Quirk::kInBlocks},                      // and in its original form.
    {"weight", "qscale_weight", "weight"},                             // Mistral.
    {"weight", "scale_weight", "weight"},                              // ComfyUI.
    {"weight", "scale", "weight", Quirk::kSignedPairs},                // DeepSeek.
    {"weight", "SCB", "weight", Quirk::kMagnitudes},                   // bitsandbytes.
    {"_weight_qdata", "_weight_scale", "weight", Quirk::kMaySwizzle},  // torchao.
};

template <typename... Parts>
absl::Status Unusable(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("cannot be used: ", parts...));
}

std::string TextOf(const StoredTensor& tensor) {
  return absl::StrCat(NameOf(tensor.type), " [", absl::StrJoin(tensor.shape, ", "), "]");
}

bool IsNarrow(const StoredTensor& tensor) {
  return BitsOf(tensor.type) <= 8 && tensor.type != kF8E8M0 && tensor.type != kBool;
}

View Append(Weight& weight, const Layout& layout, const StoredTensor& tensor, Change change) {
  const int64_t offset = RoundUp(weight.bytes, kAlignment);
  weight.parts.push_back({&tensor, offset, change});
  // Not the layout's span: an empty batch has none, but may come with a scale.
  const int64_t widening = change == Change::kNone ? 1 : 32 / BitsOf(tensor.type);
  weight.bytes = offset + tensor.bytes * widening;
  return {layout, 0, offset};
}

struct Elements {
  DataType type;
  std::vector<int64_t> shape;
};

// What a tensor that has scales may hold, the likeliest first.
std::vector<Elements> ReadingsOf(const StoredTensor& tensor, const Convention& convention) {
  Elements plain = {tensor.type, tensor.shape};
  if (convention.quirk == Quirk::kInBlocks) {
    plain.shape[plain.shape.size() - 2] *= plain.shape.back();
    plain.shape.pop_back();
    if (plain.shape.size() == 1) plain.shape.insert(plain.shape.begin(), 1);
  }
  Elements pairs = {kF4E2M1, plain.shape};
  pairs.shape.back() *= 2;
  if (tensor.type == kU8) return {pairs};
  if (tensor.type != kI8 || pairs.shape.back() % 32 != 0) return {plain};
  return convention.quirk == Quirk::kSignedPairs ? std::vector{pairs, plain}
                                                 : std::vector{plain, pairs};
}

absl::Status Check(const Weight& weight) {
  const std::string& name = weight.name;
  if (name.empty() || name.size() > kLongestName ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return Unusable("the name ", Quoted(name),
                    " must have 1 to 255 bytes and no control characters");
  }
  const View& elements = weight.description.elements;
  if (elements.type == kF4E2M1 && elements.cols % 2 != 0) {
    return Unusable("the tensor ", Quoted(name), " has rows of an odd number of f4_e2m1 elements");
  }
  return absl::OkStatus();
}

class Assembler {
 public:
  explicit Assembler(const Inventory& inventory)
      : inventory_(inventory), weights_{.left_out = inventory.unreadable} {
    for (const auto& [name, tensor] : inventory.tensors) unused_.insert(name);
    for (const auto& [name, why] : inventory.unreadable) unused_.insert(name);
  }

  absl::StatusOr<Weights> Assemble() && {
    for (const auto& [name, tensor] : inventory_.tensors) {
      // One-byte scales sort after their elements, and must not be taken for elements themselves.
      if (unused_.contains(name)) {
        ABSL_RETURN_IF_ERROR(JoinWithScales(name, tensor));
      }
    }
    const Siblings siblings(unused_);
    for (const Weight& weight : weights_.served) {
      std::optional<std::string_view> sibling = siblings.Owned(weight.name);
      if (!sibling && TensorName(weight.name).IsWeight()) sibling = siblings.Stray(weight.name);
      if (sibling) {
        return Unusable("the matrix ", Quoted(weight.name), " comes with ", Quoted(*sibling),
                        ", which gemmd cannot apply");
      }
    }
    for (const auto& [name, tensor] : inventory_.tensors) {
      if (unused_.contains(name)) AddPlain(name, tensor, siblings);
    }
    // A type that gemmd lacks says less than the format that uses it.
    for (const auto& [name, why] : inventory_.unreadable) {
      const auto format = siblings.ForeignFormat(name);
      if (format) weights_.left_out[name] = absl::StrCat("gemmd does not have ", *format);
    }
    return std::move(weights_);
  }

 private:
  const StoredTensor* Find(const std::string& name) const {
    const auto found = inventory_.tensors.find(name);
    return found != inventory_.tensors.end() ? &found->second : nullptr;
  }

  const StoredTensor* Take(const std::string& name) {
    const StoredTensor* tensor = Find(name);
    if (tensor != nullptr) unused_.erase(name);
    return tensor;
  }

  absl::StatusOr<ModelConfig> ConfigOf(const std::string& name) const {
    const auto found = inventory_.configs.find(name.substr(0, name.rfind('/') + 1));
    return found != inventory_.configs.end() ? found->second : ModelConfig();
  }

  // Does nothing if the tensor is not the elements of a quantized matrix.
  absl::Status JoinWithScales(const std::string& name, const StoredTensor& tensor) {
    if (!IsNarrow(tensor) || tensor.shape.size() < 2) return absl::OkStatus();
    for (const Convention& convention : kConventions) {
      if (!name.ends_with(convention.elements)) continue;
      const std::string stem = name.substr(0, name.size() - convention.elements.size());
      if (!convention.matrix.empty() && stem != TensorName(name).module) continue;
      const StoredTensor* scales = Find(absl::StrCat(stem, convention.scales));
      if (scales == nullptr) continue;
      if (convention.quirk == Quirk::kMaySwizzle && BitsOf(scales->type) == 8) break;
      ABSL_ASSIGN_OR_RETURN(weights_.served.emplace_back(), Quantized(stem, convention));
      break;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Weight> Quantized(const std::string& stem, const Convention& convention) {
    const std::string name = absl::StrCat(stem, convention.elements);
    const std::string scales_name = absl::StrCat(stem, convention.scales);
    const StoredTensor& tensor = *Take(name);
    const StoredTensor& scales = *Take(scales_name);
    ABSL_ASSIGN_OR_RETURN(const ModelConfig config, ConfigOf(name));
    const Change widening =
        convention.quirk == Quirk::kMagnitudes ? Change::kToF32Over127 : Change::kToF32;
    for (const auto& [type, shape] : ReadingsOf(tensor, convention)) {
      const std::optional<ScaleFit> fit = FitScales(type, shape, scales, config);
      if (!fit) continue;
      Weight weight = {.name = absl::StrCat(stem, convention.matrix)};
      Operand& matrix = weight.description;
      matrix.recipe = fit->recipe;
      matrix.columnwise = fit->columnwise;
      matrix.elements = Append(weight, LayoutOf(type, shape), tensor, Change::kNone);
      matrix.scales = Append(weight, fit->scales, scales,
                             HasByteScales(fit->recipe) ? Change::kNone : widening);
      ABSL_RETURN_IF_ERROR(CheckAgainst(config, weight));
      ABSL_RETURN_IF_ERROR(AddMultiplier(weight, shape));
      TakeMarkers(weight);
      return weight;
    }
    return Unusable("the tensor ", Quoted(name), " is ", TextOf(tensor), " and its scales ",
                    Quoted(scales_name), " are ", TextOf(scales), ", which fits no recipe");
  }

  static absl::Status CheckAgainst(const ModelConfig& config, const Weight& weight) {
    const Operand& matrix = weight.description;
    if (const auto block = OtherBlockSize(config, matrix.recipe, matrix.elements)) {
      return Unusable("by its config.json, ", Quoted(weight.name), " has blocks of ", block->rows,
                      " x ", block->cols, ", which fits no recipe");
    }
    if (config.rotates) {
      return Unusable("by its config.json, the layers around ", Quoted(weight.name),
                      " transform their inputs or outputs, which gemmd cannot do");
    }
    return absl::OkStatus();
  }

  absl::Status AddMultiplier(Weight& weight, std::span<const int64_t> shape) {
    Operand& matrix = weight.description;
    for (const auto& [ending, change] :
         {std::pair("_scale_2", Change::kToF32), std::pair("_weight_scale_2", Change::kToF32),
          std::pair("_global_scale", Change::kToF32Reciprocal)}) {
      const StoredTensor* factors = Take(weight.name + ending);
      if (factors == nullptr) continue;
      const auto layout = FitFactors(shape, *factors);
      if (!layout || !WidensToF32(factors->type) || matrix.multiplier) {
        return Unusable("the tensor ", Quoted(weight.name + ending), " is ", TextOf(*factors),
                        "; a matrix can have one second-level scale, a float");
      }
      matrix.multiplier = Append(weight, *layout, *factors, change);
    }
    if (matrix.recipe == Recipe::kNvfp4 && !matrix.multiplier) {
      return Unusable("the NVFP4 matrix ", Quoted(weight.name), " lacks its second-level scale, ",
                      Quoted(weight.name + "_scale_2"));
    }
    return absl::OkStatus();
  }

  // Takes the siblings that can be shown to change nothing.
  void TakeMarkers(Weight& weight) {
    const TensorName parts(weight.name);
    // bitsandbytes' format 0 is row-major.
    for (const std::string& name : {weight.name + "_zero_point", weight.name + "_format",
                                    absl::StrCat(parts.module, "_", parts.leaf, "_zero_point")}) {
      if (const StoredTensor* zeros = Take(name)) weight.zeros[name] = zeros;
    }
    // ComfyUI's note of the format. It swizzles the scales of blocks, and may rotate integers.
    const Operand& matrix = weight.description;
    if (IsFp8(matrix.elements.type) && !HasBlocks(matrix.recipe)) {
      Take(absl::StrCat(parts.module, "comfy_quant"));
    }
  }

  // Why the tensor may not be the plain numbers that it seems to be.
  std::optional<std::string> Doubt(const std::string& name, const StoredTensor& tensor,
                                   const Siblings& siblings) const {
    const bool narrow = IsNarrow(tensor) && !tensor.shape.empty();
    const bool may_be_packed =
        (tensor.type == kI32 || tensor.type == kI16) && tensor.shape.size() >= 2;
    if (!narrow && !may_be_packed) return std::nullopt;
    if (const auto format = siblings.ForeignFormat(name)) {
      return absl::StrCat("gemmd does not have ", *format);
    }
    std::optional<std::string_view> sibling = siblings.Stray(name);
    if (narrow && !sibling) sibling = siblings.Owned(name);
    const TensorName parts(name);
    const std::string method = ConfigOf(name).value_or(ModelConfig()).method;
    const std::string quantized =
        method.empty() ? "" : absl::StrCat(", in a model quantized by ", Quoted(method));
    if (sibling) {
      return absl::StrCat("gemmd cannot apply the sibling tensor ",
                          Quoted(sibling->substr(parts.module.size())), quantized);
    }
    if (parts.IsWeight() && !method.empty()) return "gemmd finds no scales" + quantized;
    return std::nullopt;
  }

  void AddPlain(const std::string& name, const StoredTensor& tensor, const Siblings& siblings) {
    if (std::optional<std::string> doubt = Doubt(name, tensor, siblings)) {
      weights_.left_out[name] = *std::move(doubt);
      return;
    }
    Weight& weight = weights_.served.emplace_back(name);
    weight.description.elements =
        Append(weight, LayoutOf(tensor.type, tensor.shape), tensor, Change::kNone);
  }

  const Inventory& inventory_;
  std::set<std::string_view> unused_;  // The tensors that are no part of a quantized matrix.
  Weights weights_;
};

}  // namespace

absl::StatusOr<Weights> AssembleWeights(const Inventory& inventory) {
  ABSL_ASSIGN_OR_RETURN(Weights weights, Assembler(inventory).Assemble());
  std::ranges::sort(weights.served, {}, &Weight::name);
  const auto twin = std::ranges::adjacent_find(weights.served, {}, &Weight::name);
  if (twin != weights.served.end()) {
    return Unusable("two matrices would be named ", Quoted(twin->name));
  }
  for (const Weight& weight : weights.served) ABSL_RETURN_IF_ERROR(Check(weight));
  return weights;
}

}  // namespace gemmd::server
