// A server that plans as if for a Hopper GPU and runs the plans on the CPU. The conformance suite
// against it checks every repacking, padding and decoding step on a host without a GPU.
#include "server/backend/cpu/cpu_backend.h"
#include "server/server.h"
#include "tests/planned/leftovers.h"
#include "tests/planned/picky_oracle.h"
#include "tests/support/wrapped_backend.h"

namespace gemmd::server {
namespace {

absl::Status PlanForHopper(Dataflow& flow, Interrupt interrupt) {
  PickyOracle oracle;
  ABSL_RETURN_IF_ERROR(Plan(flow, kHopper, oracle, interrupt).status());
  AddLeftovers('\xFF', flow);  // NaN in most types.
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const Config&) {
  return std::make_unique<WrappedBackend>(NewCpuBackend(), PlanForHopper);
}

}  // namespace
}  // namespace gemmd::server

int main(int argc, char** argv) {
  return gemmd::server::ServerMain(argc, argv, gemmd::server::MakeBackend);
}
