// Building the contents of reply slots.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include <absl/strings/cord.h>

namespace gemmd::server {

// Appends a copy of `bytes` bytes. gRPC sends each block of a Cord as it is, so blocks should be
// much larger than a Cord's own 4 KiB; but one slow reader of a batch keeps a whole block alive.
inline void AppendCopy(absl::Cord& cord, const std::byte* data, int64_t bytes) {
  constexpr int64_t kBlockBytes = 128 << 10;
  for (int64_t done = 0; done < bytes; done += kBlockBytes) {
    const auto size = static_cast<size_t>(std::min(kBlockBytes, bytes - done));
    char* block = new char[size];
    std::memcpy(block, data + done, size);
    cord.Append(absl::MakeCordFromExternal({block, size}, [block] { delete[] block; }));
  }
}

}  // namespace gemmd::server
