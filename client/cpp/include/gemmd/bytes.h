// Host memory that operands and results live in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace gemmd {

// A read-only range of host memory, borrowed or owned. Copies share the range.
class Bytes {
 public:
  Bytes() = default;
  // `owner` keeps `range` alive. Owned memory is sent without a copy, so it must not change while a
  // call uses it.
  Bytes(std::span<const std::byte> range, std::shared_ptr<const void> owner)
      : range_(range), owner_(std::move(owner)) {}

  // The memory must stay valid and unchanged until every call that uses it has completed. It is
  // copied once on its way out, and is never touched after that, even if a deadline cut a call off.
  static Bytes Borrow(const void* data, int64_t size) {
    return {{static_cast<const std::byte*>(data), static_cast<size_t>(size)}, nullptr};
  }
  template <typename T>
  static Bytes Own(std::vector<T> elements) {
    auto owner = std::make_shared<const std::vector<T>>(std::move(elements));
    return {std::as_bytes(std::span(*owner)), owner};
  }

  const std::byte* data() const { return range_.data(); }
  int64_t size() const { return static_cast<int64_t>(range_.size()); }
  bool empty() const { return range_.empty(); }
  // Null for borrowed memory.
  const std::shared_ptr<const void>& owner() const { return owner_; }

  // Requires that the part lies inside.
  Bytes Slice(int64_t offset, int64_t size) const { return {range_.subspan(offset, size), owner_}; }
  // Requires memory that is aligned for T. Memory that the library allocates always is.
  template <typename T>
  std::span<const T> As() const {
    return {reinterpret_cast<const T*>(range_.data()), range_.size() / sizeof(T)};
  }

 private:
  std::span<const std::byte> range_;
  std::shared_ptr<const void> owner_;
};

}  // namespace gemmd
