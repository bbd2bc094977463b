// A server that runs Hopper's plans on the CPU.
#include "server/server.h"
#include "tests/planned/planned_backend.h"

int main(int argc, char** argv) {
  namespace server = gemmd::server;
  return server::ServerMain(
      argc, argv, [](const server::Config&) { return NewPlannedBackend(server::kHopper); });
}
