#include "server/backend/cuda/run/cuda_lane.h"

#include <nvtx3/nvtx3.hpp>

#include "server/backend/cuda/run/launcher.h"

namespace gemmd::server {
namespace {

// A program whose arena fits in this allocates nothing.
constexpr int64_t kScratchBytes = 64 << 20;
// Waking can take hundreds of microseconds on a virtual machine, so the lane spins unless it
// expects a long wait.
constexpr double kSleepSeconds = 20e-3;
// The lane lets the stream run dry before it holds more than this, so that long work can be
// cancelled and is seen to advance.
constexpr double kSliceSeconds = 50e-3;

}  // namespace

absl::StatusOr<std::unique_ptr<CudaLane>> CudaLane::Create(Gpu& gpu, bool urgent) {
  std::unique_ptr<CudaLane> lane(new CudaLane(gpu));
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(gpu.device), "choosing the GPU"));
  ABSL_RETURN_IF_ERROR(CreateStream(lane->stream_, urgent));
  ABSL_RETURN_IF_ERROR(lane->side_.Initialize(lane->stream()));
  ABSL_RETURN_IF_ERROR(lane->staging_.Initialize(lane->stream(), *gpu.reply_blocks));
  ABSL_RETURN_IF_ERROR(lane->cublas_.Initialize(lane->stream()));
  ABSL_RETURN_IF_ERROR(server::Create(lane->scratch_, "allocating a lane's scratch memory",
                                      cudaMalloc, kScratchBytes));
  for (Event& event : lane->milestones_) {
    ABSL_RETURN_IF_ERROR(
        server::Create(event, "creating an event", cudaEventCreateWithFlags, cudaEventDefault));
  }
  ABSL_RETURN_IF_ERROR(server::Create(lane->sleep_event_, "creating an event",
                                      cudaEventCreateWithFlags,
                                      cudaEventBlockingSync | cudaEventDisableTiming));
  return lane;
}

absl::StatusOr<RunReport> CudaLane::Run(Program& program, Checkpoint checkpoint) {
  const nvtx3::scoped_range range("batch");
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(gpu_.device), "choosing the GPU"));
  const std::vector<Launch> launches = PlanFor(program);
  Arena arena(program);
  const int64_t bytes = arena.bytes() + Launcher::WorkspaceBytes(program, launches);
  void* memory = scratch_.get();
  if (bytes > kScratchBytes) {
    ABSL_RETURN_IF_ERROR(CudaStatus(
        cudaMallocFromPoolAsync(&memory, bytes, gpu_.pool.get(), stream()),
        absl::StrCat("the program needs ", bytes, " bytes of GPU memory beside the buffers")));
  }
  arena.Place(memory);

  RunReport report;
  absl::Status status =
      Execute(program, launches, arena, static_cast<std::byte*>(memory) + arena.bytes(), report,
              checkpoint);
  if (!status.ok()) (void)side_.Join();
  if (memory != scratch_.get()) (void)cudaFreeAsync(memory, stream());
  if (status.ok()) return report;
  // Only an error that has ended the whole context outlasts the call that caused it.
  const absl::Status context = CudaStatus(cudaStreamSynchronize(stream()), "the GPU has failed");
  staging_.Reset();
  if (!context.ok()) return Error(Reason::kDeviceFailed, context.message());
  if (absl::IsCancelled(status)) return status;
  return Error(Reason::kExecutionFailed, status.message(), "; destinations may have been written");
}

absl::Status CudaLane::Pass(Milestone milestone) {
  return CudaStatus(cudaEventRecord(milestones_[milestone].get(), stream()), "recording an event");
}

absl::Status CudaLane::Sleep() {
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaEventRecord(sleep_event_.get(), stream()), "recording an event"));
  return CudaStatus(cudaEventSynchronize(sleep_event_.get()), "running the program");
}

