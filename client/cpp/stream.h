// One ExecuteStream call: packs the programs that are waiting into messages, and hands each result
// to the call that it answers.
#pragma once

#include <cstdint>
#include <memory>

#include "client/cpp/connection.h"
#include "gemmd/v1/program.pb.h"

namespace gemmd::client {

// Gets exactly one of these calls, on any thread.
class Receiver {
 public:
  virtual ~Receiver() = default;

  // The server has answered, and has let go of the program's memory.
  virtual void OnResult(v1::TaggedResult& result) = 0;
  // The stream ended first. The program may have run, or may yet run.
  virtual void OnBreak(const Error& error) = 0;
};

// Thread-safe. It keeps itself alive until it has ended.
class Stream {
 public:
  // A message is full once it has `message_bytes`. `connection` must outlive every receiver.
  static std::shared_ptr<Stream> Open(const Connection& connection, int64_t message_bytes);
  virtual ~Stream() = default;

  // Queues a program of `bytes` bytes, which lives as long as `receiver`, and gives it a tag and a
  // timeout. Never calls `receiver` itself; returns false, and drops it, if the stream has ended.
  [[nodiscard]] virtual bool Enqueue(v1::TaggedProgram& program, int64_t bytes, Deadline deadline,
                                     std::shared_ptr<Receiver> receiver) = 0;
  // Starts sending what is queued.
  virtual void Flush() = 0;
  // The same, except that a thread in the midst of delivering this stream's results leaves a
  // message that is not yet full until it has delivered the rest.
  virtual void FlushSoon() = 0;
  virtual void Cancel() = 0;

  virtual bool ended() const = 0;
  // How many failed results have arrived.
  virtual uint64_t failures() const = 0;
};

}  // namespace gemmd::client
