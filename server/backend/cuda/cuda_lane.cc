#include "server/backend/cuda/cuda_lane.h"

#include <algorithm>

#include <nvtx3/nvtx3.hpp>

#include "gemmd/kernels/general_gemm.h"
#include "gemmd/kernels/matrix_ops.h"
#include "gemmd/kernels/swizzle.h"

namespace gemmd::server {
namespace {

// A program whose arena fits in this allocates nothing.
constexpr int64_t kScratchBytes = 64 << 20;
// Waking can take hundreds of microseconds on a virtual machine, so the lane spins unless it
// expects a long wait.
constexpr double kSleepSeconds = 20e-3;

std::string_view FamilyOf(const ops::ScaleGroup<View>&) { return "swizzle"; }
std::string_view FamilyOf(const ops::Convert<View>& op) {
  return op.input.quantized() ? "dequantize" : "convert";
}
std::string_view FamilyOf(const ops::Epilogue<View>&) { return "epilogue"; }
std::string_view FamilyOf(const ops::Elementwise<View>&) { return "elementwise"; }
std::string_view FamilyOf(const ops::AddRmsNorm<View>&) { return "add_rms_norm"; }
std::string_view FamilyOf(const ops::TopK<View>&) { return "top_k"; }
std::string_view FamilyOf(const ops::Amax<View>&) { return "amax"; }
std::string_view FamilyOf(const ops::Quantize<View>&) { return "quantize"; }

absl::StatusOr<std::string_view> Launched(cudaError_t result, std::string_view family) {
  ABSL_RETURN_IF_ERROR(CudaStatus(result, family));
  return family;
}

template <typename Item>
auto Bind(const std::vector<Item>& items, const Arena& arena) {
  std::vector<decltype(items[0].Map(arena))> bound;
  bound.reserve(items.size());
  for (const Item& item : items) bound.push_back(item.Map(arena));
  return bound;
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaLane>> CudaLane::Create(Gpu& gpu, bool urgent) {
  std::unique_ptr<CudaLane> lane(new CudaLane(gpu));
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(gpu.device), "choosing the GPU"));
  ABSL_RETURN_IF_ERROR(CreateStream(lane->stream_, urgent));
  ABSL_RETURN_IF_ERROR(lane->staging_.Initialize(lane->stream()));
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

int64_t CudaLane::TableBytes(const Program& program) {
  size_t entries = 0;
  for (const Step& step : program.steps) {
    if (const auto* gemm = std::get_if<Gemm>(&step.op))
      entries = std::max(entries, gemm->products.size());
    if (const auto* list = std::get_if<MoveScales>(&step.op))
      entries = std::max(entries, list->arrays.size());
  }
  return static_cast<int64_t>(entries * kernels::WorkList::kMostBytesPerEntry);
}

absl::StatusOr<RunReport> CudaLane::Run(Program& program) {
  const nvtx3::scoped_range range("batch");
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(gpu_.device), "choosing the GPU"));
  const std::vector<Launch> launches = PlanFor(program);
  Arena arena(program);
  const int64_t bytes = arena.bytes() + TableBytes(program);
  void* memory = scratch_.get();
  if (bytes > kScratchBytes) {
    ABSL_RETURN_IF_ERROR(CudaStatus(
        cudaMallocFromPoolAsync(&memory, bytes, gpu_.pool.get(), stream()),
        absl::StrCat("the program needs ", bytes, " bytes of GPU memory beside the buffers")));
  }
  arena.Place(memory);

  RunReport report;
  const absl::Status status =
      Execute(program, launches, arena, static_cast<std::byte*>(memory) + arena.bytes(), report);
  if (memory != scratch_.get()) (void)cudaFreeAsync(memory, stream());
  if (status.ok()) return report;
  (void)cudaStreamSynchronize(stream());
  staging_.Reset();
  return Error(Reason::kExecutionFailed, status.message(), "; destinations may have been written");
}

absl::Status CudaLane::Pass(Milestone milestone) {
  return CudaStatus(cudaEventRecord(milestones_[milestone].get(), stream()), "recording an event");
}

absl::Status CudaLane::Execute(Program& program, const std::vector<Launch>& launches,
                               const Arena& arena, std::byte* table, RunReport& report) {
  ABSL_RETURN_IF_ERROR(Pass(kStart));
  ABSL_RETURN_IF_ERROR(Upload(program, arena));
  ABSL_RETURN_IF_ERROR(Pass(kUploaded));
  ABSL_RETURN_IF_ERROR(Enqueue(program, launches, arena, table, report));
  ABSL_RETURN_IF_ERROR(Pass(kComputed));
  ABSL_RETURN_IF_ERROR(Download(program, arena));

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

absl::Status CudaLane::Download(Program& program, const Arena& arena) {
  const nvtx3::scoped_range range("wait and copy_out");
  std::vector<Staging::Download> downloads;
  for (int i = 0; i < std::ssize(program.slots); ++i) {
    Slot& slot = program.slots[i];
    if (slot.reply) downloads.push_back({arena.Address(i), slot.bytes, &slot.contents});
  }
  bool sleep = !program.steps.empty() && CostOf(program, gpu_.info.speeds).seconds > kSleepSeconds;
  return staging_.Finish(downloads, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Pass(kDownloaded));
    cudaEvent_t event = milestones_[kDownloaded].get();
    if (std::exchange(sleep, false)) {
      event = sleep_event_.get();
      ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventRecord(event, stream()), "recording an event"));
    }
    return CudaStatus(cudaEventSynchronize(event), "running the program");
  });
}

