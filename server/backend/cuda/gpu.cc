#include "server/backend/cuda/gpu.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>

namespace gemmd::server {

// In lt_import.cc. It must succeed before any call of cuBLASLt.
absl::Status LoadCublas();

namespace {

constexpr int kLeastCapability = 80;
constexpr int64_t kSpareBytes = 512 << 20;

// Rates that an H100 sustains, scaled by the number of multiprocessors.
Speeds EstimateSpeeds(const GpuTraits& traits) {
  const double share = traits.multiprocessors / 132.0;
  const double tensor_share = traits.capability >= 90 ? share : share / 2.5;
  const bool full_f64 = traits.capability % 10 == 0 && traits.capability <= 100;
  return {.narrow_flops = 700e12 * tensor_share,
          .f32_flops = 50e12 * share,
          .f64_flops = (full_f64 ? 50e12 : 1e12) * tensor_share,
          .integer_flops = 5e12 * share,
          .memory_bytes = 2.5e12 * tensor_share,
          .link_bytes = 10e9};
}

absl::Status NoSuchDevice(int device) {
  return absl::InvalidArgumentError(
      absl::StrCat("--device is ", device, ", but this host has no GPU with that number"));
}

// `device` counts among the GPUs that the process could see so far.
absl::Status ShowOnly(int device) {
  constexpr char kVariable[] = "CUDA_VISIBLE_DEVICES";
  std::string chosen = absl::StrCat(device);
  if (const char* visible = std::getenv(kVariable)) {
    const std::vector<std::string> names = absl::StrSplit(visible, ',');
    if (device >= std::ssize(names)) return NoSuchDevice(device);
    chosen = names[device];
  }
  setenv(kVariable, chosen.c_str(), /*overwrite=*/1);
  return absl::OkStatus();
}

}  // namespace

absl::Status OpenGpu(int device, Gpu& gpu) {
  // Only a request decides its precision.
  for (const char* name : {"NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION",
                           "CUBLAS_EMULATE_DOUBLE_PRECISION"})
    unsetenv(name);

  ABSL_RETURN_IF_ERROR(ShowOnly(device));
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count)) {
    if (error == cudaErrorNoDevice && device > 0) return NoSuchDevice(device);
    return absl::NotFoundError(
        absl::StrCat("no GPU is available (", cudaGetErrorString(error), ")"));
  }

  if (const absl::Status loaded = LoadCublas(); !loaded.ok()) {
    return absl::NotFoundError(
        absl::StrCat("no GPU is available (cuBLAS cannot be loaded: ", loaded.message(),
                     "; install gemmd-server[cuda], or put its folder in LD_LIBRARY_PATH)"));
  }

  cudaDeviceProp properties = {};
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(0), "opening the GPU"));
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cudaGetDeviceProperties(&properties, 0), "reading the GPU's properties"));
  const int capability = 10 * properties.major + properties.minor;
  const auto cublas = static_cast<int>(cublasLtGetVersion());
  gpu.traits = {capability, properties.multiProcessorCount, DefectsOf(capability, cublas)};
  const auto bytes = static_cast<int64_t>(properties.totalGlobalMem);
  gpu.info = {.backend = "cuda",
              .name = properties.name,
              .compute_capability = absl::StrCat(properties.major, ".", properties.minor),
              .blas_library = absl::StrCat("cuBLAS ", cublas / 10000, ".", cublas / 100 % 100, ".",
                                           cublas % 100),
              .memory_bytes = bytes,
              .buffer_bytes = bytes / 10 * 9,
              .speeds = EstimateSpeeds(gpu.traits)};
  if (gpu.traits.capability < kLeastCapability) {
    return absl::NotFoundError(absl::StrCat("no GPU is available (", gpu.info.name,
                                            " has compute capability ", gpu.info.compute_capability,
                                            ", and 8.0 is needed)"));
  }
  ABSL_ASSIGN_OR_RETURN(gpu.reply_blocks, ReplyBlocks::Create());
  ABSL_RETURN_IF_ERROR(gpu.pool.Initialize(std::min(kSpareBytes, bytes / 16)));
  gpu.reserve.Initialize(gpu.traits);
  return gpu.library.Initialize(gpu.traits.defects);
}

}  // namespace gemmd::server