absl::Status CudaLane::Execute(Program& program, const std::vector<Launch>& launches,
                               const Arena& arena, std::byte* workspace, RunReport& report,
                               Checkpoint checkpoint) {
  double enqueued_seconds = 0;
  auto before_step = [&](const Step& step) -> absl::Status {
    const double seconds = SecondsOf(step, program, gpu_.info.speeds);
    if (enqueued_seconds > kSliceSeconds) {
      ABSL_RETURN_IF_ERROR(Sleep());
      enqueued_seconds = 0;
    }
    enqueued_seconds += seconds;
    return checkpoint(enqueued_seconds);
  };
  ABSL_RETURN_IF_ERROR(Pass(kStart));
  ABSL_RETURN_IF_ERROR(Upload(program, arena));
  ABSL_RETURN_IF_ERROR(Pass(kUploaded));
  ABSL_RETURN_IF_ERROR(Enqueue(program, launches, arena, workspace, report, before_step));
  ABSL_RETURN_IF_ERROR(Pass(kComputed));
  ABSL_RETURN_IF_ERROR(Download(program, arena, enqueued_seconds > kSleepSeconds));

  const std::array phases = {&report.copy_in_seconds, &report.compute_seconds,
                             &report.copy_out_seconds};
  for (size_t i = 0; i < phases.size(); ++i) {
    float milliseconds = 0;
    ABSL_RETURN_IF_ERROR(CudaStatus(
        cudaEventElapsedTime(&milliseconds, milestones_[i].get(), milestones_[i + 1].get()),
        "reading a timer"));
    *phases[i] = milliseconds / 1e3;
  }
  return absl::OkStatus();
}

absl::Status CudaLane::Upload(const Program& program, const Arena& arena) {
  const nvtx3::scoped_range range("copy_in");
  for (int i = 0; i < std::ssize(program.slots); ++i) {
    const Slot& slot = program.slots[i];
    if (!slot.upload) continue;
    std::byte* to = arena.Address(i);
    for (const std::string_view chunk : slot.contents.Chunks()) {
      ABSL_RETURN_IF_ERROR(staging_.Upload(to, chunk, /*may_pad=*/!slot.memory));
      to += chunk.size();
    }
  }
  return staging_.Flush();
}

absl::Status CudaLane::Download(Program& program, const Arena& arena, bool sleep) {
  const nvtx3::scoped_range range("wait and copy_out");
  std::vector<Staging::Download> downloads;
  for (int i = 0; i < std::ssize(program.slots); ++i) {
    Slot& slot = program.slots[i];
    if (slot.reply) downloads.push_back({arena.Address(i), slot.bytes, &slot.contents});
  }
  return staging_.Finish(downloads, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Pass(kDownloaded));
    if (std::exchange(sleep, false)) return Sleep();
    return CudaStatus(cudaEventSynchronize(milestones_[kDownloaded].get()), "running the program");
  });
}

absl::Status CudaLane::Enqueue(const Program& program, const std::vector<Launch>& launches,
                               const Arena& arena, std::byte* workspace, RunReport& report,
                               absl::FunctionRef<absl::Status(const Step&)> before_step) {
  const nvtx3::scoped_range range("compute");
  Launcher launcher(stream(), side_, cublas_, staging_, arena, workspace);
  auto clearing = arena.clearings().begin();
  for (size_t i = 0; i == 0 || i < launches.size(); ++i) {
    for (; clearing != arena.clearings().end() && clearing->step == i; ++clearing) {
      ABSL_RETURN_IF_ERROR(
          CudaStatus(cudaMemsetAsync(arena.Address(clearing->slot), 0,
                                     program.slots[clearing->slot].bytes, stream()),
                     "clearing a result"));
    }
    if (launches.empty()) break;
    ABSL_RETURN_IF_ERROR(before_step(program.steps[i]));
    const absl::StatusOr<std::string_view> family =
        launcher.Enqueue(program.steps[i].op, launches[i]);
    if (!family.ok())
      return absl::InternalError(
          absl::StrCat("op ", program.steps[i].origin, " failed: ", family.status().message()));
    report.launches.push_back(*family);
  }
  return absl::OkStatus();
}

}  // namespace gemmd::server
