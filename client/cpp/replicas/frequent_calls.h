// Notices the ordinary calls that one server gets again and again, and prepares them there.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/thread_pool.h"
#include "client/cpp/wire/payload.h"
#include "gemmd/v1/prepared.pb.h"

namespace gemmd::client {

// Thread-safe, and never waits for the server. After each failure a call must come more often
// before it is prepared again, so a server that cannot keep it, or cannot prepare at all, is seldom
// asked.
class FrequentCalls {
 public:
  struct Proposal {
    v1::PrepareProgramRequest program;
    v1::RunProgramRequest form;  // Without a handle.
  };

  explicit FrequentCalls(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)) {}

  // Counts a call. Returns the form to send it in, or null while it is not prepared.
  Form Count(std::string_view signature, absl::FunctionRef<Proposal()> propose);
  // Stops giving out a form that has failed.
  void Forget(const Form& form);

 private:
  struct Tally {
    int64_t wait = 16;  // The calls that it takes to be prepared.
    int64_t calls = 0;
    Form form;
  };

  void Prepare(const std::string& signature, const Proposal& proposal, Deadline deadline);
  // These two need `mutex_`.
  void MakeRoom();
  static void StartOver(Tally& tally);

  const std::shared_ptr<Connection> connection_;
  std::mutex mutex_;
  absl::flat_hash_map<std::string, Tally> tallies_;
  ThreadPool thread_{1};
};

}  // namespace gemmd::client
