// Lays a program's private slots out in one block of memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "server/program/program.h"

namespace gemmd::server {

// Uploads come first and replies next, each in slot order, so that either kind moves in one copy.
// Temporaries follow, and share space where their lifetimes do not meet.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  // A private slot that must be cleared just before a step.
  struct Clearing {
    size_t step;
    int slot;
  };

  // `program` must outlive this.
  explicit Arena(const Program& program);

  int64_t bytes() const { return bytes_; }
  // In order of step.
  const std::vector<Clearing>& clearings() const { return clearings_; }

  // Gives the arena its memory: `bytes()` of it, aligned to kAlignment.
  void Place(void* base) { base_ = static_cast<std::byte*>(base); }

  std::byte* Address(int slot) const {
    const Slot& s = program_.slots[slot];
    return s.memory ? s.memory->data() + s.base : base_ + offsets_[slot];
  }

  // As the argument of an op's Map, turns its views into tensors.
  Tensor operator()(const View& view, Access /*access*/ = Access::kRead) const {
    return {view, view ? Address(view.slot) + view.offset : nullptr};
  }

 private:
  void PlaceTemporaries();

  const Program& program_;
  std::vector<int64_t> offsets_;
  std::vector<Clearing> clearings_;
  int64_t bytes_ = 0;
  std::byte* base_ = nullptr;
};

}  // namespace gemmd::server
