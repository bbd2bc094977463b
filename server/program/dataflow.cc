#include "server/program/dataflow.h"

namespace gemmd::server {

int64_t HostBytesOf(const Dataflow& flow) {
  size_t bytes = flow.slots.size() * sizeof(Slot) + flow.steps.size() * sizeof(Step);
  for (const Slot& slot : flow.slots) bytes += slot.constant.size();
  for (const Step& step : flow.steps) {
    if (PartsOf(step.op) == 1) continue;
    ForEachPart(step.op, [&bytes](const auto& part) { bytes += sizeof(part); });
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace gemmd::server
