#include "server/buffers/buffer_store.h"

#include <sys/random.h>

#include <atomic>

#include <absl/log/check.h>
#include <absl/strings/escaping.h>

#include "server/base/errors.h"

namespace gemmd::server {
namespace {

constexpr size_t kRememberedExpiries = 65536;
// A sweep looks at every buffer, so sweeps are kept this far apart.
constexpr absl::Duration kSweepInterval = absl::Milliseconds(250);
// Beyond any tenant's, so that one page token runs through both.
constexpr uint64_t kFirstPreloadedSerial = uint64_t{1} << 62;

// Quota is returned with the memory, which accepted work may hold long after the buffer is deleted.
struct CountedMemory {
  Budget::Reservation bytes;
  Budget::Reservation count;
  std::unique_ptr<Memory> memory;
};

// Takes `amount` from a tenant's part of a budget. `what` is the end of both their flags.
absl::StatusOr<Budget::Reservation> Take(int64_t amount, const char* unit, Budget& part,
                                         const Budget& whole, const char* what) {
  if (auto taken = part.TryReserve(amount)) return *std::move(taken);
  const bool own = part.limit() < whole.limit() && amount > part.limit() - part.used();
  const Budget& full = own ? part : whole;
  return Error(amount > full.limit() ? Reason::kLimitExceeded : Reason::kOutOfMemory, "needs ",
               amount, " ", unit, ", but ", full.used(), " of ", full.limit(),
               own ? " (max_tenant_" : " (max_", what, ") are in use");
}

absl::Status Preloaded(std::string_view name) {
  return Error(Reason::kBufferSealed, "is preloaded as ", Quoted(name),
               "; only the server's --preload folder can change it");
}

}  // namespace

struct BufferStore::Buffer {
  BufferInfo info;
  uint64_t serial = 0;
  std::atomic<int64_t> last_use_ns = 0;
  std::atomic<int> writers = 0;

