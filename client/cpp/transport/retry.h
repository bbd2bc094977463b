// Which failures are tried again, when, and what makes that safe.
#pragma once

#include <string>

#include "client/cpp/transport/deadline.h"
#include "gemmd/error.h"

namespace gemmd::client {

// An id that no other request of any process has.
std::string NewRequestId();

// An error, with what the library knows about how it came about.
class Failure : public Error {
 public:
  explicit Failure(const Error& error) : Error(error) {}
  // Keeps those details if `error` has them.
  static Failure Of(const Error& error);

  bool is_transient() const;

  bool lost = false;     // The server may have been running the call when it went away.
  bool silent = false;   // The server stopped answering pings.
  bool retried = false;  // It ended a series of attempts on one replica.
  Clock::time_point time = Clock::now();
};

// The attempts of one call. Their pauses add up to at least 1.3 seconds, which outlasts gRPC's wait
// between reconnections.
class Retries {
 public:
  explicit Retries(Deadline deadline) : deadline_(deadline) {}

  // Counts a failure, and says whether to try again after Wait. A call `roams` if any server would
  // run it, and goes on `at_once` to a server that needs no time to recover.
  bool Allow(const Failure& failure, bool roams = false, bool at_once = false);
  Deadline deadline() const { return deadline_; }
  // Sleeps until the next attempt is due.
  void Wait() const;

 private:
  Deadline deadline_;
  Clock::time_point due_;
  int failures_ = 0;
  int losses_ = 0;
};

// Calls `attempt`, which goes to one replica, until it returns or fails for good.
template <typename Attempt>
auto Retry(Deadline deadline, const Attempt& attempt) {
  for (Retries retries(deadline);; retries.Wait()) {
    try {
      return attempt();
    } catch (Failure& failure) {
      // Connecting to a silent server anew would take as long again, and another may be ready.
      if (!failure.is_transient() || failure.silent) throw;
      if (retries.Allow(failure)) continue;
      failure.lost = false;
      failure.retried = true;
      throw;
    }
  }
}

}  // namespace gemmd::client
