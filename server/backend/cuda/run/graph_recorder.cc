#include "server/backend/cuda/run/graph_recorder.h"

#include <algorithm>
#include <limits>

#include <absl/hash/hash.h>

#include "gemmd/kernels/matrix_ops.h"
#include "server/base/key_writer.h"

namespace gemmd::server {
namespace {

constexpr size_t kMostSightings = 4096;
// What the driver keeps for a graph and for each of its nodes, on the host and the device together.
constexpr int64_t kGraphBytes = 16 << 10;
constexpr int64_t kNodeBytes = 8 << 10;
// A graph that the tuner would end sooner is not worth recording.
constexpr int64_t kLeastLifetime = 32;

// A kernel follows a kernel several microseconds sooner than the copy engine can take its turn.
absl::Status EnqueueCopy(std::byte* to, std::byte* from, int64_t bytes, cudaStream_t stream) {
  if (bytes == 0) return absl::OkStatus();
  const Layout row = Layout::RowMajor(DataType::kU8, 1, bytes);
  return CudaStatus(kernels::Launch(ops::Convert<Tensor>{{{row, from}}, {row, to}}, stream),
                    "copying operands or results");
}

}  // namespace

std::shared_ptr<const Graph> GraphRecorder::ForRun(const CudaExecutable& executable,
                                                   const Bindings& bindings,
                                                   const Placement& placement, bool with_copies) {
  key_.clear();
  AppendToKey(key_, executable.id(), this, with_copies, placement.scratch());
  for (const auto& buffer : bindings.buffers) AppendToKey(key_, buffer->data());

  LruCache<Graph>& graphs = gpu_.graphs.Of(bindings.tenant);
  if (const std::shared_ptr<Graph> graph = graphs.Find(key_)) {
    if (graph->replays++ < graph->lifetime) return graph;
    TellTuner(executable, graph->replays);
    graphs.Erase(key_);
  }

  if (sightings_.size() == kMostSightings) sightings_.clear();
  Sighting& sighting = sightings_[absl::HashOf(key_)];
  if (sighting.runs++ < kRunsBeforeRecording) return nullptr;
  sighting.runs = 0;
  auto graph = std::make_shared<Graph>();
  graph->lifetime = LifetimeOf(executable);
  if (graph->lifetime < kLeastLifetime) return nullptr;
  const auto [in, compute, out] = sighting.times;
  const double sum = in + compute + out;
  graph->shares =
      sum > 0 ? std::array{in / sum, compute / sum, out / sum} : std::array{0.0, 1.0, 0.0};

  // What cannot be recorded or kept runs launch by launch, which meets any real fault too.
  const absl::StatusOr<int64_t> bytes = Record(executable, placement, with_copies, *graph);
  if (bytes.ok() && graphs.Insert(key_, graph, *bytes)) return graph;
  sighting.runs = std::numeric_limits<int>::min();
  return nullptr;
}

void GraphRecorder::NoteTimes(const RunReport& report) {
  const auto sighting = sightings_.find(absl::HashOf(key_));
  if (sighting != sightings_.end()) sighting->second.times = report;
}

// A graph keeps the algorithms that it was recorded with.
int64_t GraphRecorder::LifetimeOf(const CudaExecutable& executable) {
  int64_t replays = AlgorithmTuner::kForEver;
  for (const Launch& launch : executable.launches()) {
    if (launch.tunable)
      replays = std::min(replays, gpu_.tuner.Peek(launch.shape, launch.algorithm).uses_left);
  }
  return replays;
}

void GraphRecorder::TellTuner(const CudaExecutable& executable, int64_t replays) {
  for (const Launch& launch : executable.launches()) {
    if (launch.tunable) gpu_.tuner.CountUses(launch.shape, replays);
  }
}

absl::StatusOr<int64_t> GraphRecorder::Record(const CudaExecutable& executable,
                                              const Placement& placement, bool with_copies,
                                              Graph& graph) {
  Launcher::Recording recording;
  if (executable.table_bytes() > 0) {
    ABSL_ASSIGN_OR_RETURN(graph.tables, gpu_.pool.Allocate(executable.table_bytes()));
    recording.tables_on_device = graph.tables->data();
  }
  cudaStream_t stream = streams_.main.get();
  std::byte* const mirror = streams_.staging.block();
  const int64_t uploads = with_copies ? executable.arena().uploads_end() : 0;
  const int64_t results = with_copies ? executable.arena().results_end() - uploads : 0;
  size_t nodes = 0;
  ABSL_ASSIGN_OR_RETURN(
      graph.runnable, Capture(stream, &nodes, [&]() -> absl::Status {
        ABSL_RETURN_IF_ERROR(EnqueueCopy(placement.scratch(), mirror, uploads, stream));
        Launcher launcher(streams_, executable, placement, &recording);
        // A graph without the copies may be one round of many.
        if (with_copies) {
          ABSL_RETURN_IF_ERROR(launcher.ClearChecks());
        }
        ABSL_RETURN_IF_ERROR(launcher.EnqueueAll([](size_t) { return absl::OkStatus(); }));
        return EnqueueCopy(mirror + uploads, placement.scratch() + uploads, results, stream);
      }));
  if (!recording.tables.empty()) {
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaMemcpyAsync(recording.tables_on_device, recording.tables.data(),
                                   recording.tables.size(), cudaMemcpyHostToDevice, stream),
                   "copying a graph's tables"));
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaStreamSynchronize(stream), "copying a graph's tables"));
  }
  return kGraphBytes + kNodeBytes * static_cast<int64_t>(nodes) + executable.table_bytes();
}

}  // namespace gemmd::server
