// A cache that is bounded in entries and in bytes.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

namespace gemmd::server {

struct CacheUsage {
  int64_t entries = 0;
  int64_t bytes = 0;
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t evictions = 0;

  CacheUsage& operator+=(const CacheUsage& other) {
    entries += other.entries;
    bytes += other.bytes;
    hits += other.hits;
    misses += other.misses;
    evictions += other.evictions;
    return *this;
  }
};

// The least recently used entries make room for new ones. A value lives on while anyone holds it,
// and is never destroyed under the cache's lock. Thread-safe.
template <typename Value>
class LruCache {
 public:
  using Ptr = std::shared_ptr<Value>;

  LruCache(int64_t most_entries, int64_t most_bytes)
      : most_entries_(most_entries), most_bytes_(most_bytes) {}

  // Null if there is no such entry.
  Ptr Find(std::string_view key) {
    const absl::MutexLock lock(mutex_);
    const auto found = index_.find(key);
    ++(found == index_.end() ? usage_.misses : usage_.hits);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  // Adds or replaces an entry whose value holds `bytes`. False if it could never fit.
  bool Insert(std::string_view key, Ptr value, int64_t bytes) {
    bytes += std::ssize(key);
    if (most_entries_ < 1 || bytes > most_bytes_) return false;
    Entries added = {{std::string(key), std::move(value), bytes}};
    Entries dropped;
    const absl::MutexLock lock(mutex_);
    if (const auto old = index_.find(key); old != index_.end()) Drop(old->second, dropped);
    for (; usage_.entries >= most_entries_ || usage_.bytes + bytes > most_bytes_;
         ++usage_.evictions) {
      Drop(std::prev(entries_.end()), dropped);
    }
    entries_.splice(entries_.begin(), added);
    index_.emplace(entries_.front().key, entries_.begin());
    ++usage_.entries;
    usage_.bytes += bytes;
    return true;
  }

  void Erase(std::string_view key) {
    Entries dropped;
    const absl::MutexLock lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) Drop(found->second, dropped);
  }

  CacheUsage usage() const {
    const absl::MutexLock lock(mutex_);
    return usage_;
  }

 private:
  struct Entry {
    std::string key;
    Ptr value;
    int64_t bytes;
  };
  using Entries = std::list<Entry>;

  void Drop(Entries::iterator entry, Entries& dropped) {
    --usage_.entries;
    usage_.bytes -= entry->bytes;
    index_.erase(entry->key);
    dropped.splice(dropped.end(), entries_, entry);
  }

  const int64_t most_entries_;
  const int64_t most_bytes_;
  mutable absl::Mutex mutex_;
  Entries entries_;  // The most recently used first.
  absl::flat_hash_map<std::string_view, typename Entries::iterator> index_;
  CacheUsage usage_;
};

}  // namespace gemmd::server
