// Resident buffers: ids, names, leases and quotas.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock_interface.h>

#include "server/base/memory.h"
#include "server/program/nested_storage.h"
#include "server/program/view.h"

namespace gemmd::server {

// The owner of preloaded buffers, which every tenant can read. No tenant has this name.
inline const Tenant kPreloaded;

struct BufferSpec {
  std::string id;  // From BufferStore::NewId.
  Tenant tenant;
  int64_t bytes = 0;
  std::optional<Operand> description;  // Its views are in slot 0.
  absl::Duration lease = absl::Minutes(10);
  std::shared_ptr<const NestedStorage> packing;  // Of the description's elements, if they have one.
};

// What a buffer was when it was looked up.
struct BufferInfo {
  std::shared_ptr<const BufferSpec> spec;
  std::shared_ptr<Memory> memory;
  std::string name;       // Empty until it is published.
  bool writable = false;  // Although it has a name.

  bool sealed() const { return !name.empty() && !writable; }
};

struct BufferKey {
  std::string_view text;
  bool is_name = false;
};

// Thread-safe. It outlives the memory that it hands out. Its errors read well after the name of a
// request's field.
class BufferStore {
  struct Buffer;

 public:
  using Allocator = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Memory>>(int64_t bytes)>;

  struct Amounts {
    int64_t resident_bytes;
    int64_t shared_bytes;
    int64_t buffers;
  };

  // A buffer as one call found it. While a use for writing exists, its buffer is neither sealed
  // nor expired.
  class Use {
   public:
    Use() = default;  // Of no buffer.
    Use(Use&& other) noexcept { *this = std::move(other); }
    Use& operator=(Use&& other) noexcept;
    ~Use();

    explicit operator bool() const { return buffer_ != nullptr; }
    const BufferSpec& spec() const;
    const std::shared_ptr<Memory>& memory() const;
    bool sealed() const { return sealed_; }

   private:
    friend class BufferStore;

    std::shared_ptr<Buffer> buffer_;
    absl::Clock* writer_clock_ = nullptr;  // Set if it is counted among the buffer's writers.
    bool sealed_ = false;
  };

  // Names as they stand at one instant. It holds off every change to the store, so it should be
  // short-lived, and its thread must not call the store meanwhile.
  class Snapshot {
   public:
    explicit Snapshot(BufferStore& store)
        : store_(store), lock_(store.mutex_), now_(store.clock_.TimeNow()) {}

    // These renew the buffer's lease.
    absl::StatusOr<BufferInfo> Find(const Tenant& tenant, BufferKey key) const;
    // Empty if there is no such buffer. A sealed one is never for writing.
    Use Take(const Tenant& tenant, BufferKey key, bool to_write = false) const;

   private:
    BufferStore& store_;
    absl::ReaderMutexLock lock_;
    const absl::Time now_;
  };

  BufferStore(std::string instance_id, Amounts limits, Amounts tenant_limits, absl::Clock& clock);
  ~BufferStore();

  std::string NewId() const;

  // Why a key that Take was given led to no buffer, and why a sealed one cannot be written.
  absl::Status WhyMissing(const Tenant& tenant, BufferKey key);
  absl::Status WhySealed(const Use& use);

  // Takes quota and memory for a buffer, which nothing can find until it is added.
  absl::StatusOr<BufferInfo> Reserve(BufferSpec spec, bool shared, Allocator allocate);
  void Add(const BufferInfo& reserved);

  struct Publication {
    std::string_view id;
    std::string_view name;
    bool writable = false;
    bool if_absent = false;  // A buffer that has the name keeps it, and is returned instead.
  };
  // All or none. The ids differ, and so do the names. An error is about `list[*culprit]`.
  absl::StatusOr<std::vector<BufferInfo>> Publish(const Tenant& tenant,
                                                  std::span<const Publication> list,
                                                  size_t* culprit);

  // Makes these named, reserved buffers the preloaded ones, in one step. They may include some that
  // are preloaded already. A tenant's own buffer of the same name goes on hiding one.
  void SetPreloaded(std::span<const BufferInfo> buffers);

  absl::Status Delete(const Tenant& tenant, BufferKey key);

  struct Page {
    std::vector<BufferInfo> buffers;
    std::optional<uint64_t> next;  // The `from` of the next page, if there is one.
  };
  // The tenant's buffers, and then the preloaded ones.
  Page List(const Tenant& tenant, std::string_view name_prefix, uint64_t from, size_t most);

  Amounts HeldBy(const Tenant& tenant);
  const Budget& resident_bytes() const { return resident_bytes_; }
  const Budget& shared_bytes() const { return shared_bytes_; }
  const Budget& buffers() const { return buffers_; }

 private:
  using BufferPtr = std::shared_ptr<Buffer>;

  // What one tenant has.
  struct Holder {
    Holder(BufferStore& store, Amounts limits)
        : resident_bytes(limits.resident_bytes, &store.resident_bytes_),
          shared_bytes(limits.shared_bytes, &store.shared_bytes_),
          buffers(limits.buffers, &store.buffers_) {}

    Budget resident_bytes;
    Budget shared_bytes;
    Budget buffers;
    absl::flat_hash_map<std::string, BufferPtr> by_name;
    absl::btree_map<uint64_t, BufferPtr> in_order;
    uint64_t added = 0;
  };

  Holder& HolderOf(const Tenant& tenant);

  // These need `mutex_`.
  const Holder* FindHolder(const Tenant& tenant) const;
  void Insert(const BufferPtr& buffer);
  BufferPtr LookupOrNull(const Tenant& tenant, BufferKey key, absl::Time now) const;
  absl::Status NotFound(const Tenant& tenant, BufferKey key) const;
  absl::StatusOr<BufferPtr> Lookup(const Tenant& tenant, BufferKey key) const;
  void Remove(const Buffer& buffer);

  void ExpireLeases();

  const std::string instance_id_;
  absl::Clock& clock_;
  Budget resident_bytes_;
  Budget shared_bytes_;
  Budget buffers_;
  const Amounts tenant_limits_;

  absl::Mutex mutex_;
  absl::node_hash_map<Tenant, Holder> holders_;  // None is ever removed.
  Holder& preloaded_;
  absl::flat_hash_map<std::string, BufferPtr> by_id_;
  // The latest buffers to expire, so that a late caller learns why its buffer is gone.
  std::deque<std::string> expired_in_order_;
  absl::flat_hash_map<std::string, Tenant> expired_;

  absl::Mutex sweeper_mutex_;
  absl::Time next_sweep_ = absl::InfiniteFuture();
  bool sweep_moved_ = false;
  bool stopping_ = false;
  std::thread sweeper_;
};

// `bytes` bytes from the system's secure generator, in hexadecimal.
std::string RandomHex(int bytes);

}  // namespace gemmd::server
