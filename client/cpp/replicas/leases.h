// Keeps the buffers that this process made alive, and deletes them once they are unused.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "client/cpp/replicas/hold.h"
#include "client/cpp/transport/connection.h"

namespace gemmd::client {

// How long the library's own buffers outlive a client that dies.
inline constexpr std::chrono::seconds kTemporaryLease(30);

// Thread-safe. Lives until the last hold is gone. Its thread starts with the first hold.
class Leases : public std::enable_shared_from_this<Leases> {
 public:
  // `max_list_entries` is the server's.
  Leases(std::shared_ptr<Connection> connection, int64_t max_list_entries);
  // Finishes the deletions that are due, for at most a few seconds.
  ~Leases();

  // Renews the buffer until the hold is gone, and then deletes it.
  std::shared_ptr<Hold> Keep(const std::string& id, std::chrono::milliseconds lease);
  // Leaves the buffer alone from now on, because it was published or deleted.
  void Forget(const std::string& id);

 private:
  class Lease;
  struct Schedule {
    std::weak_ptr<Hold> hold;
    Clock::duration period;
    Clock::time_point due;
  };

  void Release(const std::string& id);
  std::vector<std::string> TakeDue();
  // Deletes some of the released buffers. `lock` holds `mutex_`, except during the call.
  void DeleteSome(std::unique_lock<std::mutex>& lock);
  void Work();

  const std::shared_ptr<Connection> connection_;
  const size_t ids_per_call_;
  bool deletes_many_ = true;  // Until the server says that it cannot. The thread's.
  std::mutex mutex_;
  std::condition_variable wake_;
  std::unordered_map<std::string, Schedule> kept_;
  std::vector<std::string> released_;
  Deadline next_renewal_;
  Deadline stop_by_;
  std::thread thread_;
};

}  // namespace gemmd::client
