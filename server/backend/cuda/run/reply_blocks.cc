#include "server/backend/cuda/run/reply_blocks.h"

namespace gemmd::server {

absl::StatusOr<std::shared_ptr<ReplyBlocks>> ReplyBlocks::Create() {
  auto blocks = std::make_shared<ReplyBlocks>();
  ABSL_RETURN_IF_ERROR(server::Create(blocks->memory_, "pinning memory for replies", cudaHostAlloc,
                                      kBytes, cudaHostAllocDefault));
  for (int64_t offset = 0; offset < kBytes; offset += kBlockBytes)
    blocks->free_.push_back(static_cast<char*>(blocks->memory_.get()) + offset);
  return blocks;
}

ReplyBlocks::Block ReplyBlocks::Take() {
  const absl::MutexLock lock(mutex_);
  if (free_.empty()) return nullptr;
  Block block(free_.back(), {shared_from_this()});
  free_.pop_back();
  return block;
}

void ReplyBlocks::GiveBack::operator()(char* block) const {
  const absl::MutexLock lock(owner->mutex_);
  owner->free_.push_back(block);
}

}  // namespace gemmd::server
