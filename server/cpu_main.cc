// gemmd-cpu: the server without CUDA code, which takes half as long to build.
#include "server/backend/cpu/cpu_backend.h"
#include "server/server.h"

namespace gemmd::server {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const Config& config) {
  if (config.backend != "cuda") return NewCpuBackend();
  return absl::NotFoundError("gemmd-cpu has no CUDA backend; run `make build TARGETS=gemmd`");
}

}  // namespace
}  // namespace gemmd::server

int main(int argc, char** argv) {
  return gemmd::server::ServerMain(argc, argv, gemmd::server::MakeBackend);
}
