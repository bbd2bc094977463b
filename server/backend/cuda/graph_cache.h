// The CUDA graphs that hot programs are replayed from.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include <absl/container/node_hash_map.h>
#include <absl/synchronization/mutex.h>

#include "server/backend/cuda/cuda_support.h"
#include "server/base/lru_cache.h"
#include "server/base/memory.h"

namespace gemmd::server {

// One lane's launches of one executable at one set of addresses. It keeps none of that memory
// alive: it is found only by a run that has the same addresses, whatever lies there by then.
struct Graph {
  GraphExec runnable;
  std::unique_ptr<Memory> tables;  // Of its lists, if it has any.
  // After so many replays the tuner wants to see its products again.
  int64_t lifetime = 0;
  int64_t replays = 0;
  // If it copies too: how the time of a run divides into copying in, computing and copying out.
  std::array<double, 3> shares = {};
};

// Each tenant has its own limits, so its graphs push out only each other. Thread-safe.
class GraphCache {
 public:
  // Until then it keeps nothing. Call it before anything else.
  void SetLimits(int64_t most_graphs, int64_t most_bytes) {
    most_graphs_ = most_graphs;
    most_bytes_ = most_bytes;
  }
  bool enabled() const { return most_graphs_ > 0; }

  LruCache<Graph>& Of(std::string_view tenant) {
    const absl::MutexLock lock(mutex_);
    return tenants_.try_emplace(tenant, most_graphs_, most_bytes_).first->second;
  }

  CacheUsage usage() const {
    const absl::MutexLock lock(mutex_);
    CacheUsage sum;
    for (const auto& [tenant, graphs] : tenants_) sum += graphs.usage();
    return sum;
  }

 private:
  int64_t most_graphs_ = 0;
  int64_t most_bytes_ = 0;
  mutable absl::Mutex mutex_;
  absl::node_hash_map<std::string, LruCache<Graph>> tenants_;
};

}  // namespace gemmd::server
