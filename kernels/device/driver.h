// Calls into the CUDA driver. They go through the runtime, so that a program that makes them still
// loads on a host with no driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

// Calls the driver's `function`, which must have had one form since CUDA 13.0, and gives its
// result.
#define GEMMD_DRIVER_CALL(function, ...)                                                 \
  [&] {                                                                                  \
    static const auto entry =                                                            \
        reinterpret_cast<decltype(&function)>(::gemmd::kernels::DriverEntry(#function)); \
    return entry != nullptr ? entry(__VA_ARGS__) : CUDA_ERROR_NOT_SUPPORTED;             \
  }()

namespace gemmd::kernels {

inline void* DriverEntry(const char* name) {
  void* entry = nullptr;
  (void)cudaGetDriverEntryPointByVersion(name, &entry, 13000, cudaEnableDefault);
  return entry;
}

}  // namespace gemmd::kernels
