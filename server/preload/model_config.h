// What a model's config.json says about its quantized matrices that their shapes do not.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace gemmd::server {

struct ModelConfig {
  // The elements that share a scale.
  struct Block {
    int64_t rows = 1;
    int64_t cols = 1;
  };

  // Such as "fp8" or "gptq". Empty for a model that is not said to be quantized.
  std::string method;
  // Every size that it names for weights. A model may mix several.
  std::vector<Block> blocks;
  // Whether a scale for each channel means one for each column, and not each row.
  bool channels_are_columns = false;
  // Whether layers must rotate their inputs or outputs as they run.
  bool rotates = false;
};

absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view text);

}  // namespace gemmd::server
