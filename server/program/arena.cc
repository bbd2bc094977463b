#include "server/program/arena.h"

#include <algorithm>
#include <map>
#include <queue>
#include <set>

namespace gemmd::server {
namespace {

// Sums stop growing here, far beyond any device and far from overflow.
constexpr int64_t kImpossible = int64_t{1} << 61;

int64_t RoomFor(const Slot& slot) { return RoundUp(slot.bytes, Arena::kAlignment); }

// Best fit over the holes that dead temporaries have left, in logarithmic time.
class Holes {
 public:
  explicit Holes(int64_t start) : end_(start), peak_(start) {}

  int64_t peak() const { return peak_; }

  int64_t Take(int64_t bytes) {
    const auto hole = by_size_.lower_bound({bytes, 0});
    if (hole == by_size_.end()) {
      const int64_t offset = std::exchange(end_, std::min(end_ + bytes, kImpossible));
      peak_ = std::max(peak_, end_);
      return offset;
    }
    const auto [size, offset] = *hole;
    Remove(offset);
    if (size > bytes) Add(offset + bytes, size - bytes);
    return offset;
  }

  void Give(int64_t offset, int64_t bytes) {
    // Once the sum has stopped growing, places overlap, and the arena will never be allocated.
    if (bytes == 0 || peak_ == kImpossible) return;
    if (by_offset_.contains(offset + bytes)) bytes += Remove(offset + bytes);
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      if (--before; before->first + before->second == offset) {
        offset = before->first;
        bytes += Remove(offset);
      }
    }
    if (offset + bytes == end_) {
      end_ = offset;
    } else {
      Add(offset, bytes);
    }
  }

 private:
  void Add(int64_t offset, int64_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }

  // Returns its size.
  int64_t Remove(int64_t offset) {
    const int64_t size = by_offset_.extract(offset).mapped();
    by_size_.erase({size, offset});
    return size;
  }

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t end_;
  int64_t peak_;
};

}  // namespace

Arena::Arena(const Dataflow& flow) : offsets_(flow.slots.size()) {
  std::vector<bool> is_check(flow.results);
  for (const DeviceCheck& check : flow.checks) is_check[check.result] = true;
  for (const bool results : {false, true}) {
    for (size_t i = 0; i < flow.slots.size(); ++i) {
      const Slot& slot = flow.slots[i];
      if (slot.resident() || !(results ? slot.returned() : slot.uploaded())) continue;
      offsets_[i] = std::exchange(bytes_, bytes_ + RoomFor(slot));
      if (results && is_check[slot.result]) {
        checks_.push_back(static_cast<int>(i));
      } else if (slot.zeroed) {
        clearings_.push_back({0, static_cast<int>(i)});
      }
    }
    (results ? results_end_ : uploads_end_) = bytes_;
  }
  if (std::ranges::any_of(flow.slots, &Slot::temporary)) PlaceTemporaries(flow);
}

void Arena::PlaceTemporaries(const Dataflow& flow) {
  struct Life {
    int slot;
    size_t first;
    size_t last;
    bool operator<(const Life& other) const { return last > other.last; }
  };
  std::vector<Life> lives;  // In order of first use.
  std::vector<int> life_of(flow.slots.size(), -1);
  for (size_t step = 0; step < flow.steps.size(); ++step) {
    ForEachView(flow.steps[step].op, [&](const View& view, Access) {
      if (!flow.slots[view.slot].temporary()) return;
      if (life_of[view.slot] < 0) {
        life_of[view.slot] = static_cast<int>(lives.size());
        lives.push_back({view.slot, step, step});
      }
      lives[life_of[view.slot]].last = step;
    });
  }

  Holes holes(bytes_);
  std::priority_queue<Life> living;
  for (const Life& life : lives) {
    for (; !living.empty() && living.top().last < life.first; living.pop()) {
      holes.Give(offsets_[living.top().slot], RoomFor(flow.slots[living.top().slot]));
    }
    offsets_[life.slot] = holes.Take(RoomFor(flow.slots[life.slot]));
    living.push(life);
    if (flow.slots[life.slot].zeroed) clearings_.push_back({life.first, life.slot});
  }
  bytes_ = holes.peak();
}

}  // namespace gemmd::server
