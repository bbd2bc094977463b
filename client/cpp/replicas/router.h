// Which replica a call goes to, and where it goes next if that one fails.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "client/cpp/replicas/fleet.h"
#include "client/cpp/wire/footprint.h"

namespace gemmd::client {

// What ties a call to a replica. It points into the call's arguments.
struct Needs {
  static Needs Of(const Footprint& footprint);
  // For a transfer to or from `buffer`.
  static Needs Of(const BufferRef& buffer);

  // Adds what to do about it to an error that comes of one of `versions`.
  Error Explain(const Error& error) const;

  std::string_view buffer_id{};  // One of the caller's buffers that it uses.
  BufferRefs named{};            // The buffers that it has by name.
  BufferRefs versions{};         // Those that it has by id, but that were found by name.
  bool keeps = false;            // Whether it makes buffers for the caller.
  double bulk_bytes = 0;         // The more of what it sends and receives.
};

// Thread-safe. Its calls may block while they ask the replicas, and throw Error if the deadline
// passes meanwhile.
class Router {
 public:
  explicit Router(const ClientOptions& options) : fleet_(options) {}
  // Callbacks may use the router until they have all run.
  ~Router() { fleet_.Close(); }

  Fleet& fleet() { return fleet_; }

  ReplicaPtr Choose(const Needs& needs, Deadline deadline);
  // Where to try again after `retries.Wait()`, or null if the call has failed for good.
  ReplicaPtr AfterFailure(const Needs& needs, Replica& failed, const Failure& failure,
                          Retries& retries);

  // Calls `attempt` with a replica's Instance until it returns or fails for good.
  template <typename Attempt>
  auto Run(const Needs& needs, Deadline deadline, const Attempt& attempt) {
    ReplicaPtr replica = Choose(needs, deadline);
    for (Retries retries(deadline);; retries.Wait()) {
      try {
        return attempt(replica->instance);
      } catch (const Error& error) {
        replica = AfterFailure(needs, *replica, Failure::Of(error), retries);
        if (!replica) throw needs.Explain(error);
      }
    }
  }

  // Makes a unary call that is safe to repeat.
  template <typename Response, typename Message>
  Response Call(const Needs& needs, const Message& request, Deadline deadline) {
    return Run(needs, deadline, [&](Instance& instance) {
      return instance.control().Attempt<Response>(request, deadline);
    });
  }

  // What has the name on that replica, if anything does and the replica answers.
  static std::optional<Buffer> LookUp(Replica& replica, const std::string& name, Deadline deadline);
  // A null `holder` stands for all.
  void Remember(const std::string& name, ReplicaPtr holder);

 private:
  // Null if the name is preloaded, or nowhere.
  ReplicaPtr HolderOf(const std::string& name, Deadline deadline);
  // Asks the replicas, and returns whether one has it.
  bool Locate(const std::string& name, Deadline deadline);
  ReplicaPtr Home(Deadline deadline);

  Fleet fleet_;
  std::mutex home_mutex_;
  // The caller's buffers are all made here, so that any of them can meet in a call.
  ReplicaPtr home_;
  std::atomic<bool> has_home_ = false;  // While there is one replica.
  std::mutex names_mutex_;
  std::map<std::string, ReplicaPtr> names_;
};

}  // namespace gemmd::client
