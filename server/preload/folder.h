// The files of the checkpoints under a folder. Errors read well after the folder's name.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace gemmd::server {

struct FolderFile {
  enum class Kind : uint8_t { kTensors, kShardIndex, kConfig };

  Kind kind = Kind::kTensors;
  std::string path;   // From the folder.
  std::string stamp;  // Differs once the file has been written or replaced.
  int64_t bytes = 0;

  // Empty, or ends with a slash.
  std::string subfolder() const { return path.substr(0, path.rfind('/') + 1); }
  bool operator==(const FolderFile&) const = default;
};

// In order of path. Follows links, and passes over names that start with a dot, where Kubernetes
// and download tools keep their own things.
absl::StatusOr<std::vector<FolderFile>> ListFolder(const std::string& folder);

// Files are read and never mapped: a mapped file that shrinks would end the process.
absl::StatusOr<std::string> ReadRange(const std::string& folder, const FolderFile& file,
                                      int64_t offset, int64_t bytes);

}  // namespace gemmd::server
