// Which replicas there are, and which of them answer.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "client/cpp/replicas/instance.h"
#include "client/cpp/replicas/pipeline.h"
#include "client/cpp/transport/addresses.h"
#include "client/cpp/transport/credentials.h"
#include "client/cpp/transport/thread_pool.h"

namespace gemmd::client {

// An address that has answered. The server instance behind it can change, by a restart or through
// a balancer.
struct Replica {
  Replica(std::shared_ptr<Connection> control, const ServerLimits& limits,
          const ClientOptions& options)
      : instance(std::move(control), limits, options) {}
  ~Replica() { pipeline.Close(); }

  Instance instance;
  Pipeline pipeline{*this};
  std::atomic<bool> up = false;

  // The fleet's, under its mutex.
  std::string instance_id;
  bool listed = false;  // Whether the user's addresses lead to it.
  Clock::time_point answered_at;
};

using ReplicaPtr = std::shared_ptr<Replica>;

// Keeps track of the replicas on a thread of its own. Thread-safe. Calls that take a deadline may
// have to ask the replicas, and throw Error if it passes meanwhile.
class Fleet {
 public:
  // Waits for the first answer. Throws Error.
  explicit Fleet(const ClientOptions& options);
  ~Fleet() { Close(); }

  // Whether calls have ever had more than one way to go.
  bool several() const { return several_; }
  bool closed() const { return closed_; }

  // Each replica that answers in turn, or each of the others if none does.
  ReplicaPtr Pick();
  // The replica that made a buffer. If that is unknown, another, which will say so.
  ReplicaPtr Holder(std::string_view buffer_id, Deadline deadline);
  // A way to the instance behind `replica` that no balancer will lead elsewhere.
  ReplicaPtr Steady(const ReplicaPtr& replica, Deadline deadline);
  // One for each instance that answers, or else any one.
  std::vector<ReplicaPtr> Replicas(Deadline deadline);
  // Every one, answering or not.
  std::vector<ReplicaPtr> All();

  // Passes a replica over until it answers again.
  void ReportLost(Replica& replica);
  // Whether a replica that is taken for lost answers after all, given time.
  bool AskAgain(Replica& replica, Deadline deadline);

  // Cancels the asynchronous calls, and waits for their callbacks.
  void Close();

 private:
  struct KnownInstance {
    ReplicaPtr way;
    std::string untried_address;  // Its direct address, until that has been dialed.
  };

  void MakeFirstContact();
  void Watch();
  // These two return why each address did not answer.
  std::vector<Failure> Survey(Clock::duration timeout);
  std::vector<Failure> Probe(const std::vector<Target>& targets, Clock::duration timeout);
  // Runs `ask`, which is left to finish by itself if the deadline comes first.
  void Await(Deadline deadline, std::function<void()> ask);
  // At its direct address, if it has one that can be reached from here. Null if it is unknown.
  ReplicaPtr WayTo(std::string_view instance_id, Deadline deadline);
  void TryDirectAddress(const std::string& instance_id);
  std::string InstanceAt(const Replica& replica);

  // These need `mutex_`.
  void NoteAnswer(std::shared_ptr<Connection> connection, const ServerInfo& info);
  void UpdateChoices();
  // Forgets the addresses that are no longer listed, and have long been silent.
  std::vector<ReplicaPtr> TakeGone();

  const ClientOptions options_;
  const std::shared_ptr<Credentials> credentials_;
  std::atomic<bool> several_ = false;
  std::atomic<bool> closed_ = false;
  // `first_`, while it is the only choice. It spares calls the mutex and the reference count.
  std::atomic<Replica*> only_ = nullptr;

  std::recursive_mutex probing_;  // Held while waiting for answers. Guards `addresses_`.
  Addresses addresses_;

  std::mutex mutex_;
  std::vector<Target> listed_;
  std::map<std::string, ReplicaPtr> by_address_;
  std::map<std::string, KnownInstance, std::less<>> by_instance_;
  std::vector<ReplicaPtr> choices_;
  ReplicaPtr first_;
  size_t turn_;
  bool news_ = false;
  std::condition_variable wake_;
  std::thread watcher_;
  ThreadPool askers_{1};  // For Await.
};

}  // namespace gemmd::client
