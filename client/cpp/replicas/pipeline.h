// Asynchronous calls, from Submit to their callbacks.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "client/cpp/replicas/instance.h"
#include "client/cpp/transport/stream.h"
#include "client/cpp/transport/thread_pool.h"
#include "client/cpp/wire/footprint.h"
#include "gemmd/client.h"

namespace gemmd::client {

class Router;
struct Replica;

// The asynchronous calls of one replica. A call goes straight onto the stream unless its operands
// must be uploaded first. Then it waits, and so do just those later calls whose order with it
// matters. Thread-safe.
class Pipeline {
 public:
  explicit Pipeline(Replica& replica);

  // See Client::Submit. A call that names no buffer id moves on if its replica goes away.
  static void Submit(Router& router, Program program, Callback<ProgramResult> done,
                     const CallContext& context);
  // Cancels the calls that are left, and waits for their callbacks. Needed before destruction.
  void Close();

 private:
  class Call;

  void Flush();
  void Start(const std::shared_ptr<Call>& call);
  // Sends `call`, or has it wait. `lock` holds `mutex_`, and is released.
  void Admit(const std::shared_ptr<Call>& call, std::unique_lock<std::mutex>& lock);
  // Sends or fails the waiting calls that nothing holds up, now that `uploaded` is ready.
  void Release(Call& uploaded);
  // Starts a call anew, with every result in a buffer, unless that would reorder it.
  bool Resubmit(const std::shared_ptr<Call>& call);

  Replica& replica_;
  Instance& instance_;
  std::mutex mutex_;
  std::shared_ptr<Stream> stream_;  // Opened on first use, and again after it ends.
  std::list<std::shared_ptr<Call>> waiting_;
  Footprint waiting_footprint_;
  uint64_t writers_ = 0;  // How many calls that write buffers have been admitted.
  bool closing_ = false;

  std::mutex calls_mutex_;
  std::condition_variable no_calls_;
  int64_t calls_ = 0;

  ThreadPool threads_;  // For uploads and downloads, which block.
};

}  // namespace gemmd::client
