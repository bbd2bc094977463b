// The two ways in which a checkpoint says which shards it has: their names, and an index.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace gemmd::server {

// Fails unless every set of paths like STEM-00001-of-00004.safetensors is whole. The message reads
// well after the folder's name.
absl::Status CheckShardNumbers(const std::set<std::string>& paths);

struct ShardIndex {
  std::set<std::string> shards;  // Paths from the index's own folder.
  std::vector<std::string> tensors;
};

// Parses a model.safetensors.index.json.
absl::StatusOr<ShardIndex> ParseShardIndex(std::string_view text);

}  // namespace gemmd::server
