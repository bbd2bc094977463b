// A few multiprocessors that long launches leave to the urgent lane.
//
// A stream's priority only orders the blocks that have not started, and the library's large kernels
// keep their blocks on every multiprocessor until they end. Cutting such a product into pieces
// would not do: a small call is three kernels, and each would wait for a piece.
#pragma once

#include <atomic>

#include <absl/time/time.h>
#include <cuda.h>

#include "server/backend/cuda/cuda_support.h"
#include "server/backend/cuda/plan/planner.h"

namespace gemmd::server {

// Long launches lose a few percent to it, so it is kept only while they are seen to be in the way.
// Thread-safe, once initialized.
class Reserve {
 public:
  // Where the GPU or its driver cannot divide the multiprocessors, nothing is ever reserved.
  void Initialize(const GpuTraits& gpu);
  bool exists() const { return others_ != nullptr; }

  // A stream whose kernels stay off the reserve. That must exist, and outlive the stream.
  absl::Status CreateStream(Stream& stream) const;

  // An urgent run has met a long one.
  void NoteConflict();
  // Whether long launches should leave it free now.
  bool wanted() const;

 private:
  static CUresult Destroy(CUgreenCtx context);

  Owned<CUgreenCtx, Destroy> others_;
  std::atomic<int64_t> wanted_until_nanos_ = 0;
};

}  // namespace gemmd::server