  bool preloaded() const { return info.spec->tenant == kPreloaded; }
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

BufferStore::BufferStore(std::string instance_id, Amounts limits, Amounts tenant_limits,
                         absl::Clock& clock)
    : instance_id_(std::move(instance_id)),
      clock_(clock),
      resident_bytes_(limits.resident_bytes),
      shared_bytes_(limits.shared_bytes),
      buffers_(limits.buffers),
      tenant_limits_(tenant_limits),
      preloaded_(holders_.try_emplace(kPreloaded, *this, limits).first->second),
      sweeper_(&BufferStore::ExpireLeases, this) {
  preloaded_.added = kFirstPreloadedSerial;
}

BufferStore::~BufferStore() {
  {
    const absl::MutexLock lock(sweeper_mutex_);
    stopping_ = sweep_moved_ = true;
  }
  sweeper_.join();
}

// Too long to guess or to repeat. A counter would tell tenants about each other's buffers.
std::string BufferStore::NewId() const { return absl::StrCat(instance_id_, "-", RandomHex(16)); }

BufferStore::Holder& BufferStore::HolderOf(const Tenant& tenant) {
  const absl::MutexLock lock(mutex_);
  return holders_.try_emplace(tenant, *this, tenant_limits_).first->second;
}

const BufferStore::Holder* BufferStore::FindHolder(const Tenant& tenant) const {
  const auto found = holders_.find(tenant);
  return found != holders_.end() ? &found->second : nullptr;
}

BufferStore::Amounts BufferStore::HeldBy(const Tenant& tenant) {
  const Holder& holder = HolderOf(tenant);
  return {holder.resident_bytes.used(), holder.shared_bytes.used(), holder.buffers.used()};
}

absl::StatusOr<BufferInfo> BufferStore::Reserve(BufferSpec spec, bool shared, Allocator allocate) {
  Holder& holder = HolderOf(spec.tenant);
  ABSL_ASSIGN_OR_RETURN(
      Budget::Reservation bytes,
      shared ? Take(spec.bytes, "bytes", holder.shared_bytes, shared_bytes_, "shared_bytes")
             : Take(spec.bytes, "bytes", holder.resident_bytes, resident_bytes_, "resident_bytes"));
  ABSL_ASSIGN_OR_RETURN(Budget::Reservation count,
                        Take(1, "buffer", holder.buffers, buffers_, "buffers"));
  absl::StatusOr<std::unique_ptr<Memory>> memory = allocate(spec.bytes);
  if (!memory.ok()) {
    return Error(ReasonOf(memory.status()), "cannot be allocated: ", memory.status().message());
  }
  auto counted =
      std::make_shared<CountedMemory>(std::move(bytes), std::move(count), *std::move(memory));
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
    Insert(buffer);
  }
  const absl::MutexLock lock(sweeper_mutex_);
  if (now + reserved.spec->lease < next_sweep_) {
    next_sweep_ = now + reserved.spec->lease;
    sweep_moved_ = true;
  }
}

BufferStore::BufferPtr BufferStore::LookupOrNull(const Tenant& tenant, BufferKey key,
                                                 absl::Time now) const {
  if (key.is_name) {
    for (const Holder* holder : {FindHolder(tenant), &std::as_const(preloaded_)}) {
      if (holder == nullptr) continue;
      const auto named = holder->by_name.find(key.text);
      if (named != holder->by_name.end()) return named->second;
    }
    return nullptr;
  }
  const auto found = by_id_.find(key.text);
  if (found == by_id_.end()) return nullptr;
  const Buffer& buffer = *found->second;
  const bool visible = buffer.info.spec->tenant == tenant || buffer.preloaded();
  return visible && buffer.Expiry(now) > now ? found->second : nullptr;
}

absl::Status BufferStore::NotFound(const Tenant& tenant, BufferKey key) const {
  if (key.is_name) {
    return Error(Reason::kBufferNotFound, "names ", Quoted(key.text),
                 ", but no buffer has that name");
  }
  const auto unswept = by_id_.find(key.text);
  const auto gone = expired_.find(key.text);
  if ((unswept != by_id_.end() && unswept->second->info.spec->tenant == tenant) ||
      (gone != expired_.end() && gone->second == tenant)) {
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

absl::StatusOr<BufferStore::BufferPtr> BufferStore::Lookup(const Tenant& tenant,
                                                           BufferKey key) const {
  if (BufferPtr buffer = LookupOrNull(tenant, key, clock_.TimeNow())) return buffer;
  return NotFound(tenant, key);
}

absl::Status BufferStore::WhyMissing(const Tenant& tenant, BufferKey key) {
  const absl::ReaderMutexLock lock(mutex_);
  return NotFound(tenant, key);
}

absl::Status BufferStore::WhySealed(const Use& use) {
  const absl::ReaderMutexLock lock(mutex_);
  const std::string& name = use.buffer_->info.name;
  if (use.buffer_->preloaded()) return Preloaded(name);
  return Error(Reason::kBufferSealed, "is published as ", Quoted(name),
               " and so read-only; write a new buffer and publish that");
}

BufferStore::Use& BufferStore::Use::operator=(Use&& other) noexcept {
  std::swap(buffer_, other.buffer_);
  std::swap(writer_clock_, other.writer_clock_);
  std::swap(sealed_, other.sealed_);
  return *this;
}

BufferStore::Use::~Use() {
  if (writer_clock_ == nullptr) return;
  buffer_->Touch(writer_clock_->TimeNow());
  --buffer_->writers;
}

const BufferSpec& BufferStore::Use::spec() const { return *buffer_->info.spec; }
const std::shared_ptr<Memory>& BufferStore::Use::memory() const { return buffer_->info.memory; }

BufferStore::Use BufferStore::Snapshot::Take(const Tenant& tenant, BufferKey key,
                                             bool to_write) const {
  Use use;
  use.buffer_ = store_.LookupOrNull(tenant, key, now_);
  if (!use) return use;
  use.sealed_ = use.buffer_->info.sealed();
  if (use.sealed_) return use;
  use.buffer_->Touch(now_);
  if (to_write) {
    ++use.buffer_->writers;
    use.writer_clock_ = &store_.clock_;
  }
  return use;
}

absl::StatusOr<BufferInfo> BufferStore::Snapshot::Find(const Tenant& tenant, BufferKey key) const {
  if (const Use use = Take(tenant, key)) return use.buffer_->info;
  return store_.NotFound(tenant, key);
}

void BufferStore::Insert(const BufferPtr& buffer) {
  const BufferInfo& info = buffer->info;
  Holder& holder = holders_.at(info.spec->tenant);
  buffer->serial = holder.added++;
  by_id_[info.spec->id] = buffer;
  holder.in_order[buffer->serial] = buffer;
  if (!info.name.empty()) holder.by_name[info.name] = buffer;
}

// The caller holds a reference, and drops it after the lock: freeing memory can be slow.
void BufferStore::Remove(const Buffer& buffer) {
  Holder& holder = holders_.at(buffer.info.spec->tenant);
  by_id_.erase(buffer.info.spec->id);
  holder.in_order.erase(buffer.serial);
  holder.by_name.erase(buffer.info.name);
}

void BufferStore::SetPreloaded(std::span<const BufferInfo> buffers) {
  std::vector<BufferPtr> replaced;
  const absl::MutexLock lock(mutex_);
  for (const auto& [serial, buffer] : preloaded_.in_order) replaced.push_back(buffer);
  for (const BufferPtr& buffer : replaced) Remove(*buffer);
  for (const BufferInfo& info : buffers) Insert(std::make_shared<Buffer>(info));
}

absl::StatusOr<std::vector<BufferInfo>> BufferStore::Publish(const Tenant& tenant,
                                                             std::span<const Publication> list,
                                                             size_t* culprit) {
  std::vector<BufferPtr> buffers;
  std::vector<BufferPtr> replaced;
  const absl::MutexLock lock(mutex_);
  for (*culprit = 0; *culprit < list.size(); ++*culprit) {
    const auto [id, name, writable, if_absent] = list[*culprit];
    ABSL_ASSIGN_OR_RETURN(BufferPtr buffer, Lookup(tenant, {id}));
    if (buffer->preloaded()) return Preloaded(buffer->info.name);
    if (preloaded_.by_name.contains(name) && !holders_.at(tenant).by_name.contains(name)) {
      return Error(Reason::kBufferSealed, "cannot be named ", Quoted(name),
                   ", as a preloaded buffer is");
    }
    if (!buffer->info.name.empty() && buffer->info.name != name) {
      return Error(Reason::kBufferSealed, "is already published as ", Quoted(buffer->info.name));
    }
    if (writable && buffer->info.sealed())
      return Error(Reason::kBufferSealed, "is sealed as ", Quoted(name), ", which is for good");
    if (buffer->info.memory->on_host()) {
      return Error(Reason::kInvalidField,
                   "is shared memory, which cannot be published; copy it to a resident buffer");
    }
    if (!writable && buffer->writers > 0) {
      return Error(Reason::kBufferBusy, "is still being written; wait for the writes' replies");
    }
    buffers.push_back(std::move(buffer));
  }

  std::vector<BufferInfo> published;
  for (size_t i = 0; i < list.size(); ++i) {
    auto& by_name = holders_.at(tenant).by_name;
    if (const auto old = by_name.find(list[i].name);
        old != by_name.end() && old->second != buffers[i]) {
      if (list[i].if_absent) {
        published.push_back(old->second->info);
        continue;
      }
      Remove(*replaced.emplace_back(old->second));
    }
    buffers[i]->info.writable = list[i].writable;
    buffers[i]->info.name = list[i].name;
    by_name[list[i].name] = buffers[i];
    published.push_back(buffers[i]->info);
  }
  return published;
}

absl::Status BufferStore::Delete(const Tenant& tenant, BufferKey key) {
  BufferPtr buffer;
  const absl::MutexLock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(buffer, Lookup(tenant, key));
  if (buffer->preloaded()) return Preloaded(buffer->info.name);
  Remove(*buffer);
  return absl::OkStatus();
}

BufferStore::Page BufferStore::List(const Tenant& tenant, std::string_view name_prefix,
                                    uint64_t from, size_t most) {
  Page page;
  const absl::Time now = clock_.TimeNow();
  const absl::ReaderMutexLock lock(mutex_);
  for (const Holder* holder : {FindHolder(tenant), &std::as_const(preloaded_)}) {
    if (holder == nullptr) continue;
    for (auto it = holder->in_order.lower_bound(from); it != holder->in_order.end(); ++it) {
      const Buffer& buffer = *it->second;
      if (!buffer.info.name.starts_with(name_prefix) || buffer.Expiry(now) <= now) continue;
      if (page.buffers.size() == most) {
        page.next = buffer.serial;
        return page;
      }
      page.buffers.push_back(buffer.info);
    }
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
