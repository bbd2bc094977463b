#include "server/preload/folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <system_error>

#include <absl/strings/match.h>
#include <absl/time/time.h>

#include "common/files/descriptor.h"
#include "server/base/errors.h"

namespace gemmd::server {
namespace {

using Kind = FolderFile::Kind;

// Links can make a loop.
constexpr int kDeepestFolder = 8;

std::string StampOf(const struct stat& status) {
  auto nanos = [](timespec time) { return absl::ToUnixNanos(absl::TimeFromTimespec(time)); };
  return absl::StrCat(status.st_dev, ":", status.st_ino, ":", status.st_size, ":",
                      nanos(status.st_mtim), ":", nanos(status.st_ctim));
}

absl::Status Unreadable(const std::string& path, int error) {
  return absl::ErrnoToStatus(
      error, path.empty() ? "cannot be read"
                          : absl::StrCat("has ", Quoted(path), ", which cannot be read"));
}

std::optional<Kind> KindOf(std::string_view name) {
  if (name.ends_with(".safetensors")) return Kind::kTensors;
  if (name == "config.json") return Kind::kConfig;
  // Diffusers puts a variant before the extension: .safetensors.index.fp16.json.
  const bool index = absl::StrContains(name, ".safetensors.index.") && name.ends_with(".json");
  return index ? std::optional(Kind::kShardIndex) : std::nullopt;
}

// `prefix` is empty or ends with a slash.
absl::Status Walk(const std::string& folder, const std::string& prefix,
                  std::vector<FolderFile>& files) {
  if (std::ranges::count(prefix, '/') > kDeepestFolder) {
    return absl::InvalidArgumentError(
        absl::StrCat("has folders nested too deeply, at ", Quoted(prefix)));
  }
  std::error_code error;
  for (std::filesystem::directory_iterator entry(absl::StrCat(folder, "/", prefix), error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.') || name == "lost+found") continue;
    struct stat status = {};
    const bool found = stat(entry->path().c_str(), &status) == 0;
    if (found && S_ISDIR(status.st_mode)) {
      ABSL_RETURN_IF_ERROR(Walk(folder, absl::StrCat(prefix, name, "/"), files));
    } else if (const std::optional<Kind> kind = KindOf(name)) {
      if (!found || !S_ISREG(status.st_mode))
        return Unreadable(prefix + name, found ? EINVAL : errno);
      files.push_back({*kind, prefix + name, StampOf(status), status.st_size});
    }
  }
  return error ? Unreadable(prefix, error.value()) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<FolderFile>> ListFolder(const std::string& folder) {
  std::vector<FolderFile> files;
  ABSL_RETURN_IF_ERROR(Walk(folder, "", files));
  if (std::ranges::count(files, Kind::kTensors, &FolderFile::kind) == 0) {
    return absl::InvalidArgumentError("has no .safetensors file");
  }
  std::ranges::sort(files, {}, &FolderFile::path);
  return files;
}

absl::StatusOr<std::string> ReadRange(const std::string& folder, const FolderFile& file,
                                      int64_t offset, int64_t bytes) {
  const files::Descriptor opened(
      open(absl::StrCat(folder, "/", file.path).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!opened) return Unreadable(file.path, errno);
  std::string contents(bytes, '\0');
  int64_t done = 0;
  for (ssize_t count = 1; done < bytes && count > 0; done += count) {
    count = TEMP_FAILURE_RETRY(
        pread(opened.get(), contents.data() + done, bytes - done, offset + done));
    if (count < 0) return Unreadable(file.path, errno);
  }
  struct stat status = {};
  if (done < bytes || fstat(opened.get(), &status) != 0 || StampOf(status) != file.stamp) {
    return absl::AbortedError(
        absl::StrCat("has ", Quoted(file.path), ", which changed while it was read"));
  }
  return contents;
}

}  // namespace gemmd::server
