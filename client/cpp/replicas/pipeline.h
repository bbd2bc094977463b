// Asynchronous calls, from Submit to their callbacks.
#pragma once

#include <bitset>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include <absl/container/inlined_vector.h>

#include "client/cpp/calls/work.h"
#include "client/cpp/replicas/ordering.h"
#include "client/cpp/transport/stream.h"
#include "client/cpp/transport/thread_pool.h"
#include "gemmd/client.h"

namespace gemmd::client {

class Router;
struct Replica;

// The asynchronous calls of one replica. A call goes straight onto the stream, where the server
// orders it, unless it must first upload its operands or prepare its program. Then it waits, and so
// do just those later calls whose order with it matters. They also wait for the answer to a
// prepared call, because the server may have forgotten its handle. Thread-safe.
class Pipeline {
 public:
  explicit Pipeline(Replica& replica);

  // See Client::Submit. A call moves on if its replica goes away, unless it has a buffer by id, or
  // by a name that a submitted call has written.
  static void Submit(Router& router, std::unique_ptr<Work> work, Callback<ProgramResult> done,
                     const CallOptions& options);
  // Cancels the calls that are left, and waits for their callbacks. Needed before destruction.
  void Close();

 private:
  class Call;
  using Calls = absl::InlinedVector<std::shared_ptr<Call>, 1>;
  using NameBits = std::bitset<4096>;
  using Lock = std::unique_lock<std::mutex>;

  void Start(const std::shared_ptr<Call>& call);
  // Stages and sends a refused call anew, unless that would reorder it.
  bool Resend(const std::shared_ptr<Call>& call, const Error& refusal);
  // Lets the calls that wait for the answer to `call` go on.
  void Settle(Call& call, bool failed);

  // These two need `mutex_`. Names may share a bit, which costs a call only its retries.
  NameBits::reference WrittenBit(const std::string& name) {
    return written_names_[std::hash<std::string>()(name) % written_names_.size()];
  }
  bool UsesWrittenName(const Footprint& footprint);

  void StageLater(const std::shared_ptr<Call>& call);
  // Needs `mutex_`. Appends the calls that `call` was the last to block.
  void Leave(Call& call, bool failed, Calls& due);
  // Sends or fails those of `due` that nothing holds up, and then those that they held up. `lock`
  // holds `mutex_`, and is released.
  void Advance(Calls due, Lock& lock);

  Replica& replica_;
  Instance& instance_;
  std::mutex mutex_;
  std::shared_ptr<Stream> stream_;  // Opened on first use, and again after it ends.
  Ordering ordering_;
  uint64_t writers_ = 0;    // How many calls that write buffers have started.
  NameBits written_names_;  // By hash, those that they have written.
  bool closing_ = false;

  std::mutex calls_mutex_;
  std::condition_variable no_calls_;
  int64_t calls_ = 0;

  ThreadPool threads_;  // For staging and downloads, which block.
};

}  // namespace gemmd::client
