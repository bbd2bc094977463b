// Between host memory and the Cords that protobuf carries.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>

#include <absl/strings/cord.h>

#include "gemmd/bytes.h"

namespace gemmd::client {

// gRPC may keep a message after its call has ended, so only memory with an owner is shared.
inline absl::Cord ToCord(const Bytes& bytes) {
  constexpr int64_t kCheaperToCopy = 512;
  const std::string_view view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (bytes.size() <= kCheaperToCopy) return absl::Cord(view);
  if (bytes.owner()) return absl::MakeCordFromExternal(view, [owner = bytes.owner()] {});
  // One piece: a Cord would copy into 4 KiB pieces, each of which becomes a slice to send.
  return absl::Cord(std::string(view));
}

// Fills `memory` from `cord`, which has that many bytes from `offset` on.
inline void CopyCord(const absl::Cord& cord, std::span<std::byte> memory, size_t offset = 0) {
  absl::Cord::CharIterator position = cord.char_begin();
  for (size_t skip = offset; !memory.empty(); memory = memory.subspan(skip)) {
    absl::Cord::Advance(&position, skip);
    const std::string_view piece = absl::Cord::ChunkRemaining(position);
    skip = std::min(piece.size(), memory.size());
    std::memcpy(memory.data(), piece.data(), skip);
  }
}

}  // namespace gemmd::client
