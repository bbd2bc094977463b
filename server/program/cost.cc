#include "server/program/cost.h"

#include <algorithm>

namespace gemmd::server {
namespace {

// No kernel is quicker for a result that is thinner than this.
constexpr int64_t kLeastTile = 16;
// What the host spends on a launch, and on each further item of a list.
constexpr double kStepSeconds = 2e-6;
constexpr double kItemSeconds = 0.5e-6;

double RateOf(const GemmWork& work, const Speeds& speeds) {
  const DataType accumulator = work.accumulator;
  const int bits = std::max(BitsOf(work.a), BitsOf(work.b));
  if (IsInteger(accumulator)) return bits == 8 ? speeds.narrow_flops : speeds.integer_flops;
  if (accumulator == DataType::kF64 || accumulator == DataType::kC128) return speeds.f64_flops;
  return bits <= 16 ? speeds.narrow_flops : speeds.f32_flops;
}

// Leaves `cost.own_seconds` out of `cost.seconds`.
void AddStep(const Step& step, const Dataflow& flow, const Speeds& speeds, Cost& cost) {
  cost.seconds += kStepSeconds + kItemSeconds * static_cast<double>(PartsOf(step.op) - 1);
  const std::optional<GemmWork> work = GemmWorkOf(step.op);
  if (work) {
    const double rate = RateOf(*work, speeds);
    cost.own_seconds += work->flops / rate;
    cost.seconds += (GemmWorkOf(step.op, kLeastTile)->flops - work->flops) / rate;
  }
  const int64_t most_visited = MostVisited(step.op);
  ForEachView(step.op, [&](const View& view, Access access) {
    const Slot& slot = flow.slots[view.slot];
    // What is broadcast costs a product nothing beyond its FLOPs. Other ops visit every repeat.
    const int64_t visited = BytesOf(view.type, std::min(view.elements(), most_visited));
    const double bytes = work ? std::min(visited, view.SpanBytes()) : visited;
    const bool shareable = slot.resident() && !ops::Writes(access);
    (shareable ? cost.seconds : cost.own_seconds) +=
        bytes / (slot.on_host ? speeds.link_bytes : speeds.memory_bytes);
  });
}

}  // namespace

Cost CostOf(const Dataflow& flow, const Speeds& speeds) {
  Cost cost;
  for (const Slot& slot : flow.slots) {
    if (slot.uploaded()) cost.upload_bytes += slot.bytes;
    // A sum of sizes that were not yet checked must not overflow.
    if (slot.returned())
      cost.reply_bytes = std::min(cost.reply_bytes + slot.bytes, kBeyondAnyLimit);
    if (slot.zeroed) cost.own_seconds += static_cast<double>(slot.bytes) / speeds.memory_bytes;
  }
  cost.own_seconds += static_cast<double>(cost.upload_bytes + cost.reply_bytes) / speeds.link_bytes;
  for (const Step& step : flow.steps) AddStep(step, flow, speeds, cost);
  cost.seconds += cost.own_seconds;
  return cost;
}

double SecondsOf(const Step& step, const Dataflow& flow, const Speeds& speeds) {
  Cost cost;
  AddStep(step, flow, speeds, cost);
  return cost.seconds + cost.own_seconds;
}

}  // namespace gemmd::server
