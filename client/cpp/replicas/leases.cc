#include "client/cpp/replicas/leases.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "gemmd/v1/buffer.pb.h"

namespace gemmd::client {
namespace {

constexpr std::chrono::seconds kCallTimeout(2);
constexpr int64_t kMostIdsPerCall = 1000;
// Two renewals in a row may fail before a buffer is lost.
constexpr int kRenewalsPerLease = 4;

// Nobody waits for these calls: a renewal is repeated soon, and a lease ends a buffer anyway.
// Returns why it failed.
template <typename Response, typename Request>
std::optional<ErrorCode> TryOnce(Connection& connection, const Request& request) {
  try {
    connection.Attempt<Response>(request, DeadlineAfter(kCallTimeout));
  } catch (const Error& error) {
    return error.code();
  }
  return std::nullopt;
}

void Renew(Connection& connection, std::span<const std::string> ids, size_t ids_per_call) {
  while (!ids.empty()) {
    const auto part = ids.first(std::min(ids.size(), ids_per_call));
    v1::RenewBuffersRequest request;
    request.mutable_ids()->Add(part.begin(), part.end());
    TryOnce<v1::RenewBuffersResponse>(connection, request);
    ids = ids.subspan(part.size());
  }
}

}  // namespace

class Leases::Lease final : public Hold {
 public:
  Lease(std::shared_ptr<Leases> leases, std::string id)
      : leases_(std::move(leases)), id_(std::move(id)) {}
  ~Lease() override { leases_->Release(id_); }

 private:
  const std::shared_ptr<Leases> leases_;
  const std::string id_;
};

Leases::Leases(std::shared_ptr<Connection> connection, int64_t max_list_entries)
    : connection_(std::move(connection)),
      ids_per_call_(std::clamp<int64_t>(max_list_entries, 1, kMostIdsPerCall)) {}

Leases::~Leases() {
  {
    const std::lock_guard lock(mutex_);
    stop_by_ = DeadlineAfter(kCallTimeout);
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<Hold> Leases::Keep(const std::string& id, std::chrono::milliseconds lease) {
  const Clock::duration period = lease / kRenewalsPerLease;
  const Clock::time_point due = Clock::now() + period;
  const std::lock_guard lock(mutex_);
  // A repeated request_id gives the same buffer again.
  Schedule& schedule = kept_[id];
  if (std::shared_ptr<Hold> hold = schedule.hold.lock()) return hold;
  auto hold = std::make_shared<Lease>(shared_from_this(), id);
  schedule = {hold, period, due};
  if (!thread_.joinable()) thread_ = std::thread([this] { Work(); });
  if (!next_renewal_ || due < *next_renewal_) {
    next_renewal_ = due;
    wake_.notify_one();
  }
  return hold;
}

void Leases::Forget(const std::string& id) {
  const std::lock_guard lock(mutex_);
  kept_.erase(id);
}

void Leases::Release(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (kept_.erase(id) == 0) return;
  released_.push_back(id);
  wake_.notify_one();
}

std::vector<std::string> Leases::TakeDue() {
  const Clock::time_point now = Clock::now();
  std::vector<std::string> ids;
  next_renewal_.reset();
  for (auto& [id, schedule] : kept_) {
    // Renewing early gathers buffers that were made at different times into one call.
    if (schedule.due <= now + schedule.period / 2) {
      ids.push_back(id);
      schedule.due = now + schedule.period;
    }
    next_renewal_ = std::min(next_renewal_.value_or(schedule.due), schedule.due);
  }
  return ids;
}

void Leases::DeleteSome(std::unique_lock<std::mutex>& lock) {
  const size_t count = deletes_many_ ? std::min(released_.size(), ids_per_call_) : 1;
  v1::DeleteBuffersRequest many;
  many.mutable_ids()->Add(released_.end() - static_cast<ptrdiff_t>(count), released_.end());
  released_.resize(released_.size() - count);
  lock.unlock();
  if (count == 1) {
    v1::DeleteBufferRequest one;
    one.mutable_buffer()->set_id(many.ids(0));
    TryOnce<v1::DeleteBufferResponse>(*connection_, one);
  } else {
    deletes_many_ =
        TryOnce<v1::DeleteBuffersResponse>(*connection_, many) != ErrorCode::kUnimplemented;
  }
  lock.lock();
  if (count > 1 && !deletes_many_)
    released_.insert(released_.end(), many.ids().begin(), many.ids().end());
}

void Leases::Work() {
  std::unique_lock lock(mutex_);
  while (!stop_by_ || (!released_.empty() && Clock::now() < *stop_by_)) {
    if (next_renewal_ && Clock::now() >= *next_renewal_) {
      const std::vector<std::string> ids = TakeDue();
      lock.unlock();
      Renew(*connection_, ids, ids_per_call_);
      lock.lock();
    } else if (!released_.empty()) {
      DeleteSome(lock);
    } else if (next_renewal_) {
      wake_.wait_until(lock, Clock::time_point(*next_renewal_));
    } else {
      wake_.wait(lock);
    }
  }
}

}  // namespace gemmd::client
