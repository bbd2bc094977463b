// What a call computes, apart from how it travels and how long it waits.
#pragma once

#include "client/cpp/replicas/instance.h"
#include "client/cpp/wire/decode.h"
#include "client/cpp/wire/footprint.h"
#include "client/cpp/wire/payload.h"

namespace gemmd::client {

// Used by one thread at a time. Each attempt is a Stage, and then a Recover or a Finish.
class Work {
 public:
  virtual ~Work() = default;

  // Its buffers never change.
  virtual const Footprint& footprint() const = 0;

  // Returns what to send to `instance`, valid until the next Stage, or null if getting it ready
  // takes calls of its own and this one may not block. Throws Error.
  virtual const Payload* Stage(Instance& instance, const CallContext& context, bool may_block) = 0;
  // Learns from a failure. Returns whether nothing has run, and a new attempt would be different.
  virtual bool Recover(Instance& instance, const Error& error) = 0;
  // Results that took a detour through a buffer are added to `fetches`. Throws Error.
  virtual ProgramResult Finish(Instance& instance, const Answer& answer, Fetches& fetches) = 0;
};

// A server from before prepared programs takes a prepared call on a stream for an empty program.
inline void ExpectResults(const Answer& answer) {
  if (!answer.results.empty()) return;
  throw Error(ErrorCode::kNotFound, "the server did not run the prepared program",
              ErrorReason::kProgramNotFound);
}

}  // namespace gemmd::client
