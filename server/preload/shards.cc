#include "server/preload/shards.h"

#include <map>
#include <utility>

#include <absl/strings/numbers.h>
#include <nlohmann/json.hpp>

#include "server/base/errors.h"
#include "server/preload/json.h"

namespace gemmd::server {

absl::Status CheckShardNumbers(const std::set<std::string>& paths) {
  constexpr std::string_view kOf = "-of-";
  constexpr std::string_view kDigits = "0123456789";
  std::map<std::pair<std::string_view, int>, std::set<int>> sets;
  for (const std::string_view path : paths) {
    const size_t of = path.rfind(kOf);
    if (of == std::string_view::npos) continue;
    const std::string_view before = path.substr(0, of);
    const std::string_view after = path.substr(of + kOf.size());
    const std::string_view stem = before.substr(0, before.find_last_not_of(kDigits) + 1);
    int number = 0;
    int count = 0;
    if (after.find('/') == std::string_view::npos &&
        absl::SimpleAtoi(before.substr(stem.size()), &number) &&
        absl::SimpleAtoi(after.substr(0, after.find('.')), &count)) {
      sets[{stem, count}].insert(number);
    }
  }
  for (const auto& [set, numbers] : sets) {
    const auto& [stem, count] = set;
    // Most count from 1. Those that count from 0 may end on `count`, as gpt-oss does, or before it.
    const bool one_more = numbers.contains(0) && numbers.contains(count);
    const int64_t wanted = int64_t{count} + (one_more ? 1 : 0);
    if (std::ssize(numbers) >= wanted) continue;
    return absl::InvalidArgumentError(absl::StrCat("has only ", numbers.size(), " of the ", wanted,
                                                   " shards ", Quoted(absl::StrCat(stem, "*"))));
  }
  return absl::OkStatus();
}

absl::StatusOr<ShardIndex> ParseShardIndex(std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json json, ParseJsonObject(text));
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object()) {
    return absl::InvalidArgumentError("it has no weight_map from tensors to files");
  }
  ShardIndex index;
  for (const auto& [tensor, shard] : map->items()) {
    if (!shard.is_string()) {
      return absl::InvalidArgumentError(absl::StrCat("it gives no file for ", Quoted(tensor)));
    }
    index.tensors.push_back(tensor);
    index.shards.insert(shard.get<std::string>());
  }
  return index;
}

}  // namespace gemmd::server
