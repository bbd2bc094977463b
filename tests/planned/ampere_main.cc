// A server that runs Ampere's plans, on the CPU or on whichever GPU it finds.
#include "server/backend/cuda/cuda_backend.h"
#include "server/server.h"
#include "tests/planned/planned_backend.h"

int main(int argc, char** argv) {
  namespace server = gemmd::server;
  return server::ServerMain(argc, argv, [](const server::Config& config) {
    return config.backend == "cuda"
               ? server::NewCudaBackend(config.device, server::kAmpere.capability)
               : NewPlannedBackend(server::kAmpere);
  });
}
