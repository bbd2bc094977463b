// A server that runs Hopper's plans on the CPU.
#include "server/server.h"
#include "tests/planned/planned_backend.h"

int main(int argc, char** argv) {
  using namespace gemmd::server;
  return ServerMain(argc, argv, [](const Config&) { return NewPlannedBackend(kHopper); });
}
