// gemmd: the server with both backends.
#include <absl/log/log.h>

#include "server/backend/cpu/cpu_backend.h"
#include "server/backend/cuda/cuda_backend.h"
#include "server/server.h"

namespace gemmd::server {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const Config& config) {
  if (config.backend == "cpu") return NewCpuBackend();
  absl::StatusOr<std::unique_ptr<Backend>> cuda = NewCudaBackend(config.device);
  if (config.backend == "cuda" || !absl::IsNotFound(cuda.status())) return cuda;
  LOG(WARNING) << "RUNNING ON THE CPU, WHICH IS SLOW: " << cuda.status().message()
               << ". Use --backend=cuda to fail instead.";
  return NewCpuBackend();
}

}  // namespace
}  // namespace gemmd::server

int main(int argc, char** argv) {
  return gemmd::server::ServerMain(argc, argv, gemmd::server::MakeBackend);
}
