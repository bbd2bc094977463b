#include "server/program/arena.h"

#include <algorithm>
#include <map>
#include <queue>

namespace gemmd::server {
namespace {

// Sums stop growing here, far beyond any device and far from overflow.
constexpr int64_t kImpossible = int64_t{1} << 61;

int64_t RoomFor(const Slot& slot) { return RoundUp(slot.bytes, Arena::kAlignment); }

// First fit over the holes that dead temporaries have left.
class Holes {
 public:
  explicit Holes(int64_t start) : end_(start), peak_(start) {}

  int64_t peak() const { return peak_; }

  int64_t Take(int64_t bytes) {
    const auto hole =
        std::ranges::find_if(holes_, [&](const auto& h) { return h.second >= bytes; });
    if (hole == holes_.end()) {
      const int64_t offset = std::exchange(end_, std::min(end_ + bytes, kImpossible));
      peak_ = std::max(peak_, end_);
      return offset;
    }
    const auto [offset, size] = *hole;
    holes_.erase(hole);
    if (size > bytes) holes_[offset + bytes] = size - bytes;
    return offset;
  }

  void Give(int64_t offset, int64_t bytes) {
    if (bytes == 0) return;
    if (const auto after = holes_.extract(offset + bytes)) bytes += after.mapped();
    if (auto before = holes_.lower_bound(offset); before != holes_.begin()) {
      if (--before; before->first + before->second == offset) {
        offset = before->first;
        bytes += holes_.extract(before).mapped();
      }
    }
    if (offset + bytes == end_) {
      end_ = offset;
    } else {
      holes_[offset] = bytes;
    }
  }

 private:
  std::map<int64_t, int64_t> holes_;  // Offset to size.
  int64_t end_;
  int64_t peak_;
};

}  // namespace

Arena::Arena(const Program& program) : program_(program), offsets_(program.slots.size()) {
  for (const bool replies : {false, true}) {
    for (size_t i = 0; i < program.slots.size(); ++i) {
      const Slot& slot = program.slots[i];
      if (slot.memory || !(replies ? slot.reply : slot.upload)) continue;
      offsets_[i] = std::exchange(bytes_, bytes_ + RoomFor(slot));
      if (slot.zeroed) clearings_.push_back({0, static_cast<int>(i)});
    }
  }
  if (std::ranges::any_of(program.slots, &Slot::temporary)) PlaceTemporaries();
}

void Arena::PlaceTemporaries() {
  struct Life {
    int slot;
    size_t first;
    size_t last;
    bool operator<(const Life& other) const { return last > other.last; }
  };
  std::vector<Life> lives;  // In order of first use.
  std::vector<int> life_of(program_.slots.size(), -1);
  for (size_t step = 0; step < program_.steps.size(); ++step) {
    ForEachView(program_.steps[step].op, [&](const View& view, Access) {
      if (!program_.slots[view.slot].temporary()) return;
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
      holes.Give(offsets_[living.top().slot], RoomFor(program_.slots[living.top().slot]));
    }
    offsets_[life.slot] = holes.Take(RoomFor(program_.slots[life.slot]));
    living.push(life);
    if (program_.slots[life.slot].zeroed) clearings_.push_back({life.first, life.slot});
  }
  bytes_ = holes.peak();
}

}  // namespace gemmd::server
