#include "common/files/tensor_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "common/files/descriptor.h"
#include "common/files/npy.h"
#include "common/files/safetensors.h"

namespace gemmd::files {
namespace {

[[noreturn]] void ThrowErrno() { throw FileError(std::generic_category().message(errno)); }

struct Contents {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

Contents ReadToEnd(const Descriptor& file) {
  auto text = std::make_shared<std::string>();
  char block[1 << 16];
  for (ssize_t count = 0; (count = read(file.get(), block, sizeof(block))) != 0;) {
    if (count < 0 && errno != EINTR) ThrowErrno();
    if (count > 0) text->append(block, count);
  }
  return {*text, text};
}

Contents Load(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status = {};
  if (!file || fstat(file.get(), &status) != 0) ThrowErrno();
  const size_t size = status.st_size;
  if (!S_ISREG(status.st_mode) || size == 0) return ReadToEnd(file);
  void* mapped = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (mapped == MAP_FAILED) ThrowErrno();
  return {{static_cast<const char*>(mapped), size},
          std::shared_ptr<void>(mapped, [size](void* memory) { munmap(memory, size); })};
}

// The file and the tensor. Either may contain colons; the longest file that exists wins.
std::pair<std::string, std::string> Split(const std::string& path) {
  for (size_t end = path.size(); end != std::string::npos && end > 0;
       end = path.rfind(':', end - 1)) {
    const std::string file = path.substr(0, end);
    if (access(file.c_str(), F_OK) == 0) return {file, path.substr(std::min(end + 1, path.size()))};
  }
  return {path, ""};
}

Array Parse(std::string_view bytes, const std::string& tensor) {
  if (bytes.empty()) throw FileError("it is empty");
  if (kNpyMagic.starts_with(bytes.substr(0, kNpyMagic.size()))) {
    if (!tensor.empty()) throw FileError("a .npy file has no named tensors");
    return ParseNpy(bytes);
  }
  // A little-endian length of under 4 GiB, then a JSON object.
  if (bytes.size() > 8 && LittleEndian(bytes.substr(4, 4)) == 0 && bytes[8] == '{') {
    return ParseSafetensors(bytes, tensor);
  }
  constexpr std::pair<std::string_view, const char*> kLookalikes[] = {
      {"PK\x03\x04", "it is a zip archive (.npz or .pt); save the array as .npy or .safetensors"},
      {"\x1f\x8b", "it is compressed; run gunzip on it first"},
      {"version https://git-lfs", "it is a Git LFS pointer; run `git lfs pull`"}};
  for (const auto& [magic, advice] : kLookalikes) {
    if (bytes.starts_with(magic)) throw FileError(advice);
  }
  throw FileError("it is neither a .npy nor a .safetensors file");
}

void WriteAll(const Descriptor& file, const Array& array) {
  const std::string header = NpyHeader(array);
  for (std::string_view bytes : {std::string_view(header), array.bytes}) {
    while (!bytes.empty()) {
      const ssize_t count = write(file.get(), bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) ThrowErrno();
      if (count > 0) bytes.remove_prefix(count);
    }
  }
}

void Replace(const std::string& path, const Array& array) {
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {  // A pipe or a device is written, not replaced.
    const Descriptor stream(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!stream) ThrowErrno();
    return WriteAll(stream, array);
  }
  // A link keeps pointing at the file.
  const std::string target = exists ? std::filesystem::canonical(path).string() : path;
  const std::string partial = target + ".partial-" + std::to_string(std::random_device()());
  const Descriptor file(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) ThrowErrno();
  try {
    if (exists && fchmod(file.get(), old.st_mode & 0777) != 0) ThrowErrno();
    WriteAll(file, array);
    if (fsync(file.get()) != 0 || std::rename(partial.c_str(), target.c_str()) != 0) ThrowErrno();
  } catch (const FileError&) {
    unlink(partial.c_str());
    throw;
  }
}

}  // namespace

Array ReadArray(const std::string& path) {
  const auto [file, tensor] = Split(path);
  try {
    Contents contents = Load(file);
    Array array = Parse(contents.bytes, tensor);
    if (!array.owner) array.owner = std::move(contents.owner);
    return array;
  } catch (const FileError& error) {
    throw FileError(file + ": " + error.what());
  }
}

void WriteNpy(const std::string& path, const Array& array) {
  try {
    Replace(path, array);
  } catch (const FileError& error) {
    throw FileError(path + ": " + error.what());
  }
}

}  // namespace gemmd::files
