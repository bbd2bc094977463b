#include "server/preload/inventory.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "common/files/safetensors.h"
#include "server/base/errors.h"
#include "server/preload/shards.h"

namespace gemmd::server {
namespace {

using Kind = FolderFile::Kind;

constexpr int64_t kLongestJson = 100'000'000;
constexpr std::string_view kLfsPointer = "version https://git-lfs";
constexpr std::string_view kLfsAdvice = "it is a Git LFS pointer; run `git lfs pull`";

absl::Status Damaged(const FolderFile& file, std::string_view how) {
  return absl::InvalidArgumentError(absl::StrCat("has ", Quoted(file.path), ", but ", how));
}

template <typename T>
absl::StatusOr<T> ReadJson(const std::string& folder, const FolderFile& file,
                           absl::StatusOr<T> (*parse)(std::string_view)) {
  if (file.bytes > kLongestJson) return Damaged(file, "it is too large");
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadRange(folder, file, 0, file.bytes));
  if (text.starts_with(kLfsPointer)) return Damaged(file, kLfsAdvice);
  absl::StatusOr<T> parsed = parse(text);
  if (!parsed.ok()) return Damaged(file, parsed.status().message());
  return parsed;
}

absl::StatusOr<std::vector<files::TensorEntry>> ReadHeader(const std::string& folder,
                                                           const FolderFile& file) {
  auto start = [&](int64_t bytes) {
    return ReadRange(folder, file, 0, std::min(bytes, file.bytes));
  };
  try {
    ABSL_ASSIGN_OR_RETURN(std::string header, start(std::ssize(kLfsPointer)));
    if (header == kLfsPointer) return Damaged(file, kLfsAdvice);
    ABSL_ASSIGN_OR_RETURN(header, start(files::SafetensorsHeaderBytes(header)));
    return files::ParseSafetensorsIndex(header, file.bytes);
  } catch (const files::FileError& error) {
    return Damaged(file, error.what());
  }
}

class Reader {
 public:
  Reader(const std::string& folder, std::span<const FolderFile> files)
      : folder_(folder), files_(files) {}

  absl::StatusOr<Inventory> Read() && {
    for (int i = 0; i < std::ssize(files_); ++i) {
      if (files_[i].kind == Kind::kTensors) {
        ABSL_RETURN_IF_ERROR(AddTensors(i));
      }
    }
    for (const FolderFile& file : files_) {
      if (file.kind == Kind::kShardIndex) {
        ABSL_RETURN_IF_ERROR(FollowIndex(file));
      }
      if (file.kind == Kind::kConfig) {
        inventory_.configs.emplace(file.subfolder(), ReadJson(folder_, file, ParseModelConfig));
      }
    }
    ABSL_RETURN_IF_ERROR(CheckShardNumbers(shards_));
    return std::move(inventory_);
  }

 private:
  absl::Status AddTensors(int index) {
    const FolderFile& file = files_[index];
    shards_.insert(file.path);
    subfolders_.insert(file.subfolder());
    ABSL_ASSIGN_OR_RETURN(std::vector<files::TensorEntry> entries, ReadHeader(folder_, file));
    for (files::TensorEntry& entry : entries) {
      const std::string name = file.subfolder() + entry.name;
      if (!entry.type) {
        inventory_.unreadable[name] = "gemmd does not have the type";
        continue;
      }
      const auto [known, is_new] = inventory_.tensors.try_emplace(
          name, *entry.type, std::move(entry.shape), index, entry.offset, entry.bytes);
      if (is_new) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("has the tensor ", Quoted(entry.name), " in both ",
                       Quoted(files_[known->second.file].path), " and ", Quoted(file.path),
                       "; give each model a subfolder"));
    }
    return absl::OkStatus();
  }

  absl::Status FollowIndex(const FolderFile& file) {
    ABSL_ASSIGN_OR_RETURN(const ShardIndex index, ReadJson(folder_, file, ParseShardIndex));
    const std::string subfolder = file.subfolder();
    const auto present = [&](const std::string& shard) {
      return shards_.contains(std::filesystem::path(subfolder + shard).lexically_normal());
    };
    // Many repositories hold a model in two forms, of which one is downloaded, with every index.
    if (subfolders_.contains(subfolder) && std::ranges::none_of(index.shards, present)) {
      return absl::OkStatus();
    }
    if (const auto missing = std::ranges::find_if_not(index.shards, present);
        missing != index.shards.end()) {
      return absl::InvalidArgumentError(absl::StrCat("lacks the shard ", Quoted(*missing),
                                                     ", which ", Quoted(file.path), " names"));
    }
    // This is no error, because tools that drop tied or unused tensors often keep the index.
    for (const std::string& tensor : index.tensors) {
      if (inventory_.tensors.contains(subfolder + tensor)) continue;
      inventory_.unreadable.try_emplace(subfolder + tensor, "no shard holds what the index lists");
    }
    return absl::OkStatus();
  }

  const std::string& folder_;
  const std::span<const FolderFile> files_;
  std::set<std::string> shards_;      // The paths of the .safetensors files,
  std::set<std::string> subfolders_;  // and where they are.
  Inventory inventory_;
};

}  // namespace

absl::StatusOr<Inventory> ReadInventory(const std::string& folder,
                                        std::span<const FolderFile> files) {
  return Reader(folder, files).Read();
}

}  // namespace gemmd::server
