#include "server/calls/failed_writes.h"

#include <algorithm>

namespace gemmd::server {
namespace {

// Past this, a buffer's older failures are remembered as one that covers them all.
constexpr size_t kFailuresKeptApart = 64;

}  // namespace

std::vector<FailedWrites::Write> FailedWrites::Of(const Job& job) {
  std::vector<Write> writes;
  for (const BufferRange& range : job.program->ranges()) {
    if (range.writes)
      writes.push_back({job.bindings.buffers[range.buffer], range.begin, range.end});
  }
  return writes;
}

std::vector<FailedWrites::Write> FailedWrites::Of(const Arguments& arguments) {
  std::vector<Write> writes;
  for (const auto& [ref, is_written, buffer] : arguments.mentions()) {
    if (!is_written || buffer == Mention::kMissing) continue;
    const std::shared_ptr<Memory>& memory = arguments.buffers()[buffer].memory();
    writes.push_back({memory, ref->offset(), memory->bytes()});
  }
  return writes;
}

void FailedWrites::Add(const std::vector<Write>& writes, uint64_t sequence, uint64_t failure) {
  for (const Write& write : writes) {
    if (histories_.size() > prune_at_) {
      absl::erase_if(histories_, [](const auto& entry) { return entry.second.memory.expired(); });
      prune_at_ = 2 * histories_.size();
    }
    History& history = histories_[write.memory.get()];
    if (history.memory.expired()) history = {write.memory};
    auto& failures = history.failures;
    failures.push_back({write.begin, write.end, sequence, failure});
    if (failures.size() <= kFailuresKeptApart) continue;
    const Failure& a = failures[0];
    Failure& b = failures[1];
    b = {std::min(a.begin, b.begin), std::max(a.end, b.end), std::min(a.sequence, b.sequence),
         b.number};
    failures.erase(failures.begin());
  }
}

bool FailedWrites::Blocks(const Job& job, uint64_t sequence, uint64_t failures_seen) const {
  if (histories_.empty()) return false;
  return std::ranges::any_of(job.program->ranges(), [&](const BufferRange& range) {
    const auto history = histories_.find(job.bindings.buffers[range.buffer].get());
    return history != histories_.end() && !history->second.memory.expired() &&
           std::ranges::any_of(history->second.failures, [&](const Failure& failure) {
             return failure.sequence < sequence && failure.number >= failures_seen &&
                    failure.begin < range.end && range.begin < failure.end;
           });
  });
}

}  // namespace gemmd::server
