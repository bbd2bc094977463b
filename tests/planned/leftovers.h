// The CPU backend gives each program fresh zeros. A GPU lane gives it whatever the last one left,
// which may be another tenant's, so no result may depend on it.
#pragma once

#include "server/program/dataflow.h"

namespace gemmd::server {

// Makes `leftover` the first value of every byte of the private slots that nothing is meant to
// clear.
inline void AddLeftovers(char leftover, Dataflow& flow) {
  // Slots that are filled cannot share their room, so large ones are left alone.
  constexpr int64_t kLargestSlot = 1 << 20;
  for (Slot& slot : flow.slots) {
    if (!slot.resident() && !slot.uploaded() && !slot.zeroed && slot.bytes <= kLargestSlot)
      slot.constant.assign(slot.bytes, leftover);
  }
}

}  // namespace gemmd::server
