// ExecuteStream: packs the programs that are waiting into messages, and hands each result to the
// call that it answers.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "client/cpp/transport/connection.h"
#include "client/cpp/wire/payload.h"

namespace gemmd::client {

inline Failure ClientDestroyed() {
  return Failure({ErrorCode::kCancelled, "the client was destroyed"});
}

inline Failure MissedWrite() {
  return Failure({ErrorCode::kAborted, "an earlier write that this call needs has failed",
                  ErrorReason::kDependencyFailed});
}

// A program for a stream. Each time that it is queued it gets one of the two calls, on any thread.
class Submission {
 public:
  virtual ~Submission() = default;

  // The server has answered, and has let go of the program's memory.
  virtual void OnResult(const v1::TaggedResult& result, Part part) = 0;
  // The stream ended first. If the failure is `lost`, the program may have run, or may yet run.
  virtual void OnBreak(const Failure& failure) = 0;

  const Payload* payload = nullptr;
  int64_t bytes = 0;
  Deadline deadline;
  uint64_t failures_seen = 0;  // Stream::failures() when the program was made.
  bool ordered = false;        // Whether it uses buffers that other programs can write.
  bool writes = false;         // Whether it writes such buffers.

  // The stream's.
  uint64_t tag = 0;
  uint64_t failures_seen_on_call = 0;
  bool sent = false;
};

// Thread-safe. It starts a call when there is something to send, and when that ends for its age or
// because the token has changed, the unanswered programs move to a new one. Any other end is the
// stream's.
class Stream {
 public:
  // A message is full once it has `message_bytes`. `connection` must outlive every submission.
  static std::shared_ptr<Stream> Open(const Connection& connection, int64_t message_bytes);
  virtual ~Stream() = default;

  // Queues a program, or returns why it cannot be sent. Never calls `submission` itself.
  [[nodiscard]] virtual std::optional<Failure> Enqueue(std::shared_ptr<Submission> submission) = 0;
  // Starts sending what is queued.
  virtual void Flush() = 0;
  // The same, except that a thread in the midst of delivering this stream's results leaves a
  // message that is not yet full until it has delivered the rest.
  virtual void FlushSoon() = 0;
  // Sends what FlushSoon has left on this thread.
  static void FlushHeld();
  virtual void Cancel() = 0;

  virtual bool ended() const = 0;
  // How many programs have failed.
  virtual uint64_t failures() const = 0;
};

}  // namespace gemmd::client
