#include "server/preload/model_config.h"

#include <algorithm>

#include "server/base/errors.h"
#include "server/preload/json.h"

namespace gemmd::server {
namespace {

using Json = nlohmann::json;

constexpr int kDeepest = 12;

bool IsExtent(const Json& value) { return value.is_number() && value >= 1 && value <= 1 << 30; }

absl::Status ReadSetting(const std::string& key, const Json& value, ModelConfig& config) {
  if (value.is_null()) return absl::OkStatus();
  if (key == "weight_block_size" || key == "block_structure") {
    if (!value.is_array() || value.size() != 2 || !std::ranges::all_of(value, IsExtent)) {
      return absl::InvalidArgumentError(
          absl::StrCat("its ", key, " is not two numbers, such as [128, 128]"));
    }
    config.blocks.push_back({value[0].get<int64_t>(), value[1].get<int64_t>()});
  } else if (key == "group_size") {
    if (!value.is_number()) return absl::InvalidArgumentError("its group_size is not a number");
    if (IsExtent(value)) config.blocks.push_back({1, value.get<int64_t>()});  // -1: whole rows.
  } else if (key == "quant_method" && value.is_string() && config.method.empty()) {
    config.method = value.get<std::string>();
  } else if (key == "location") {  // Of a transform in compressed-tensors; the others are fused.
    config.rotates = config.rotates || value == "input" || value == "output";
  }
  return absl::OkStatus();
}

bool IsAboutActivations(std::string_view key) {
  return key.starts_with("input_") || key.starts_with("output_") || key.starts_with("kv_cache");
}

// Each tool nests its settings in its own way, but they agree on what to call them.
absl::Status Read(const Json& node, bool in_settings, int depth, ModelConfig& config) {
  if (!node.is_structured() || depth > kDeepest) return absl::OkStatus();
  const auto has = [&](const char* key, const Json& value) {
    return node.contains(key) && node[key] == value;
  };
  if (in_settings && has("qscheme", "per_channel") && (has("ch_axis", 1) || has("ch_axis", -1))) {
    config.channels_are_columns = true;  // Quark.
  }
  for (const auto& [key, value] : node.items()) {
    if (IsAboutActivations(key)) continue;
    if (in_settings) {
      ABSL_RETURN_IF_ERROR(ReadSetting(key, value, config));
    }
    const bool opens = key == "quantization_config" || key == "compression_config";
    ABSL_RETURN_IF_ERROR(Read(value, in_settings || opens, depth + 1, config));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(text));
  ModelConfig config;
  ABSL_RETURN_IF_ERROR(Read(json, /*in_settings=*/false, 0, config));
  return config;
}

}  // namespace gemmd::server
