// Lays a program's private slots out in one block of memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "server/program/dataflow.h"

namespace gemmd::server {

// Uploads come first and results next, each in slot order, so that either kind moves in one copy.
// Temporaries follow, and share space where their lifetimes do not meet.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  // A private slot that must be cleared just before a step.
  struct Clearing {
    size_t step;
    int slot;
  };

  explicit Arena(const Dataflow& flow);

  int64_t bytes() const { return bytes_; }
  // Where the uploads end, and where the results do.
  int64_t uploads_end() const { return uploads_end_; }
  int64_t results_end() const { return results_end_; }
  // Of a private slot.
  int64_t offset(int slot) const { return offsets_[slot]; }
  // In order of step.
  const std::vector<Clearing>& clearings() const { return clearings_; }
  // The slots of device checks. They are cleared once in a run, however many rounds it repeats for.
  const std::vector<int>& checks() const { return checks_; }

 private:
  void PlaceTemporaries(const Dataflow& flow);

  std::vector<int64_t> offsets_;
  std::vector<Clearing> clearings_;
  std::vector<int> checks_;
  int64_t uploads_end_ = 0;
  int64_t results_end_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace gemmd::server
