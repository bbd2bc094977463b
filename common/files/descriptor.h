// Ownership of a file descriptor.
#pragma once

#include <unistd.h>

#include <utility>

namespace gemmd::files {

class Descriptor {
 public:
  // Takes what open() and its like return; a negative number is no descriptor.
  explicit Descriptor(int descriptor) : descriptor_(descriptor) {}
  Descriptor(Descriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~Descriptor() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  explicit operator bool() const { return descriptor_ >= 0; }
  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace gemmd::files
