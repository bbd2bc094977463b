// One GPU, opened.
#pragma once

#include <absl/status/status.h>

#include "server/backend/backend.h"
#include "server/backend/cuda/cuda_support.h"
#include "server/backend/cuda/plan/planner.h"
#include "server/backend/cuda/run/cublas.h"
#include "server/backend/cuda/run/reply_blocks.h"

namespace gemmd::server {

// What the lanes of one GPU share.
struct Gpu {
  int device = 0;
  GpuTraits traits;
  DeviceInfo info;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool;
  std::shared_ptr<ReplyBlocks> reply_blocks;
  AlgorithmCache algorithms;
  AlgorithmTuner tuner;
};

// NOT_FOUND if the host has no driver or no GPU at all.
absl::Status OpenGpu(int device, Gpu& gpu);

}  // namespace gemmd::server
