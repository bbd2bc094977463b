#include "server/preload/folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include <absl/log/log.h>
#include <absl/strings/numbers.h>
#include <absl/time/time.h>

#include "common/files/descriptor.h"
#include "common/files/safetensors.h"
#include "server/base/errors.h"

namespace gemmd::server {
namespace {

constexpr std::string_view kExtension = ".safetensors";
// Links can make a loop.
constexpr int kDeepest = 8;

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

// `prefix` is empty or ends with a slash.
absl::Status Walk(const std::string& folder, const std::string& prefix,
                  std::vector<WeightFile>& files) {
  if (std::ranges::count(prefix, '/') > kDeepest) {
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
    } else if (name.ends_with(kExtension)) {
      if (!found || !S_ISREG(status.st_mode))
        return Unreadable(prefix + name, found ? EINVAL : errno);
      files.push_back({prefix + name, StampOf(status), status.st_size});
    }
  }
  return error ? Unreadable(prefix, error.value()) : absl::OkStatus();
}

// Shards are called STEM-00001-of-00004.safetensors.
absl::Status CheckShards(std::span<const WeightFile> files) {
  std::map<std::pair<std::string_view, int>, int> found;
  for (const WeightFile& file : files) {
    const std::string_view name(file.path.data(), file.path.size() - kExtension.size());
    const size_t of = name.rfind("-of-");
    if (int count = 0; of != std::string::npos && absl::SimpleAtoi(name.substr(of + 4), &count)) {
      ++found[{name.substr(0, name.substr(0, of).find_last_not_of("0123456789") + 1), count}];
    }
  }
  for (const auto& [set, count] : found) {
    if (count >= set.second) continue;
    return absl::InvalidArgumentError(absl::StrCat("has only ", count, " of the ", set.second,
                                                   " shards ",
                                                   Quoted(absl::StrCat(set.first, "*"))));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<files::TensorEntry>> ReadIndex(const std::string& folder,
                                                          const WeightFile& file) {
  auto start = [&](int64_t bytes) {
    return ReadRange(folder, file, 0, std::min(bytes, file.bytes));
  };
  try {
    ABSL_ASSIGN_OR_RETURN(std::string header, start(64));
    if (header.starts_with("version https://git-lfs")) {
      throw files::FileError("it is a Git LFS pointer; run `git lfs pull`");
    }
    ABSL_ASSIGN_OR_RETURN(header, start(files::SafetensorsHeaderBytes(header)));
    return files::ParseSafetensorsIndex(header, file.bytes);
  } catch (const files::FileError& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("has ", Quoted(file.path), ", but ", error.what()));
  }
}

}  // namespace

absl::StatusOr<std::vector<WeightFile>> ListWeightFiles(const std::string& folder) {
  std::vector<WeightFile> files;
  ABSL_RETURN_IF_ERROR(Walk(folder, "", files));
  if (files.empty()) return absl::InvalidArgumentError("has no .safetensors file");
  std::ranges::sort(files, {}, &WeightFile::path);
  ABSL_RETURN_IF_ERROR(CheckShards(files));
  return files;
}

absl::StatusOr<std::map<std::string, StoredTensor>> ReadTensors(const std::string& folder,
                                                                std::span<const WeightFile> files) {
  std::map<std::string, StoredTensor> tensors;
  for (int i = 0; i < std::ssize(files); ++i) {
    const std::string& path = files[i].path;
    ABSL_ASSIGN_OR_RETURN(std::vector<files::TensorEntry> entries, ReadIndex(folder, files[i]));
    for (files::TensorEntry& entry : entries) {
      const std::string name = path.substr(0, path.rfind('/') + 1) + entry.name;
      if (!entry.type) {
        LOG(WARNING) << "not preloading " << Quoted(name) << ", whose type gemmd does not have";
        continue;
      }
      const auto [known, is_new] = tensors.try_emplace(name, *entry.type, std::move(entry.shape), i,
                                                       entry.offset, entry.bytes);
      if (is_new) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("has the tensor ", Quoted(entry.name), " in both ",
                       Quoted(files[known->second.file].path), " and ", Quoted(path),
                       "; give each model a subfolder"));
    }
  }
  return tensors;
}

absl::StatusOr<std::string> ReadRange(const std::string& folder, const WeightFile& file,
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
