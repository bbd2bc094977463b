// Enqueues the kernels that the planner chose.
#pragma once

#include <span>
#include <vector>

#include "gemmd/kernels/tiny_gemm.h"
#include "server/backend/cuda/cuda_executable.h"
#include "server/backend/cuda/run/lt_runner.h"
#include "server/backend/cuda/run/side_stream.h"
#include "server/backend/cuda/run/staging.h"

namespace gemmd::server {

// What a lane enqueues work with.
struct LaneStreams {
  Stream main;
  SideStream inbound;   // For copies that run ahead.
  SideStream outbound;  // For copies that run aside.
  SideStream confined;  // It stays off the Reserve. Only lanes that may have to do so have one.
  Staging staging;
  LtRunner lt;
};

// Serves one run of one executable.
class Launcher {
 public:
  // While the stream is being captured, no launch may go through the staging memory or be timed.
  // Its tables are gathered here instead, for the caller to copy to the device once.
  struct Recording {
    std::byte* tables_on_device = nullptr;  // Has the executable's table_bytes().
    std::vector<std::byte> tables;
  };

  Launcher(LaneStreams& streams, const CudaExecutable& executable, const Placement& placement,
           Recording* recording = nullptr)
      : streams_(streams),
        stream_(streams.main.get()),
        executable_(executable),
        placement_(placement),
        workspace_(placement.scratch() + executable.arena().bytes()),
        recording_(recording) {}

  // Once in a run, before its first round.
  absl::Status ClearChecks();
  // One round. A step that `confines` picks goes to the confined stream.
  absl::Status EnqueueAll(
      absl::FunctionRef<absl::Status(size_t step)> before_step,
      absl::FunctionRef<bool(size_t step)> confines = [](size_t) { return false; });

 private:
  absl::Status Clear(int slot);
  absl::Status Enqueue(const Op& op, const Launch& launch);
  absl::Status EnqueueConfined(const Op& op, const Launch& launch);
  bool confined() const { return stream_ != streams_.main.get(); }
  absl::Status EnqueueCopy(const ops::Convert<View>& op, Launch::Order order);
  absl::Status EnqueueGemm(const Gemm& gemm, const Launch& launch);
  absl::Status EnqueueList(const Gemm& gemm, const Launch& launch);
  absl::Status EnqueueGrouped(const GroupedGemm& gemm, const Launch& launch);
  absl::Status EnqueueMoves(const MoveScales& list);
  // Returns where the next launch will find `bytes` on the device.
  absl::StatusOr<std::byte*> UploadTable(std::span<const std::byte> bytes);
  absl::StatusOr<kernels::MemberAddresses> UploadAddresses(const Gemm& gemm);

  LaneStreams& streams_;
  cudaStream_t stream_;
  const CudaExecutable& executable_;
  const Placement& placement_;
  std::byte* workspace_;
  Recording* recording_;
  bool copying_ahead_ = false;
};

}  // namespace gemmd::server
