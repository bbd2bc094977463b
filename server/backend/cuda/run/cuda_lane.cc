#include "server/backend/cuda/run/cuda_lane.h"

#include <cstring>

#include <absl/time/clock.h>
#include <nvtx3/nvtx3.hpp>

#include "server/backend/reply_bytes.h"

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
// Starting a launch this long is hidden behind the one before it, so a graph would gain nothing. It
// is also as long as a small call should have to wait for one.
constexpr double kLongLaunchSeconds = 250e-6;
// Up to this, a graph holds the copies too. Larger ones overlap with filling and emptying the
// staging memory.
constexpr int64_t kMostCopiedInGraph = 512 << 10;

bool GainsFromGraph(const CudaExecutable& executable) {
  return executable.seconds() <= kSliceSeconds &&
         executable.seconds() < kLongLaunchSeconds * std::ssize(executable.launches());
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaLane>> CudaLane::Create(Gpu& gpu, bool urgent) {
  std::unique_ptr<CudaLane> lane(new CudaLane(gpu, urgent));
  LaneStreams& streams = lane->streams_;
  ABSL_RETURN_IF_ERROR(CreateStream(streams.main, urgent));
  ABSL_RETURN_IF_ERROR(streams.inbound.Initialize(lane->stream()));
  ABSL_RETURN_IF_ERROR(streams.outbound.Initialize(lane->stream()));
  if (!urgent && gpu.reserve.exists()) {
    Stream confined;
    ABSL_RETURN_IF_ERROR(gpu.reserve.CreateStream(confined));
    ABSL_RETURN_IF_ERROR(streams.confined.Initialize(lane->stream(), std::move(confined)));
  }
  ABSL_RETURN_IF_ERROR(streams.staging.Initialize(lane->stream(), *gpu.reply_blocks));
  ABSL_RETURN_IF_ERROR(streams.lt.Initialize(lane->stream()));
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

absl::StatusOr<RunReport> CudaLane::Run(const Executable& compiled, Bindings& bindings,
                                        Checkpoint checkpoint) {
  const nvtx3::scoped_range range("batch");
  const auto& executable = static_cast<const CudaExecutable&>(compiled);
  std::unique_ptr<Memory> borrowed;
  if (executable.scratch_bytes() > kScratchBytes) {
    auto memory = gpu_.pool.Borrow(executable.scratch_bytes(), stream());
    if (!memory.ok()) {
      return Error(ReasonOf(memory.status()), "the program needs memory beside the buffers; ",
                   memory.status().message());
    }
    borrowed = *std::move(memory);
  }
  bindings.results.assign(executable.plan().results, {});
  Work work = {executable, bindings,
               Placement(executable, bindings, borrowed ? borrowed->data() : scratch_.get()),
               checkpoint};
  if (urgent_ && gpu_.long_runs.any()) gpu_.reserve.NoteConflict();
  if (IsInTheWay(executable)) gpu_.long_runs.Begin();
  streams_.lt.set_in_long_run(IsInTheWay(executable));
  absl::StatusOr<RunReport> report = Execute(work);
  streams_.lt.set_in_long_run(false);
  if (IsInTheWay(executable)) gpu_.long_runs.End();
  if (report.ok()) return report;

  for (SideStream* side : {&streams_.inbound, &streams_.outbound, &streams_.confined}) {
    if (side->get() != nullptr) (void)side->Join();
  }
  // Only an error that has ended the whole context outlasts the call that caused it.
  const absl::Status context = CudaStatus(cudaStreamSynchronize(stream()), "the GPU has failed");
  streams_.staging.Reset();
  if (!context.ok()) return Error(Reason::kDeviceFailed, context.message());
  if (absl::IsCancelled(report.status())) return report;
  return Error(Reason::kExecutionFailed, report.status().message(),
               "; destinations may have been written");
}

bool CudaLane::IsInTheWay(const CudaExecutable& executable) const {
  return !urgent_ && executable.longest_confinable_seconds() > kLongLaunchSeconds;
}

absl::StatusOr<RunReport> CudaLane::Execute(Work& work) {
  // A graph would use every multiprocessor.
  const bool may_replay = gpu_.graphs.enabled() && GainsFromGraph(work.executable) &&
                          !(IsInTheWay(work.executable) && gpu_.reserve.wanted());
  if (!may_replay || work.bindings.repeat > 1 ||
      work.executable.arena().results_end() > kMostCopiedInGraph) {
    return CopyAndCompute(work, may_replay);
  }
  if (const auto graph =
          graphs_.ForRun(work.executable, work.bindings, work.placement, /*with_copies=*/true)) {
    return ReplayWithCopies(work, *graph);
  }
  ABSL_ASSIGN_OR_RETURN(const RunReport report, CopyAndCompute(work, /*may_replay=*/false));
  graphs_.NoteTimes(report);
  return report;
}

// The start of the staging memory mirrors the start of the arena. Events between the phases would
// cost as much as the phases do, so the time is divided as it was in a run that had them.
absl::StatusOr<RunReport> CudaLane::ReplayWithCopies(Work& work, const Graph& graph) {
  const nvtx3::scoped_range range("compute");
  const CudaExecutable& executable = work.executable;
  std::byte* const mirror = streams_.staging.block();
  for (const int slot : executable.transfers()) {
    work.placement.ForEachUploadedPiece(slot, [&](int64_t offset, std::string_view piece) {
      std::memcpy(mirror + executable.arena().offset(slot) + offset, piece.data(), piece.size());
    });
  }
  ABSL_RETURN_IF_ERROR(Announce(work, executable.seconds()));
  const absl::Time start = absl::Now();
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaGraphLaunch(graph.runnable.get(), stream()), "replaying the program"));
  ABSL_RETURN_IF_ERROR(executable.seconds() > kSleepSeconds
                           ? Sleep()
                           : CudaStatus(cudaStreamSynchronize(stream()), "running the program"));
  const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
  for (const int index : executable.transfers()) {
    const Slot& slot = executable.plan().slots[index];
    if (!slot.returned()) continue;
    AppendCopy(work.bindings.results[slot.result], mirror + executable.arena().offset(index),
               slot.bytes);
  }
  return RunReport{seconds * graph.shares[0], seconds * graph.shares[1], seconds * graph.shares[2]};
}

