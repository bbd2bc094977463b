#include "client/cpp/replicas/ordering.h"

#include <utility>

namespace gemmd::client {

void Ordering::Enter(const std::shared_ptr<Turn>& turn, const Footprint& footprint) {
  turn->footprint_ = &footprint;
  const auto follow = [&](Turn* earlier, bool needs_write) {
    if (earlier == nullptr || earlier == turn.get()) return;
    earlier->followers_.push_back({turn, needs_write});
    ++turn->blockers_;
  };
  for (const BufferRef* buffer : footprint.reads) {
    Users& users = buffers_[buffer->id];
    follow(users.writer, true);
    users.readers.insert(turn.get());
  }
  for (const BufferRef* buffer : footprint.writes) {
    Users& users = buffers_[buffer->id];
    follow(std::exchange(users.writer, turn.get()), true);
    for (Turn* reader : std::exchange(users.readers, {})) follow(reader, false);
  }
}

std::vector<std::shared_ptr<Turn>> Ordering::Leave(Turn& turn, bool failed) {
  const Footprint& footprint = *std::exchange(turn.footprint_, nullptr);
  for (const BufferRefs* buffers : {&footprint.reads, &footprint.writes}) {
    for (const BufferRef* buffer : *buffers) {
      const auto entry = buffers_.find(buffer->id);
      if (entry == buffers_.end()) continue;
      Users& users = entry->second;
      if (users.writer == &turn) users.writer = nullptr;
      users.readers.erase(&turn);
      if (users.writer == nullptr && users.readers.empty()) buffers_.erase(entry);
    }
  }
  std::vector<std::shared_ptr<Turn>> freed;
  for (auto& [follower, needs_write] : std::exchange(turn.followers_, {})) {
    if (failed && needs_write) follower->missed_write_ = true;
    if (--follower->blockers_ == 0) freed.push_back(std::move(follower));
  }
  return freed;
}

}  // namespace gemmd::client
