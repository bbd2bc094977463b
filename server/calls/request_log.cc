#include "server/calls/request_log.h"

namespace gemmd::server {
namespace {

// Past this, the oldest ids are still remembered but their replies are not.
constexpr size_t kAllReplyBytes = 32 << 20;

size_t ReplyBytes(const RequestLog::Record& record) {
  return record.reply ? record.reply->size() : 0;
}

}  // namespace

bool RequestLog::Begin(const Key& key, absl::FunctionRef<Waiter()> make_waiter) {
  std::shared_ptr<const Record> record;
  {
    const absl::MutexLock lock(mutex_);
    const auto [entry, is_new] = entries_.try_emplace(key);
    if (is_new) return true;
    record = entry->second.record;
    if (!record) entry->second.waiters.push_back(make_waiter());
  }
  if (record) make_waiter()(record.get());
  return false;
}

void RequestLog::End(const Key& key, std::unique_ptr<Record> record) {
  std::shared_ptr<const Record> kept;
  std::vector<Waiter> waiters;
  {
    const absl::MutexLock lock(mutex_);
    const auto entry = entries_.find(key);
    waiters.swap(entry->second.waiters);
    if (record) {
      reply_bytes_ += ReplyBytes(*record);
      kept = entry->second.record = std::move(record);
      ended_.push_back(key);
    } else {
      entries_.erase(entry);
    }
    for (; std::ssize(ended_) > window_; ended_.pop_front()) {
      reply_bytes_ -= ReplyBytes(*entries_.extract(ended_.front()).mapped().record);
      without_reply_ -= without_reply_ > 0;
    }
    while (reply_bytes_ > kAllReplyBytes) {
      // A repeat may be reading the record, so it is replaced and not changed.
      std::shared_ptr<const Record>& old = entries_.at(ended_[without_reply_++]).record;
      reply_bytes_ -= ReplyBytes(*old);
      old = std::make_shared<Record>(old->status, old->reply_type);
    }
  }
  for (Waiter& waiter : waiters) std::move(waiter)(kept.get());
}

}  // namespace gemmd::server
