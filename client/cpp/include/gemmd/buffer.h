// Memory that stays on a server between calls. See gemmd/v1/buffer.proto.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "gemmd/matrix.h"

namespace gemmd {

// A resident buffer. One that this process made has its lease renewed in the background while any
// copy of `ref` or `matrix` lives, and is deleted when the last goes, unless it was published.
struct Buffer {
  BufferRef ref{};     // By id, at offset 0.
  std::string name{};  // Once published.
  int64_t bytes = 0;
  Matrix matrix{};                    // If it is described: its contents, as an operand.
  std::chrono::milliseconds lease{};  // 0 once published.
  bool shared_memory = false;
  bool preloaded = false;  // From the server's --preload folder, and so on every replica.
  bool writable = false;   // Named, and yet not sealed.

  BufferRef At(int64_t offset) const { return {ref.id, ref.name, offset, ref.hold}; }
};

struct BufferSpec {
  int64_t bytes = 0;  // 0 with a description: just what that needs.
  // What the buffer holds, so that a reference to it is a whole operand. Sources are ignored.
  std::optional<Matrix> description{};
  // How long the buffer outlives a process that dies: from 1 second to 24 hours.
  std::chrono::milliseconds lease = std::chrono::minutes(10);
};

// The tag does what that of ServerInfo does.
struct [[gnu::abi_tag("v2")]] Publication {
  BufferRef buffer{};
  std::string name{};
  bool writable = false;  // Leaves it unsealed, for all of the tenant's clients to write.
  // A buffer that has the name already keeps it, and is what Publish returns. This one then stays
  // unnamed. Refused with several replicas, which cannot agree on a winner.
  bool if_absent = false;
};

// Memory that both this process and the server's device can reach. Its range is given out again
// only when every copy of `ref` is gone and the server has finished every call that used it, even
// one whose deadline has passed. Such a call may still write the block: take a new one.
struct SharedBlock {
  std::span<std::byte> memory{};  // Aligned to 256 bytes, not cleared; valid while `ref` lives.
  BufferRef ref{};                // The source of an operand, or the destination of an output.
};

}  // namespace gemmd
