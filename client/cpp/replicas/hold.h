// What a BufferRef keeps alive.
#pragma once

#include <mutex>
#include <string>
#include <utility>

namespace gemmd::client {

class Hold {
 public:
  virtual ~Hold() = default;

  // Whether this process gives the memory out again, and so must know when the server has let go.
  virtual bool shared() const { return false; }
  // Says that the server may touch the memory at any later time.
  virtual void Retire() {}

  // The name that the buffer was given and left writable under, which references from before lack.
  std::string writable_name() const {
    const std::lock_guard lock(mutex_);
    return writable_name_;
  }
  void set_writable_name(std::string name) {
    const std::lock_guard lock(mutex_);
    writable_name_ = std::move(name);
  }

 private:
  mutable std::mutex mutex_;
  std::string writable_name_;
};

}  // namespace gemmd::client
