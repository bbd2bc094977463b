#include "client/cpp/replicas/router.h"

#include <algorithm>
#include <limits>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "client/cpp/wire/decode.h"

namespace gemmd::client {
namespace {

constexpr std::chrono::seconds kLookUpTimeout(5);
constexpr size_t kMostNames = 1 << 16;

}  // namespace

Needs Needs::Of(const Footprint& footprint) {
  Needs needs = {.named = footprint.named,
                 .keeps = footprint.keeps_results,
                 .bulk_bytes = std::max(static_cast<double>(footprint.operand_bytes),
                                        footprint.guessed_result_bytes)};
  for (const BufferRef* buffer : footprint.writes) {
    if (needs.buffer_id.empty()) needs.buffer_id = buffer->id;
  }
  if (!footprint.reads.empty()) needs.buffer_id = footprint.reads.front()->id;
  for (const BufferRef* buffer : footprint.reads) {
    if (!buffer->name.empty()) needs.versions.push_back(buffer);
  }
  return needs;
}

Needs Needs::Of(const BufferRef& buffer) {
  if (buffer.id.empty()) {
    return {.named = {&buffer}, .bulk_bytes = std::numeric_limits<double>::infinity()};
  }
  if (buffer.name.empty()) return {.buffer_id = buffer.id};
  return {.buffer_id = buffer.id, .versions = {&buffer}};
}

Error Needs::Explain(const Error& error) const {
  if (error.code() != ErrorCode::kNotFound) return error;
  for (const BufferRef* buffer : versions) {
    if (!absl::StrContains(error.what(), buffer->id)) continue;
    return {error.code(),
            absl::StrCat(error.what(), "; it was one version of \"", buffer->name,
                         "\", so get that again, or follow the name with Matrix::Published"),
            error.reason()};
  }
  return error;
}

ReplicaPtr Router::Choose(const Needs& needs, Deadline deadline) {
  if (!fleet_.several()) {
    ReplicaPtr replica = fleet_.Pick();
    if (needs.keeps || (!needs.named.empty() && !has_home_)) {  // More may join later.
      const std::lock_guard lock(home_mutex_);
      home_ = replica;
      has_home_ = true;
    }
    return replica;
  }
  if (!needs.buffer_id.empty()) return fleet_.Holder(needs.buffer_id, deadline);
  for (const BufferRef* buffer : needs.named) {
    if (ReplicaPtr holder = HolderOf(buffer->name, deadline)) return holder;
  }
  if (needs.keeps) return Home(deadline);
  ReplicaPtr replica = fleet_.Pick();
  if (needs.bulk_bytes <= static_cast<double>(replica->instance.chunk_bytes())) return replica;
  return fleet_.Steady(replica, deadline);
}

ReplicaPtr Router::AfterFailure(const Needs& needs, Replica& failed, const Failure& failure,
                                Retries& retries) {
  if (fleet_.closed()) return nullptr;
  const Deadline deadline = retries.deadline();
  const bool roams = needs.buffer_id.empty();
  const bool gone = failure.code() == ErrorCode::kUnavailable;
  // About one of its own temporaries.
  const bool misled = roams && failure.reason() == ErrorReason::kWrongInstance;
  if (gone || misled) fleet_.ReportLost(failed);
  // A name can move to another replica, and a reload gives a preloaded one a new id.
  const bool missed = roams && !needs.named.empty() && failure.code() == ErrorCode::kNotFound;
  bool found = false;
  if (roams && fleet_.several() && (missed || gone)) {
    found = std::ranges::all_of(needs.named, [&](const BufferRef* buffer) {
      return (gone && !HolderOf(buffer->name, deadline)) || Locate(buffer->name, deadline);
    });
  }
  if (!failure.is_transient() && !misled && !(missed && found)) return nullptr;
  ReplicaPtr successor = Choose(needs, deadline);
  const bool at_once = gone && roams && successor->up;
  if (failure.retried && !at_once) return nullptr;
  return retries.Allow(failure, roams, at_once) ? successor : nullptr;
}

std::optional<Buffer> Router::LookUp(Replica& replica, const std::string& name, Deadline deadline) {
  v1::GetBufferRequest request;
  request.mutable_buffer()->set_name(name);
  const Clock::time_point patience = Clock::now() + kLookUpTimeout;
  const bool hurried = deadline && *deadline < patience;
  try {
    const auto response = replica.instance.control().Attempt<v1::GetBufferResponse>(
        request, hurried ? deadline : patience);
    return Decode(response.buffer(), nullptr);
  } catch (const Error& error) {
    if (hurried && error.code() == ErrorCode::kDeadlineExceeded) throw;
    return std::nullopt;
  }
}

void Router::Remember(const std::string& name, ReplicaPtr holder) {
  std::map<std::string, ReplicaPtr> forgotten;  // A replica is destroyed without the lock.
  const std::lock_guard lock(names_mutex_);
  if (names_.size() >= kMostNames) forgotten.swap(names_);
  names_[name].swap(holder);
}

ReplicaPtr Router::HolderOf(const std::string& name, Deadline deadline) {
  std::unique_lock lock(names_mutex_);
  auto known = names_.find(name);
  if (known == names_.end()) {
    lock.unlock();
    Locate(name, deadline);
    lock.lock();
    known = names_.find(name);
  }
  return known != names_.end() ? known->second : nullptr;
}

bool Router::Locate(const std::string& name, Deadline deadline) {
  std::vector<ReplicaPtr> replicas = fleet_.Replicas(deadline);
  std::unique_lock lock(home_mutex_);
  std::ranges::partition(replicas, [&](const ReplicaPtr& replica) { return replica == home_; });
  lock.unlock();
  for (const ReplicaPtr& replica : replicas) {
    const std::optional<Buffer> found = LookUp(*replica, name, deadline);
    if (!found) continue;
    Remember(name, found->preloaded ? nullptr : replica);
    lock.lock();
    if (!home_ && !found->preloaded) home_ = replica;
    return true;
  }
  return false;
}

ReplicaPtr Router::Home(Deadline deadline) {
  std::unique_lock lock(home_mutex_);
  ReplicaPtr known = home_;
  lock.unlock();
  if (known && (known->up || fleet_.AskAgain(*known, deadline))) return known;
  const ReplicaPtr next = fleet_.Steady(fleet_.Pick(), deadline);
  lock.lock();
  if (home_ == known) home_ = next;
  return home_;
}

}  // namespace gemmd::client