absl::StatusOr<RunReport> CudaLane::CopyAndCompute(Work& work, bool may_replay) {
  ABSL_RETURN_IF_ERROR(Pass(kStart));
  ABSL_RETURN_IF_ERROR(Upload(work.executable, work.placement));
  ABSL_RETURN_IF_ERROR(Pass(kUploaded));
  ABSL_RETURN_IF_ERROR(Compute(work, may_replay));
  ABSL_RETURN_IF_ERROR(Pass(kComputed));
  ABSL_RETURN_IF_ERROR(Download(work));

  RunReport report;
  const std::array phases = {&report.copy_in_seconds, &report.compute_seconds,
                             &report.copy_out_seconds};
  for (size_t i = 0; i < phases.size(); ++i) {
    float milliseconds = 0;
    ABSL_RETURN_IF_ERROR(CudaStatus(
        cudaEventElapsedTime(&milliseconds, milestones_[i].get(), milestones_[i + 1].get()),
        "reading a timer"));
    *phases[i] = milliseconds / 1e3;
  }
  return report;
}

absl::Status CudaLane::Compute(Work& work, bool may_replay) {
  const nvtx3::scoped_range range("compute");
  const CudaExecutable& executable = work.executable;
  ABSL_RETURN_IF_ERROR(Launcher(streams_, executable, work.placement).ClearChecks());
  auto announce = [&](size_t step) { return Announce(work, executable.step_seconds()[step]); };
  auto confines = [&](size_t step) {
    return IsInTheWay(executable) && executable.step_seconds()[step] > kLongLaunchSeconds &&
           executable.CanBeConfined(step) && gpu_.reserve.wanted();
  };
  for (int64_t round = 0; round < work.bindings.repeat; ++round) {
    const std::shared_ptr<const Graph> graph =
        may_replay
            ? graphs_.ForRun(executable, work.bindings, work.placement, /*with_copies=*/false)
            : nullptr;
    if (!graph) {
      ABSL_RETURN_IF_ERROR(
          Launcher(streams_, executable, work.placement).EnqueueAll(announce, confines));
      continue;
    }
    ABSL_RETURN_IF_ERROR(Announce(work, executable.seconds()));
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaGraphLaunch(graph->runnable.get(), stream()), "replaying the program"));
    if (work.replayed.empty() || work.replayed.back() != graph) work.replayed.push_back(graph);
  }
  return absl::OkStatus();
}

absl::Status CudaLane::Announce(Work& work, double seconds) {
  if (work.enqueued_seconds > kSliceSeconds) {
    ABSL_RETURN_IF_ERROR(Sleep());
    work.enqueued_seconds = 0;
  }
  return work.checkpoint(work.enqueued_seconds += seconds);
}

absl::Status CudaLane::Pass(Milestone milestone) {
  return CudaStatus(cudaEventRecord(milestones_[milestone].get(), stream()), "recording an event");
}

absl::Status CudaLane::Sleep() {
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaEventRecord(sleep_event_.get(), stream()), "recording an event"));
  return CudaStatus(cudaEventSynchronize(sleep_event_.get()), "running the program");
}

absl::Status CudaLane::Upload(const CudaExecutable& executable, const Placement& placement) {
  const nvtx3::scoped_range range("copy_in");
  absl::Status status;
  for (const int slot : executable.transfers()) {
    const bool may_pad = !executable.plan().slots[slot].resident();
    placement.ForEachUploadedPiece(slot, [&](int64_t offset, std::string_view piece) {
      if (status.ok())
        status = streams_.staging.Upload(placement.Address(slot) + offset, piece, may_pad);
    });
  }
  return status.ok() ? streams_.staging.Flush() : status;
}

absl::Status CudaLane::Enqueue(const CudaExecutable& executable, const Placement& placement,
                               bool confined) {
  Launcher launcher(streams_, executable, placement);
  ABSL_RETURN_IF_ERROR(launcher.ClearChecks());
  return launcher.EnqueueAll(
      [](size_t) { return absl::OkStatus(); },
      [&](size_t step) { return confined && executable.CanBeConfined(step); });
}

absl::Status CudaLane::Download(Work& work) {
  const nvtx3::scoped_range range("wait and copy_out");
  absl::InlinedVector<Staging::Download, 4> downloads;
  for (const int index : work.executable.transfers()) {
    const Slot& slot = work.executable.plan().slots[index];
    if (!slot.returned()) continue;
    downloads.push_back(
        {work.placement.Address(index), slot.bytes, &work.bindings.results[slot.result]});
  }
  bool sleep = work.enqueued_seconds > kSleepSeconds;
  return streams_.staging.Finish(downloads, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Pass(kDownloaded));
    if (std::exchange(sleep, false)) return Sleep();
    return CudaStatus(cudaEventSynchronize(milestones_[kDownloaded].get()), "running the program");
  });
}

}  // namespace gemmd::server
