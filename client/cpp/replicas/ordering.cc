#include "client/cpp/replicas/ordering.h"

#include <utility>

#include "client/cpp/replicas/hold.h"

namespace gemmd::client {

std::string AliasOf(const BufferRef& buffer) {
  return buffer.name.empty() && buffer.hold ? buffer.hold->writable_name() : buffer.name;
}

void Ordering::Enter(const std::shared_ptr<Turn>& turn, const Footprint& footprint) {
  const auto follow = [&](Turn* earlier, bool needs_write) {
    if (earlier == nullptr || earlier == turn.get()) return;
    earlier->followers_.push_back({turn, needs_write});
    ++turn->blockers_;
  };
  const auto use = [&](std::string key, bool writes) {
    Users& users = buffers_[key];
    follow(users.writer, true);
    if (writes) {
      users.writer = turn.get();
      for (Turn* reader : std::exchange(users.readers, {})) follow(reader, false);
    } else {
      users.readers.insert(turn.get());
    }
    turn->keys_.push_back(std::move(key));
  };
  for (const BufferRefs* buffers : {&footprint.reads, &footprint.named, &footprint.writes}) {
    const bool writes = buffers == &footprint.writes;
    for (const BufferRef* buffer : *buffers) {
      std::string alias = AliasOf(*buffer);
      if (!buffer->id.empty() || alias.empty()) use(buffer->id, writes);
      if (!alias.empty()) use(std::move(alias), writes);
    }
  }
}

std::vector<std::shared_ptr<Turn>> Ordering::Leave(Turn& turn, bool failed) {
  for (const std::string& key : std::exchange(turn.keys_, {})) {
    const auto entry = buffers_.find(key);
    if (entry == buffers_.end()) continue;
    Users& users = entry->second;
    if (users.writer == &turn) users.writer = nullptr;
    users.readers.erase(&turn);
    if (users.writer == nullptr && users.readers.empty()) buffers_.erase(entry);
  }
  std::vector<std::shared_ptr<Turn>> freed;
  for (auto& [follower, needs_write] : std::exchange(turn.followers_, {})) {
    if (failed && needs_write) follower->missed_write_ = true;
    if (--follower->blockers_ == 0) freed.push_back(std::move(follower));
  }
  return freed;
}

}  // namespace gemmd::client
