#include "server/backend/cuda/memory_pool.h"

#include <algorithm>
#include <limits>

namespace gemmd::server {
namespace {

constexpr int kLooksPerRelease = 2;

class PooledMemory final : public Memory {
 public:
  PooledMemory(void* data, int64_t bytes, cudaStream_t stream, bool waits)
      : Memory(data, bytes, /*on_host=*/false), stream_(stream), waits_(waits) {}
  ~PooledMemory() override {
    (void)cudaFreeAsync(data(), stream_);
    // The pool counts memory as free only once the host has seen the stream get that far.
    if (waits_) (void)cudaStreamSynchronize(stream_);
  }

 private:
  cudaStream_t stream_;
  bool waits_;
};

absl::StatusOr<std::unique_ptr<Memory>> Take(cudaMemPool_t pool, int64_t bytes, cudaStream_t stream,
                                             bool waits) {
  void* data = nullptr;
  const cudaError_t result =
      cudaMallocFromPoolAsync(&data, std::max<int64_t>(bytes, 1), pool, stream);
  if (result == cudaSuccess) return std::make_unique<PooledMemory>(data, bytes, stream, waits);
  return CudaStatus(result, absl::StrCat("taking ", bytes, " bytes of GPU memory"));
}

}  // namespace

absl::Status MemoryPool::Initialize(int64_t spare_bytes) {
  spare_bytes_ = spare_bytes;
  int supported = 0;
  (void)cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, 0);
  if (supported == 0) {
    return absl::NotFoundError(
        "no GPU is available (this one has no CUDA memory pools; a vGPU has them only when "
        "unified memory is enabled for it)");
  }
  const cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                       .location = {cudaMemLocationTypeDevice, 0}};
  ABSL_RETURN_IF_ERROR(Create(pool_, "creating a memory pool", cudaMemPoolCreate, &properties));
  // Keep what is freed, and never make one lane wait for another in order to reuse it.
  uint64_t keep = std::numeric_limits<uint64_t>::max();
  int may_wait = 0;
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolAttrReleaseThreshold, &keep),
                 "setting up the pool"));
  ABSL_RETURN_IF_ERROR(CudaStatus(
      cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolReuseAllowInternalDependencies, &may_wait),
      "setting up the pool"));
  ABSL_RETURN_IF_ERROR(CreateStream(stream_, /*urgent=*/true));
  return Allocate(spare_bytes).status();
}

absl::StatusOr<std::unique_ptr<Memory>> MemoryPool::Allocate(int64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(auto memory, Take(pool_.get(), bytes, stream_.get(), /*waits=*/false));
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaMemsetAsync(memory->data(), 0, bytes, stream_.get()), "clearing a buffer"));
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaStreamSynchronize(stream_.get()), "clearing a buffer"));
  return memory;
}

absl::StatusOr<std::unique_ptr<Memory>> MemoryPool::Borrow(int64_t bytes, cudaStream_t stream) {
  return Take(pool_.get(), bytes, stream, /*waits=*/true);
}

uint64_t MemoryPool::Attribute(cudaMemPoolAttr attribute) const {
  uint64_t value = 0;
  (void)cudaMemPoolGetAttribute(pool_.get(), attribute, &value);
  return value;
}

void MemoryPool::ReleaseIdle() {
  if (++looks_ % kLooksPerRelease != 0) return;
  const uint64_t wanted =
      std::max(Attribute(cudaMemPoolAttrUsedMemHigh), Attribute(cudaMemPoolAttrUsedMemCurrent)) +
      spare_bytes_;
  uint64_t zero = 0;
  (void)cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolAttrUsedMemHigh, &zero);
  if (Attribute(cudaMemPoolAttrReservedMemCurrent) <= wanted) return;
  (void)cudaStreamSynchronize(stream_.get());
  (void)cudaMemPoolTrimTo(pool_.get(), wanted);
}

}  // namespace gemmd::server
