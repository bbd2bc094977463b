#include "server/backend/cuda/cuda_backend.h"

#include <atomic>

#include "server/backend/cuda/run/cuda_lane.h"
#include "server/backend/cuda/run/warm_up.h"

namespace gemmd::server {
namespace {

class PinnedPages final : public Memory {
 public:
  PinnedPages(void* pages, int64_t bytes, std::atomic<int64_t>& pinned)
      : Memory(pages, bytes, /*on_host=*/true), pinned_(pinned) {
    pinned_ += bytes;
  }
  ~PinnedPages() override {
    (void)cudaHostUnregister(data());
    pinned_ -= bytes();
  }

 private:
  std::atomic<int64_t>& pinned_;
};

class CudaBackend final : public Backend {
 public:
  absl::Status Initialize(int device, std::optional<int> capability) {
    ABSL_RETURN_IF_ERROR(OpenGpu(device, gpu_));
    if (capability) {  // The library's defects stay those of the real GPU.
      gpu_.traits.capability = *capability;
      gpu_.info.compute_capability = absl::StrCat(*capability / 10, ".", *capability % 10);
    }
    return absl::OkStatus();
  }

  void SetLimits(const Limits& limits) override {
    gpu_.graphs.SetLimits(limits.max_tenant_graphs, limits.max_tenant_graph_bytes);
  }

  const DeviceInfo& info() const override { return gpu_.info; }
  DeviceCounters counters() const override {
    const CacheUsage algorithms = gpu_.library.usage();
    return {pinned_bytes_, algorithms.hits, algorithms.misses, gpu_.graphs.usage(),
            gpu_.pool.bytes()};
  }

  absl::StatusOr<std::shared_ptr<const Executable>> Compile(Dataflow flow,
                                                            Interrupt interrupt) override {
    return CudaExecutable::Compile(std::move(flow), gpu_.traits, gpu_.info.speeds, gpu_.library,
                                   interrupt);
  }

  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes) override {
    return gpu_.pool.Allocate(bytes);
  }
  void ReleaseIdleMemory() override { gpu_.pool.ReleaseIdle(); }

  absl::StatusOr<std::unique_ptr<Memory>> Pin(void* pages, int64_t bytes) override {
    int same_address = 0;
    (void)cudaDeviceGetAttribute(&same_address, cudaDevAttrCanUseHostPointerForRegisteredMem, 0);
    if (same_address == 0)
      return Error(Reason::kFeatureDisabled,
                   "this GPU cannot reach host memory at its own addresses");
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaHostRegister(pages, bytes, cudaHostRegisterMapped),
                                    "pinning shared memory"));
    return std::make_unique<PinnedPages>(pages, bytes, pinned_bytes_);
  }

  absl::StatusOr<std::unique_ptr<Lane>> NewLane(bool urgent) override {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, CudaLane::Create(gpu_, urgent));
    pinned_bytes_ += Staging::kBytes;
    ABSL_RETURN_IF_ERROR(WarmUp(*this, *lane));
    return lane;
  }

 private:
  Gpu gpu_;
  std::atomic<int64_t> pinned_bytes_ = ReplyBlocks::kBytes;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(int device, std::optional<int> capability) {
  auto backend = std::make_unique<CudaBackend>();
  ABSL_RETURN_IF_ERROR(backend->Initialize(device, capability));
  return backend;
}

}  // namespace gemmd::server
