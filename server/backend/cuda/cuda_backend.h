// The backend for NVIDIA GPUs of compute capability 8.0 and up.
#pragma once

#include <memory>
#include <optional>

#include <absl/status/statusor.h>

#include "server/backend/backend.h"

namespace gemmd::server {

// NOT_FOUND if the host has no driver or no GPU at all. Call it before any thread starts: it sets
// environment variables that CUDA and cuBLAS read. Tests give a `capability`, such as 80, to run
// the plans of an older GPU.
absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(int device,
                                                        std::optional<int> capability = {});

}  // namespace gemmd::server
