// Enqueues the kernel that the planner chose for a step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <absl/status/statusor.h>

#include "server/backend/cuda/plan/planner.h"
#include "server/backend/cuda/run/cublas.h"
#include "server/backend/cuda/run/side_stream.h"
#include "server/backend/cuda/run/staging.h"
#include "server/program/arena.h"

namespace gemmd::server {

// Serves one run of one program.
class Launcher {
 public:
  // Device memory beside the arena that each launch has to itself while it runs, as for the table
  // of a list.
  static int64_t WorkspaceBytes(const Program& program, std::span<const Launch> launches);

  Launcher(cudaStream_t stream, SideStream& side, Cublas& cublas, Staging& staging,
           const Arena& arena, std::byte* workspace)
      : stream_(stream),
        side_(side),
        cublas_(cublas),
        staging_(staging),
        arena_(arena),
        workspace_(workspace) {}

  // Returns the name of the kernel family.
  absl::StatusOr<std::string_view> Enqueue(const Op& op, const Launch& launch);

 private:
  absl::StatusOr<std::string_view> EnqueueCopy(const ops::Convert<View>& op, Launch::Order order);
  absl::StatusOr<std::string_view> EnqueueGemm(const Gemm& gemm, const Launch& launch);
  absl::StatusOr<std::string_view> EnqueueList(const Gemm& gemm, const Launch& launch);
  absl::StatusOr<std::string_view> EnqueueGrouped(const GroupedGemm& gemm, const Launch& launch);
  absl::StatusOr<std::string_view> EnqueueMoves(const MoveScales& list);
  // Copies `bytes` to the start of the workspace.
  absl::Status UploadTable(std::span<const std::byte> bytes);
  absl::StatusOr<kernels::MemberAddresses> UploadAddresses(const Gemm& gemm);

  cudaStream_t stream_;
  SideStream& side_;
  Cublas& cublas_;
  Staging& staging_;
  const Arena& arena_;
  std::byte* workspace_;
};

}  // namespace gemmd::server
