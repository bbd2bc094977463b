#include "server/backend/cuda/reserve.h"

#include <chrono>

#include "kernels/device/driver.h"

namespace gemmd::server {
namespace {

// They are neighbours, so that kernels with clusters of this many blocks fit.
constexpr int kReservedMultiprocessors = 8;
constexpr int kLeastMultiprocessors = 10 * kReservedMultiprocessors;
// After an urgent run has met a long one.
constexpr std::chrono::nanoseconds kKeptFor = std::chrono::seconds(1);

int64_t SteadyNanos() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Reserve::Initialize(const GpuTraits& gpu) {
  if (gpu.capability != 90 || gpu.multiprocessors < kLeastMultiprocessors) return;
  constexpr CUdevice kDevice = 0;
  CUdevResource all = {};
  CUdevResource reserved = {};
  CUdevResource others = {};
  unsigned groups = 1;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  if (GEMMD_DRIVER_CALL(cuDeviceGetDevResource, kDevice, &all, CU_DEV_RESOURCE_TYPE_SM) ||
      GEMMD_DRIVER_CALL(cuDevSmResourceSplitByCount, &reserved, &groups, &all, &others, 0,
                        kReservedMultiprocessors) ||
      GEMMD_DRIVER_CALL(cuDevResourceGenerateDesc, &description, &others, 1) ||
      GEMMD_DRIVER_CALL(cuGreenCtxCreate, &context, description, kDevice,
                        CU_GREEN_CTX_DEFAULT_STREAM))
    return;
  others_.reset(context);
}

CUresult Reserve::Destroy(CUgreenCtx context) {
  return GEMMD_DRIVER_CALL(cuGreenCtxDestroy, context);
}

absl::Status Reserve::CreateStream(Stream& stream) const {
  return Create(stream, "creating a stream", [this](cudaStream_t* made) {
    // The driver and the runtime number their errors alike.
    return static_cast<cudaError_t>(
        GEMMD_DRIVER_CALL(cuGreenCtxStreamCreate, made, others_.get(), CU_STREAM_NON_BLOCKING, 0));
  });
}

void Reserve::NoteConflict() { wanted_until_nanos_ = SteadyNanos() + kKeptFor.count(); }

bool Reserve::wanted() const { return exists() && SteadyNanos() < wanted_until_nanos_; }

}  // namespace gemmd::server
