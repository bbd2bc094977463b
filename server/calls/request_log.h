// Remembers request ids, so that a repeated write is answered but not run again.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/any_invocable.h>
#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

namespace gemmd::server {

// One tenant's. Thread-safe.
class RequestLog {
 public:
  using Key = std::string;

  static constexpr size_t kLargestReply = 64 << 10;

  // How the first call with an id ended.
  struct Record {
    absl::Status status;
    std::string_view reply_type;       // Points at a descriptor's name.
    std::optional<std::string> reply;  // Serialized; unset if it was too large or is too old.
  };
  // Gets the first call's record, or null if that call ended without starting.
  using Waiter = absl::AnyInvocable<void(const Record*) &&>;

  explicit RequestLog(int64_t window) : window_(window) {}

  // True if this is the first call with the key; End must follow. Otherwise the waiter that
  // `make_waiter` returns is called, now or when the first call ends.
  bool Begin(const Key& key, absl::FunctionRef<Waiter()> make_waiter);
  // Without a record the key is forgotten, and may begin again.
  void End(const Key& key, std::unique_ptr<Record> record);

 private:
  struct Entry {
    std::shared_ptr<const Record> record;  // Null while the first call is in progress.
    std::vector<Waiter> waiters;
  };

  const int64_t window_;
  absl::Mutex mutex_;
  absl::flat_hash_map<Key, Entry> entries_;
  std::deque<Key> ended_;     // Oldest first.
  size_t without_reply_ = 0;  // So many of the oldest have lost their replies.
  size_t reply_bytes_ = 0;
};

}  // namespace gemmd::server
