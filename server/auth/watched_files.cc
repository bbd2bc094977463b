#include "server/auth/watched_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include <absl/log/log.h>

#include "common/files/descriptor.h"
#include "server/base/errors.h"

namespace gemmd::server {
namespace {

constexpr size_t kLargestFile = 16 << 20;

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const files::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return absl::ErrnoToStatus(errno, "cannot be read");
  std::string text;
  std::array<char, 16384> block;
  while (text.size() <= kLargestFile) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()));
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot be read");
    if (count == 0) return text;
    text.append(block.data(), count);
  }
  return absl::InvalidArgumentError("is larger than 16 MiB");
}

}  // namespace

absl::Status FlagFile::About(const absl::Status& status) const {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(flag, " ", Quoted(path), " ", status.message())};
}

WatchedFiles::Contents WatchedFiles::Read() const {
  std::vector<std::string> contents;
  for (const FlagFile& file : files_) {
    absl::StatusOr<std::string> text = ReadFile(file.path);
    if (!text.ok()) return file.About(text.status());
    contents.push_back(*std::move(text));
  }
  return contents;
}

absl::Status WatchedFiles::Load() {
  rereadable_ = std::ranges::all_of(files_, [](const FlagFile& file) {
    struct stat status = {};
    return stat(file.path.c_str(), &status) == 0 && S_ISREG(status.st_mode);
  });
  polled_ = tried_ = Read();
  return tried_.ok() ? apply_(*tried_) : tried_.status();
}

void WatchedFiles::Poll() {
  if (!rereadable_) return;
  const Contents before = std::exchange(polled_, Read());
  if (polled_ != before || polled_ == tried_) return;
  tried_ = polled_;
  const absl::Status status = tried_.ok() ? apply_(*tried_) : tried_.status();
  failing_ = !status.ok();
  if (status.ok()) {
    LOG(INFO) << "reloaded " << files_.front().flag;
  } else {
    LOG(ERROR) << status.message() << "; what was loaded before stays in force";
  }
}

}  // namespace gemmd::server
