// A server that runs Ampere's plans, on the CPU or on whichever GPU it finds.
#include "server/backend/cuda/cuda_backend.h"
#include "server/server.h"
#include "tests/planned/planned_backend.h"

int main(int argc, char** argv) {
  using namespace gemmd::server;
  return ServerMain(argc, argv, [](const Config& config) {
    return config.backend == "cuda" ? NewCudaBackend(config.device, kAmpere.capability)
                                    : NewPlannedBackend(kAmpere);
  });
}
