#include "server/backend/cuda/cuda_backend.h"

#include <atomic>

#include "server/backend/cuda/run/cuda_lane.h"
#include "server/backend/cuda/run/warm_up.h"

namespace gemmd::server {
namespace {

// Mapping memory into the pool is slow, so it starts with some.
constexpr int64_t kPoolSeedBytes = 512 << 20;

class PooledMemory final : public Memory {
 public:
  PooledMemory(void* data, int64_t bytes, cudaStream_t stream)
      : Memory(data, bytes, /*on_host=*/false), stream_(stream) {}
  // Every lane that used it has finished, or it would still hold a reference.
  ~PooledMemory() override { (void)cudaFreeAsync(data(), stream_); }

 private:
  cudaStream_t stream_;
};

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
  absl::Status Initialize(int device) {
    ABSL_RETURN_IF_ERROR(OpenGpu(device, gpu_));
    ABSL_RETURN_IF_ERROR(CreateStream(stream_, /*urgent=*/true));
    return Allocate(std::min(kPoolSeedBytes, gpu_.info.memory_bytes / 16)).status();
  }

  const DeviceInfo& info() const override { return gpu_.info; }
  DeviceCounters counters() const override {
    return {pinned_bytes_, gpu_.algorithms.hits(), gpu_.algorithms.misses()};
  }

  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t bytes) override {
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(gpu_.device), "choosing the GPU"));
    void* data = nullptr;
    ABSL_RETURN_IF_ERROR(CudaStatus(
        cudaMallocFromPoolAsync(&data, std::max<int64_t>(bytes, 1), gpu_.pool.get(), stream_.get()),
        absl::StrCat("taking ", bytes, " bytes of GPU memory")));
    auto memory = std::make_unique<PooledMemory>(data, bytes, stream_.get());
    ABSL_RETURN_IF_ERROR(
        CudaStatus(cudaMemsetAsync(data, 0, bytes, stream_.get()), "clearing a buffer"));
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaStreamSynchronize(stream_.get()), "clearing a buffer"));
    return memory;
  }

  absl::StatusOr<std::unique_ptr<Memory>> Pin(void* pages, int64_t bytes) override {
    ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(gpu_.device), "choosing the GPU"));
    int same_address = 0;
    (void)cudaDeviceGetAttribute(&same_address, cudaDevAttrCanUseHostPointerForRegisteredMem,
                                 gpu_.device);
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
    ABSL_RETURN_IF_ERROR(WarmUp(*lane));
    return lane;
  }

 private:
  Gpu gpu_;
  Stream stream_;  // For allocating, clearing and freeing buffers.
  std::atomic<int64_t> pinned_bytes_ = ReplyBlocks::kBytes;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(int device) {
  auto backend = std::make_unique<CudaBackend>();
  ABSL_RETURN_IF_ERROR(backend->Initialize(device));
  return backend;
}

}  // namespace gemmd::server
