// What the headers, shard indexes and config.json files of a folder say.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "gemmd/data_type.h"
#include "server/preload/folder.h"
#include "server/preload/model_config.h"

namespace gemmd::server {

struct StoredTensor {
  DataType type = DataType::kF32;
  std::vector<int64_t> shape;
  int file = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// Tensors that are not served, each with a reason that reads well after "because".
using LeftOut = std::map<std::string, std::string>;

// A tensor in a subfolder has its path in front of its name.
struct Inventory {
  std::map<std::string, StoredTensor> tensors;
  // Those that have a name but no contents that gemmd can read.
  LeftOut unreadable;
  // By subfolder, which is empty or ends with a slash. An error matters only to quantized matrices.
  std::map<std::string, absl::StatusOr<ModelConfig>> configs;
};

// Fails if a file is damaged or a shard is missing. Errors read well after the folder's name.
absl::StatusOr<Inventory> ReadInventory(const std::string& folder,
                                        std::span<const FolderFile> files);

}  // namespace gemmd::server
