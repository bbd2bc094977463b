// Lists of work for one launch.
//
// What holds for every launch function of this library: it only enqueues work on `stream`, so it
// may be captured in a CUDA graph; it allocates nothing; and it trusts its arguments, which must be
// as ops.h describes them and lie in memory that the device can reach.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace gemmd::kernels {

// A list of any length, packed on the host. The caller copies `table` to device memory that is
// aligned to 16 bytes, and passes that address to the launch along with this.
struct WorkList {
  // For reserving device memory before the addresses of the entries are known.
  static constexpr size_t kMostBytesPerEntry = 1024;

  std::vector<std::byte> table;
  int64_t entries = 0;
  int64_t blocks = 0;  // The thread blocks' worth of work in all entries.
};

}  // namespace gemmd::kernels
