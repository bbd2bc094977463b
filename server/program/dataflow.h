// Slots of bytes, and the steps that read and write them: what every valid request becomes.
//
// Every view lies within its slot, and no op writes bytes that it also reads or writes elsewhere,
// except in place where the op allows it. Everything below the decoder relies on that.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/program/ops.h"

namespace gemmd::server {

// A range of bytes: in a buffer, or else private to one run. It holds no address and no payload;
// those come with each call, in its Bindings.
struct Slot {
  static constexpr int kNone = -1;

  int64_t bytes = 0;
  int buffer = kNone;    // Which of the call's buffers it lies in.
  int64_t base = 0;      // Where it starts there.
  bool on_host = false;  // The buffer is shared memory.
  bool frozen = false;   // Nothing else can write the buffer, so it needs no ordering.
  int input = kNone;     // Which of the call's inputs is copied in before the first step.
  int result = kNone;    // Which of the call's results is copied out after the last.
  bool zeroed = false;   // A private slot that must start as zeros.
  std::string constant;  // Copied in before the first step, if it is not empty.

  bool resident() const { return buffer != kNone; }
  bool uploaded() const { return input != kNone || !constant.empty(); }
  bool returned() const { return result != kNone; }
  bool temporary() const { return !resident() && !uploaded() && !returned(); }
};

struct Step {
  Op op;
  int origin = 0;  // Which of the request's ops it serves.
};

// A result that an op sets to something other than zero if it finds its sizes wrong.
struct DeviceCheck {
  int result;
  std::string message;
};

struct Dataflow {
  std::vector<Slot> slots;
  std::vector<Step> steps;
  std::vector<DeviceCheck> checks;
  int results = 0;  // How many slots are returned. They are numbered in order of slot.
  // Its bits must not depend on other work: it is never merged, and no timing chooses its kernels.
  bool reproducible = false;

  // Adds a slot, and returns a view of it from its first byte.
  View Add(const Layout& layout, Slot slot) {
    slots.push_back(std::move(slot));
    return {layout, static_cast<int>(slots.size()) - 1};
  }
  View AddTemporary(const Layout& layout) { return Add(layout, {.bytes = layout.SpanBytes()}); }
  View AddResult(const Layout& layout, Slot slot) {
    slot.result = results++;
    return Add(layout, std::move(slot));
  }
};

// About how much of the host's memory it takes.
int64_t HostBytesOf(const Dataflow& flow);

}  // namespace gemmd::server
