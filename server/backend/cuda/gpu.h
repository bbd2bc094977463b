// One GPU, opened.
#pragma once

#include <absl/status/status.h>

#include "server/backend/backend.h"
#include "server/backend/cuda/graph_cache.h"
#include "server/backend/cuda/long_runs.h"
#include "server/backend/cuda/lt_library.h"
#include "server/backend/cuda/memory_pool.h"
#include "server/backend/cuda/plan/algorithm_tuner.h"
#include "server/backend/cuda/plan/planner.h"
#include "server/backend/cuda/reserve.h"
#include "server/backend/cuda/run/reply_blocks.h"

namespace gemmd::server {

// What the lanes of one GPU share.
struct Gpu {
  GpuTraits traits;
  DeviceInfo info;
  MemoryPool pool;
  std::shared_ptr<ReplyBlocks> reply_blocks;
  LtLibrary library;
  AlgorithmTuner tuner;
  GraphCache graphs;
  LongRuns long_runs;
  Reserve reserve;
};

// Hides every other GPU from the process, so that no thread can touch one by accident. Call it
// before anything else uses CUDA. NOT_FOUND if the host has no driver or no usable GPU at all.
absl::Status OpenGpu(int device, Gpu& gpu);

}  // namespace gemmd::server
