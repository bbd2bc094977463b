#include "server/program/footprint.h"

#include <algorithm>
#include <tuple>

namespace gemmd::server {

std::vector<BufferRange> RangesOf(const Dataflow& flow) {
  auto ordered = [](const Slot& slot) { return slot.resident() && !slot.frozen; };
  if (std::ranges::none_of(flow.slots, ordered)) return {};

  std::vector<BufferRange> ranges;
  auto add = [&](const Slot& slot, int64_t offset, int64_t bytes, bool writes) {
    if (!ordered(slot) || bytes == 0) return;
    ranges.push_back({slot.buffer, slot.base + offset, slot.base + offset + bytes, writes});
  };
  for (const Slot& slot : flow.slots) {
    if (slot.uploaded() || slot.returned()) add(slot, 0, slot.bytes, slot.uploaded());
  }
  for (const Step& step : flow.steps) {
    ForEachView(step.op, [&](const View& view, Access access) {
      add(flow.slots[view.slot], view.offset, view.SpanBytes(), ops::Writes(access));
    });
  }

  std::ranges::sort(ranges, {},
                    [](const BufferRange& r) { return std::tuple(r.buffer, r.writes, r.begin); });
  std::vector<BufferRange> joined;
  for (const BufferRange& range : ranges) {
    BufferRange* last = joined.empty() ? nullptr : &joined.back();
    if (last && last->buffer == range.buffer && last->writes == range.writes &&
        range.begin <= last->end) {
      last->end = std::max(last->end, range.end);
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

bool UpdatesInPlace(std::vector<BufferRange> ranges) {
  std::ranges::sort(ranges, {}, [](const BufferRange& r) { return std::tuple(r.buffer, r.begin); });
  return std::ranges::adjacent_find(ranges, [](const BufferRange& a, const BufferRange& b) {
           return a.buffer == b.buffer && b.begin < a.end;
         }) != ranges.end();
}

Footprint FootprintOf(std::span<const BufferRange> ranges, const Bindings& bindings) {
  Footprint footprint;
  footprint.reserve(ranges.size());
  for (const auto& [buffer, begin, end, writes] : ranges) {
    footprint.push_back({bindings.buffers[buffer].get(), begin, end, writes});
  }
  return footprint;
}

}  // namespace gemmd::server
