// The parts of a request that may differ between calls of one program: its payloads and its
// buffers.
#pragma once

#include <span>
#include <string>

#include <absl/container/inlined_vector.h>

#include "gemmd/v1/call.pb.h"
#include "gemmd/v1/matrix.pb.h"
#include "server/buffers/buffer_store.h"
#include "server/decode/messages.h"

namespace gemmd::server {

BufferKey KeyOf(const v1::BufferRef& ref);

// A place where a request names a buffer.
struct Mention {
  static constexpr int kMissing = -1;

  const v1::BufferRef* ref;
  bool writes;
  int buffer = kMissing;  // In Arguments::buffers, once that is resolved.
};

// It points into the request, which must outlive it.
class Arguments {
 public:
  using Buffers = absl::InlinedVector<BufferStore::Use, 4>;

  Arguments() = default;
  explicit Arguments(const Message& request);

  // Finds the request's buffers, and those of `more`, as they are at one instant. Call it once.
  void Resolve(BufferStore& store, const Tenant& tenant, std::span<const Mention> more = {});

  // Appends everything that decoding `request` depends on, but for the contents of its payloads:
  // its fields, the sizes of its payloads, and what its buffers are like, though not which they
  // are. Returns false if a buffer is missing or the request is too large to be worth a key.
  // `request` is the one that this was made from. It is changed, and then put back as it was.
  bool AppendKey(Message& request, std::string& key) const;

  const v1::CallOptions& options() const {
    return options_ != nullptr ? *options_ : v1::CallOptions::default_instance();
  }
  // The matrices that have `data`. Each is the input of the same index.
  std::span<const v1::Matrix* const> payloads() const { return payloads_; }
  std::span<const Mention> mentions() const { return mentions_; }
  // Each buffer once, however often and by whichever key it is named.
  const Buffers& buffers() const { return buffers_; }
  Buffers TakeBuffers() { return std::move(buffers_); }

 private:
  absl::InlinedVector<const v1::Matrix*, 4> payloads_;
  absl::InlinedVector<Mention, 4> mentions_;  // The request's own come first.
  size_t own_mentions_ = 0;
  const v1::CallOptions* options_ = nullptr;
  Buffers buffers_;
};

}  // namespace gemmd::server
