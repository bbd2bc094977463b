#include "server/backend/cuda/run/staging.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "server/backend/reply_bytes.h"
#include "server/program/arena.h"

namespace gemmd::server {
namespace {

// The device copies one part while the host fills the next.
constexpr int64_t kFlushBytes = 1 << 20;
// Less is quicker to copy than to fetch by itself, and not worth a whole block.
constexpr int64_t kLeastDirectBytes = 64 << 10;

// How far `next` lies past `end`, if that is no more than the padding between slots; else -1.
int64_t GapTo(const std::byte* next, const std::byte* end) {
  const auto gap = reinterpret_cast<uintptr_t>(next) - reinterpret_cast<uintptr_t>(end);
  return gap < Arena::kAlignment ? static_cast<int64_t>(gap) : -1;
}

}  // namespace

absl::Status Staging::Initialize(cudaStream_t stream, ReplyBlocks& reply_blocks) {
  reply_blocks_ = &reply_blocks;
  stream_ = stream;
  return Create(block_, "pinning staging memory", cudaHostAlloc, kBytes, cudaHostAllocDefault);
}

absl::Status Staging::Upload(std::byte* to, std::string_view bytes, bool may_pad) {
  while (!bytes.empty()) {
    const int64_t gap = used_ > flushed_ ? GapTo(to, target_ + (used_ - flushed_)) : -1;
    if (gap >= 0 && (gap == 0 || may_pad) && used_ + gap < kBytes) {
      used_ += gap;
    } else {
      ABSL_RETURN_IF_ERROR(Flush());
      if (used_ == kBytes) {
        ABSL_RETURN_IF_ERROR(
            CudaStatus(cudaStreamSynchronize(stream_), "waiting for staging memory"));
        Reset();
      }
      target_ = to;
    }
    const int64_t size = std::min({std::ssize(bytes), kBytes - used_, kFlushBytes});
    std::memcpy(block() + used_, bytes.data(), size);
    bytes.remove_prefix(size);
    to += size;
    used_ += size;
    if (used_ - flushed_ >= kFlushBytes) {
      ABSL_RETURN_IF_ERROR(Flush());
    }
  }
  return absl::OkStatus();
}

absl::Status Staging::Flush() {
  if (used_ == flushed_) return absl::OkStatus();
  const int64_t first = std::exchange(flushed_, used_);
  return CudaStatus(
      cudaMemcpyAsync(target_, block() + first, used_ - first, cudaMemcpyDefault, stream_),
      "copying to the GPU");
}

absl::Status Staging::StartDirect(Download& download) {
  while (download.bytes >= kLeastDirectBytes) {
    ReplyBlocks::Block block = reply_blocks_->Take();
    if (!block) break;
    const int64_t size = std::min(download.bytes, ReplyBlocks::kBlockBytes);
    char* to = direct_.emplace_back(std::move(block), size, download.to).block.get();
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaMemcpyAsync(to, download.from, size, cudaMemcpyDefault, stream_),
                   "copying from the GPU"));
    download.from += size;
    download.bytes -= size;
  }
  return absl::OkStatus();
}

// The stream's order lets this reuse the block at once: the uploads have left it before any
// download arrives.
absl::Status Staging::Finish(std::span<Download> downloads,
                             absl::FunctionRef<absl::Status()> wait) {
  for (Download& download : downloads) {
    ABSL_RETURN_IF_ERROR(StartDirect(download));
  }
  std::vector<Download> arriving;  // With `from` in the block.
  size_t next = 0;
  int64_t done = 0;  // Of downloads[next].
  do {
    const std::byte* source = nullptr;  // Of the copy that is being gathered into [first, used).
    int64_t first = 0;
    int64_t used = 0;
    auto enqueue = [&] {
      const int64_t at = std::exchange(first, used);
      if (at == used) return absl::OkStatus();
      return CudaStatus(
          cudaMemcpyAsync(block() + at, source, used - at, cudaMemcpyDefault, stream_),
          "copying from the GPU");
    };
    while (next < downloads.size() && used + Arena::kAlignment < kBytes) {
      const Download& download = downloads[next];
      const int64_t gap = used > first ? GapTo(download.from + done, source + (used - first)) : -1;
      if (gap < 0) {
        ABSL_RETURN_IF_ERROR(enqueue());
        source = download.from + done;
      }
      used += std::max<int64_t>(gap, 0);
      const int64_t size = std::min(download.bytes - done, kBytes - used);
      arriving.push_back({block() + used, size, download.to});
      used += size;
      done += size;
      if (done == download.bytes) ++next, done = 0;
    }
    ABSL_RETURN_IF_ERROR(enqueue());
    ABSL_RETURN_IF_ERROR(wait());
    for (auto& [filled, bytes, to] : std::exchange(direct_, {})) {
      const std::string_view contents(filled.get(), bytes);
      to->Append(absl::MakeCordFromExternal(contents, [kept = std::move(filled)] {}));
    }
    for (const Download& piece : arriving) AppendCopy(*piece.to, piece.from, piece.bytes);
    arriving.clear();
  } while (next < downloads.size());
  Reset();
  return absl::OkStatus();
}

}  // namespace gemmd::server
