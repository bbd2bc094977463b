// A folder for one test's files.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gemmd::test {

class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  std::string Path(const std::string& name = "") const { return path_ + "/" + name; }

  // Writes the file in place, making its folders. Returns its path.
  std::string Write(const std::string& name, std::string_view contents) const {
    std::filesystem::create_directories(std::filesystem::path(Path(name)).parent_path());
    std::ofstream(Path(name), std::ios::binary) << contents;
    return Path(name);
  }

  // Makes `name` a link to `target` in one step, as Kubernetes updates a volume.
  void Link(const std::string& name, const std::string& target) const {
    std::filesystem::create_symlink(target, Path("..link"));
    std::filesystem::rename(Path("..link"), Path(name));
  }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "gemmd-test-XXXXXX";
};

}  // namespace gemmd::test
