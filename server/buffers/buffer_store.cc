#include "server/buffers/buffer_store.h"

#include <sys/random.h>

#include <absl/log/check.h>
#include <absl/strings/escaping.h>

#include "server/program/errors.h"

namespace gemmd::server {
namespace {

constexpr size_t kRememberedExpiries = 65536;
// A sweep looks at every buffer, so sweeps are kept this far apart.
constexpr absl::Duration kSweepInterval = absl::Milliseconds(250);

// Quota is returned with the memory, which accepted work may hold long after the buffer is deleted.
struct CountedMemory {
  Budget::Reservation bytes;
  Budget::Reservation count;
  std::unique_ptr<Memory> memory;
};

}  // namespace

struct BufferStore::Buffer {
  BufferInfo info;
  uint64_t serial = 0;
  std::atomic<int64_t> last_use_ns = 0;
  std::atomic<int> writers = 0;

  void Touch(absl::Time now) {
    last_use_ns.store(absl::ToUnixNanos(now), std::memory_order_relaxed);
  }
  absl::Time Expiry(absl::Time now) const {
    if (!info.name.empty()) return absl::InfiniteFuture();
    return (writers > 0 ? now : absl::FromUnixNanos(last_use_ns)) + info.spec->lease;
  }
};

std::string RandomHex(int bytes) {
  std::string raw(bytes, '\0');
  CHECK_EQ(getrandom(raw.data(), raw.size(), 0), bytes);
  return absl::BytesToHexString(raw);
}

BufferStore::BufferStore(std::string instance_id, Quotas quotas, absl::Clock& clock)
    : instance_id_(std::move(instance_id)),
      clock_(clock),
      resident_bytes_(quotas.resident_bytes),
      shared_bytes_(quotas.shared_bytes),
      buffers_(quotas.buffers),
      sweeper_(&BufferStore::ExpireLeases, this) {}

BufferStore::~BufferStore() {
  {
    const absl::MutexLock lock(sweeper_mutex_);
    stopping_ = sweep_moved_ = true;
  }
  sweeper_.join();
}

// The counter keeps ids apart, and the random part keeps them from being guessed.
std::string BufferStore::NewId() {
  return absl::StrCat(instance_id_, "-", RandomHex(8), absl::Hex(ids_made_++));
}

absl::StatusOr<BufferInfo> BufferStore::Reserve(BufferSpec spec, bool shared, Allocator allocate) {
  Budget& budget = shared ? shared_bytes_ : resident_bytes_;
  auto bytes = budget.TryReserve(spec.bytes);
  if (!bytes) {
    return Error(spec.bytes > budget.limit() ? Reason::kLimitExceeded : Reason::kOutOfMemory,
                 "needs ", spec.bytes, " bytes, but ", budget.used(), " of ", budget.limit(),
                 shared ? " (max_shared_bytes)" : " (max_resident_bytes)", " are in use");
  }
  auto count = buffers_.TryReserve(1);
  if (!count) {
    return Error(Reason::kOutOfMemory, "needs a buffer, but all ", buffers_.limit(),
                 " (max_buffers) are in use");
  }
  absl::StatusOr<std::unique_ptr<Memory>> memory = allocate(spec.bytes);
  if (!memory.ok()) {
    return Error(ReasonOf(memory.status()), "cannot be allocated: ", memory.status().message());
  }
  auto counted =
      std::make_shared<CountedMemory>(*std::move(bytes), *std::move(count), *std::move(memory));
  return BufferInfo{std::make_shared<const BufferSpec>(std::move(spec)),
                    {counted, counted->memory.get()}};
}

void BufferStore::Add(const BufferInfo& reserved) {
  const absl::Time now = clock_.TimeNow();
  auto buffer = std::make_shared<Buffer>();
  buffer->info = reserved;
  buffer->Touch(now);
  {
    const absl::MutexLock lock(mutex_);
    buffer->serial = added_++;
    by_id_[reserved.spec->id] = buffer;
    in_order_[{reserved.spec->tenant, buffer->serial}] = buffer;
  }
  const absl::MutexLock lock(sweeper_mutex_);
  if (now + reserved.spec->lease < next_sweep_) {
    next_sweep_ = now + reserved.spec->lease;
    sweep_moved_ = true;
  }
}

absl::StatusOr<BufferStore::BufferPtr> BufferStore::Lookup(const Tenant& tenant,
                                                           BufferKey key) const {
  if (key.is_name) {
    const auto named = by_name_.find(std::pair(tenant, std::string(key.text)));
    if (named != by_name_.end()) return named->second;
    return Error(Reason::kBufferNotFound, "names ", Quoted(key.text),
                 ", but no buffer has that name");
  }
  const absl::Time now = clock_.TimeNow();
  const auto found = by_id_.find(key.text);
  const bool present = found != by_id_.end() && found->second->info.spec->tenant == tenant;
  if (present && found->second->Expiry(now) > now) return found->second;

  if (const auto gone = expired_.find(key.text);
      present || (gone != expired_.end() && gone->second == tenant)) {
    return Error(Reason::kLeaseExpired, "is ", Quoted(key.text),
                 ", whose lease has expired; use or renew a buffer within its lease");
  }
  if (key.text.find('-') == instance_id_.size() && !key.text.starts_with(instance_id_)) {
    return Error(Reason::kWrongInstance, "is ", Quoted(key.text),
                 ", from another replica or from before a restart; this is instance ",
                 instance_id_);
  }
  return Error(Reason::kBufferNotFound, "is ", Quoted(key.text), ", but no buffer has that id");
}

absl::StatusOr<BufferInfo> BufferStore::Snapshot::Find(const Tenant& tenant, BufferKey key,
                                                       WriteClaim* claim) const {
  ABSL_ASSIGN_OR_RETURN(const BufferPtr buffer, store_.Lookup(tenant, key));
  const bool sealed = !buffer->info.name.empty();
  if (!sealed) buffer->Touch(store_.clock_.TimeNow());
  if (claim == nullptr) return buffer->info;
  if (sealed) {
    return Error(Reason::kBufferSealed, "is published as ", Quoted(buffer->info.name),
                 " and so read-only; write a new buffer and publish that");
  }
  ++buffer->writers;
  *claim = WriteClaim(buffer.get(), [buffer, &clock = store_.clock_](void*) {
    buffer->Touch(clock.TimeNow());
    --buffer->writers;
  });
  return buffer->info;
}

// The caller holds a reference, and drops it after the lock: freeing memory can be slow.
void BufferStore::Remove(const Buffer& buffer) {
  const BufferSpec& spec = *buffer.info.spec;
  by_id_.erase(spec.id);
  in_order_.erase({spec.tenant, buffer.serial});
  if (!buffer.info.name.empty()) by_name_.erase({spec.tenant, buffer.info.name});
}

absl::StatusOr<std::vector<BufferInfo>> BufferStore::Publish(const Tenant& tenant,
                                                             std::span<const Publication> list,
                                                             size_t* culprit) {
  std::vector<BufferPtr> buffers;
  std::vector<BufferPtr> replaced;
  const absl::MutexLock lock(mutex_);
  for (*culprit = 0; *culprit < list.size(); ++*culprit) {
    const auto [id, name] = list[*culprit];
    ABSL_ASSIGN_OR_RETURN(BufferPtr buffer, Lookup(tenant, {id}));
    if (!buffer->info.name.empty() && buffer->info.name != name) {
      return Error(Reason::kBufferSealed, "is already published as ", Quoted(buffer->info.name));
    }
    if (buffer->info.memory->on_host()) {
      return Error(Reason::kInvalidField,
                   "is shared memory, which cannot be sealed; copy it to a resident buffer");
    }
    if (buffer->writers > 0) {
      return Error(Reason::kBufferBusy, "is still being written; wait for the writes' replies");
    }
    buffers.push_back(std::move(buffer));
  }

  std::vector<BufferInfo> published;
  for (size_t i = 0; i < list.size(); ++i) {
    const std::pair key(tenant, std::string(list[i].name));
    if (const auto old = by_name_.find(key); old != by_name_.end() && old->second != buffers[i]) {
      Remove(*replaced.emplace_back(old->second));
    }
    buffers[i]->info.name = list[i].name;
    by_name_[key] = buffers[i];
    published.push_back(buffers[i]->info);
  }
  return published;
}

absl::Status BufferStore::Delete(const Tenant& tenant, BufferKey key) {
  BufferPtr buffer;
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(buffer, Lookup(tenant, key));
  Remove(*buffer);
  return absl::OkStatus();
}

BufferStore::Page BufferStore::List(const Tenant& tenant, std::string_view name_prefix,
                                    uint64_t from, size_t most) {
  Page page;
  const absl::Time now = clock_.TimeNow();
  const absl::ReaderMutexLock lock(mutex_);
  for (auto it = in_order_.lower_bound({tenant, from});
       it != in_order_.end() && it->first.first == tenant; ++it) {
    const Buffer& buffer = *it->second;
    if (!buffer.info.name.starts_with(name_prefix) || buffer.Expiry(now) <= now) continue;
    if (page.buffers.size() == most) {
      page.next = buffer.serial;
      break;
    }
    page.buffers.push_back(buffer.info);
  }
  return page;
}

void BufferStore::ExpireLeases() {
  while (true) {
    {
      const absl::MutexLock lock(sweeper_mutex_);
      while (!stopping_ && clock_.TimeNow() < next_sweep_) {
        sweep_moved_ = false;
        clock_.AwaitWithDeadline(&sweeper_mutex_, absl::Condition(&sweep_moved_), next_sweep_);
      }
      if (stopping_) return;
      next_sweep_ = absl::InfiniteFuture();
    }

    std::vector<BufferPtr> expired;
    const absl::Time now = clock_.TimeNow();
    absl::Time next = absl::InfiniteFuture();
    const absl::MutexLock lock(mutex_);
    for (const auto& [id, buffer] : by_id_) {
      const absl::Time expiry = buffer->Expiry(now);
      if (expiry > now) {
        next = std::min(next, expiry);
      } else {
        expired.push_back(buffer);
      }
    }
    for (const BufferPtr& buffer : expired) {
      Remove(*buffer);
      expired_[buffer->info.spec->id] = buffer->info.spec->tenant;
      expired_in_order_.push_back(buffer->info.spec->id);
    }
    for (; expired_in_order_.size() > kRememberedExpiries; expired_in_order_.pop_front()) {
      expired_.erase(expired_in_order_.front());
    }
    const absl::MutexLock sweeper_lock(sweeper_mutex_);
    next_sweep_ = std::min(next_sweep_, std::max(next, now + kSweepInterval));
  }
}

}  // namespace gemmd::server
