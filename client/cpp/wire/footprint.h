// The buffers that some calls read and write.
#pragma once

#include <algorithm>
#include <string>
#include <unordered_set>

#include "client/cpp/wire/encode.h"

namespace gemmd::client {

// Coarser than the server's rule: it knows buffers, not their byte ranges.
class Footprint {
 public:
  void Add(const Request& request) {
    for (const BufferRef* buffer : request.reads) reads_.insert(buffer->id);
    for (const BufferRef* buffer : request.writes) writes_.insert(buffer->id);
  }

  // Whether `request` touches a buffer that these calls write.
  bool Feeds(const Request& request) const {
    return Meets(request.reads, writes_) || Meets(request.writes, writes_);
  }
  // Whether the order of `request` and these calls matters.
  bool ConflictsWith(const Request& request) const {
    return Feeds(request) || Meets(request.writes, reads_);
  }

 private:
  using Ids = std::unordered_set<std::string>;

  static bool Meets(const BufferRefs& buffers, const Ids& ids) {
    return !ids.empty() &&
           std::ranges::any_of(buffers, [&](const auto* one) { return ids.contains(one->id); });
  }

  Ids reads_;
  Ids writes_;
};

}  // namespace gemmd::client
