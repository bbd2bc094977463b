// Keeps a call on one thread.
//
// gRPC passes a call from the thread that waits for the socket to one that reads it, and on to one
// that runs the handler. Each hand-off wakes a thread, which on a virtual machine takes longer than
// a small product does. While a thread is an Attendant, it reads one socket itself and runs
// whatever that gives gRPC to do.
#pragma once

#include <chrono>
#include <memory>

#include <absl/container/inlined_vector.h>
#include <absl/functional/any_invocable.h>
#include <absl/functional/function_ref.h>

namespace gemmd::wire {

class Socket;

// Belongs to the thread that made it, which has no other.
class Attendant {
 public:
  using Task = absl::AnyInvocable<void()>;

  // When it expects bytes, it polls its socket for `spin`. At most a quarter of the cores do so at
  // once.
  explicit Attendant(std::chrono::nanoseconds spin);
  Attendant(const Attendant&) = delete;
  Attendant& operator=(const Attendant&) = delete;
  ~Attendant() { Leave(); }

  // This thread's, or null.
  static Attendant* Current();

  // Call this before work that may take long. If the thread is an attendant, other threads take
  // over its socket and its tasks.
  static void StepAside();

  void Post(Task task) { tasks_.push_back(std::move(task)); }
  // Becomes the socket's only reader, unless either has such a tie already.
  void Attend(const std::shared_ptr<Socket>& socket);

  // Says that this thread's socket has a caller who waits for each answer, so that polling for its
  // next call is worth a core. Under load, it would only take that core from the work.
  static void ExpectMore();

  // Works until there is nothing to do, and the time of any spin is over.
  void Serve();
  // Works until `done`, which is asked whenever something has happened. Returns false if it gives
  // up before that, because it has no socket or the wait is long.
  bool WorkUntil(absl::FunctionRef<bool()> done);

 private:
  // Returns whether there was anything to do.
  bool Step();
  bool Spin();
  void Leave();

  const std::chrono::nanoseconds spin_;
  std::shared_ptr<Socket> socket_;
  absl::InlinedVector<Task, 8> tasks_;
  size_t next_task_ = 0;
  std::chrono::steady_clock::time_point spin_until_;
};

}  // namespace gemmd::wire