absl::Status CudaLane::Enqueue(const Program& program, const std::vector<Launch>& launches,
                               const Arena& arena, std::byte* table, RunReport& report) {
  const nvtx3::scoped_range range("compute");
  auto clearing = arena.clearings().begin();
  for (size_t i = 0; i == 0 || i < launches.size(); ++i) {
    for (; clearing != arena.clearings().end() && clearing->step == i; ++clearing) {
      ABSL_RETURN_IF_ERROR(
          CudaStatus(cudaMemsetAsync(arena.Address(clearing->slot), 0,
                                     program.slots[clearing->slot].bytes, stream()),
                     "clearing a result"));
    }
    if (launches.empty()) break;
    const absl::StatusOr<std::string_view> family =
        EnqueueOp(program.steps[i].op, launches[i], arena, table);
    if (!family.ok())
      return absl::InternalError(
          absl::StrCat("op ", program.steps[i].origin, " failed: ", family.status().message()));
    report.launches.push_back(*family);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string_view> CudaLane::EnqueueOp(const Op& op, const Launch& launch,
                                                     const Arena& arena, std::byte* table) {
  if (launch.kernel == Launch::Kernel::kCopy) {
    const auto copy = std::get<ops::Convert<View>>(op).Map(arena);
    return Launched(cudaMemcpyAsync(copy.output.data, copy.input.elements.data, copy.output.cols,
                                    cudaMemcpyDefault, stream()),
                    "copy");
  }
  return std::visit(
      Overloaded{[&](const Gemm& gemm) { return EnqueueGemm(gemm, launch, arena, table); },
                 [&](const MoveScales& list) { return EnqueueMoves(list, arena, table); },
                 [&](const auto& other) {
                   return Launched(kernels::Launch(other.Map(arena), stream()), FamilyOf(other));
                 }},
      op);
}

absl::Status CudaLane::UploadTable(std::byte* table, std::span<const std::byte> bytes) {
  ABSL_RETURN_IF_ERROR(staging_.Upload(
      table, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, /*may_pad=*/false));
  return staging_.Flush();
}

absl::StatusOr<std::string_view> CudaLane::EnqueueGemm(const Gemm& gemm, const Launch& launch,
                                                       const Arena& arena, std::byte* table) {
  const auto arithmetic = gemm.arithmetic.Map(arena);
  const size_t count = gemm.products.size();
  if (launch.kernel == Launch::Kernel::kCublasLt) {
    ABSL_RETURN_IF_ERROR(
        cublas_.Multiply(launch.shape, launch.algorithm, arithmetic, gemm.products[0].Map(arena)));
    return "cublaslt";
  }
  if (launch.kernel == Launch::Kernel::kCublasBatched) {
    std::vector<void*> pointers(3 * count);
    for (size_t i = 0; i < count; ++i) {
      const Product& product = gemm.products[i];
      pointers[i] = arena(product.a.elements).data;
      pointers[count + i] = arena(product.b.elements).data;
      pointers[2 * count + i] = arena(product.results.d).data;
    }
    ABSL_RETURN_IF_ERROR(UploadTable(table, std::as_bytes(std::span(pointers))));
    ABSL_RETURN_IF_ERROR(cublas_.MultiplyMany(
        launch.shape, arithmetic, reinterpret_cast<void* const*>(table), static_cast<int>(count)));
    return "cublas_batched";
  }
  if (count == 1)
    return Launched(kernels::GeneralGemm(arithmetic, gemm.products[0].Map(arena), stream()),
                    "general_gemm");
  const kernels::WorkList list = kernels::PackGeneralGemm(Bind(gemm.products, arena));
  ABSL_RETURN_IF_ERROR(UploadTable(table, list.table));
  return Launched(kernels::GeneralGemm(arithmetic, list, table, stream()), "general_gemm");
}

absl::StatusOr<std::string_view> CudaLane::EnqueueMoves(const MoveScales& list, const Arena& arena,
                                                        std::byte* table) {
  if (list.arrays.size() == 1)
    return Launched(kernels::MoveScales(list.move, list.arrays[0].Map(arena), stream()), "swizzle");
  const kernels::WorkList work = kernels::PackScaleArrays(list.move, Bind(list.arrays, arena));
  ABSL_RETURN_IF_ERROR(UploadTable(table, work.table));
  return Launched(kernels::MoveScales(list.move, work, table, stream()), "swizzle");
}

}  // namespace gemmd::server
