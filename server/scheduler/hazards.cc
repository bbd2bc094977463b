#include "server/scheduler/hazards.h"

#include <algorithm>
#include <limits>

namespace gemmd::server {

namespace {

constexpr int64_t kWorkPerExtent = 64;
// What a buffer with few ranges can save up beyond theirs.
constexpr int64_t kSpareWork = 1024;

}  // namespace

void Hazards::Add(const std::shared_ptr<Node>& node, Footprint footprint) {
  for (const Extent& extent : footprint) {
    History& history = histories_[extent.memory];
    history.allowance = std::min(history.allowance + kWorkPerExtent,
                                 kWorkPerExtent * ++history.live_extents + kSpareWork);
    history.allowance -= AddExtent(history, extent, node);
    if (history.allowance >= 0) continue;
    AddExtent(history, {.begin = 0, .end = std::numeric_limits<int64_t>::max(), .writes = true},
              node);
    history.allowance = 0;
  }
  node->footprint_ = std::move(footprint);
}

int64_t Hazards::AddExtent(History& history, const Extent& extent,
                           const std::shared_ptr<Node>& node) {
  auto& segments = history.segments;
  if (segments.size() > history.prune_at) Prune(history);
  int64_t work = 0;
  for (const int64_t edge : {extent.begin, extent.end}) {
    const auto around = std::prev(segments.upper_bound(edge));
    if (around->first == edge) continue;
    work += std::ssize(around->second.readers);
    segments.emplace(edge, Segment(around->second));
  }

  auto wait_for = [&](const std::shared_ptr<Node>& earlier) {
    if (!earlier || earlier->released_ || earlier == node) return;
    if (!earlier->dependents_.empty() && earlier->dependents_.back() == node) return;
    earlier->dependents_.push_back(node);
    ++node->blockers_;
  };
  const auto first = segments.find(extent.begin);
  const auto end = segments.find(extent.end);
  for (auto it = first; it != end; ++it) {
    auto& [writer, readers] = it->second;
    wait_for(writer);
    work += 1 + (extent.writes ? std::ssize(readers) : 0);
    if (extent.writes) {
      std::ranges::for_each(readers, wait_for);
      continue;
    }
    if (readers.size() == readers.capacity()) {
      std::erase_if(readers, [](const auto& reader) { return reader->released_; });
      readers.reserve(2 * readers.size());
    }
    readers.push_back(node);
  }
  if (extent.writes) {
    first->second = {.writer = node};
    segments.erase(std::next(first), end);
  }
  return work;
}

// Joins neighbouring segments that nothing unreleased touches. A buffer that is never idle would
// otherwise keep an edge for every offset ever used.
void Hazards::Prune(History& history) {
  auto released = [](const std::shared_ptr<Node>& node) { return !node || node->released_; };
  bool last_was_idle = false;
  for (auto it = history.segments.begin(); it != history.segments.end();) {
    const bool idle =
        released(it->second.writer) && std::ranges::all_of(it->second.readers, released);
    it = idle && last_was_idle ? history.segments.erase(it) : std::next(it);
    last_was_idle = idle;
  }
  history.prune_at = 2 * history.segments.size() + 16;
}

void Hazards::Release(Node& node, std::vector<std::shared_ptr<Node>>& unblocked) {
  node.released_ = true;
  for (auto& dependent : std::exchange(node.dependents_, {})) {
    if (--dependent->blockers_ == 0) unblocked.push_back(std::move(dependent));
  }
  for (const Extent& extent : std::exchange(node.footprint_, {})) {
    const auto history = histories_.find(extent.memory);
    if (--history->second.live_extents == 0) histories_.erase(history);
  }
}

}  // namespace gemmd::server
