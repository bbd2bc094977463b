// A server whose device fails on request, as faults.h says.
#include <algorithm>

#include <absl/time/clock.h>

#include "server/backend/cpu/cpu_backend.h"
#include "server/backend/cuda/cuda_backend.h"
#include "server/base/errors.h"
#include "server/server.h"
#include "tests/faulty/faults.h"
#include "tests/support/wrapped_backend.h"

namespace gemmd::server {
namespace {

bool Asks(const Program& program, test::Fault fault) {
  return std::ranges::any_of(program.steps, [&](const Step& step) {
    const auto* gemm = std::get_if<Gemm>(&step.op);
    return gemm != nullptr && gemm->arithmetic.alpha.Is(fault);
  });
}

// Moves the first operand to an address where nothing is mapped.
void Misplace(Program& program) {
  View& a = std::get<Gemm>(program.steps.front().op).products.front().a.elements;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto nowhere = std::make_shared<Memory>(reinterpret_cast<void*>(0x100), a.SpanBytes(), false);
  a = program.Add(a, {.bytes = a.SpanBytes(), .memory = std::move(nowhere)});
}

absl::StatusOr<RunReport> RunWithFaults(bool on_gpu, Lane& lane, Program& program,
                                        Checkpoint checkpoint) {
  if (Asks(program, test::kIllegalAddress)) {
    if (!on_gpu) return Error(Reason::kDeviceFailed, "an illegal memory access was encountered");
    Misplace(program);
  }
  if (Asks(program, test::kNoMemory)) return Error(Reason::kOutOfMemory, "out of memory");
  if (Asks(program, test::kHang)) absl::SleepFor(absl::InfiniteDuration());
  if (Asks(program, test::kHoldForTwoSeconds)) absl::SleepFor(absl::Seconds(2));
  return lane.Run(program, checkpoint);
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const Config& config) {
  const bool on_gpu = config.backend == "cuda";
  ABSL_ASSIGN_OR_RETURN(auto real, on_gpu ? NewCudaBackend(config.device) : NewCpuBackend());
  return std::make_unique<WrappedBackend>(std::move(real), std::bind_front(RunWithFaults, on_gpu));
}

}  // namespace
}  // namespace gemmd::server

int main(int argc, char** argv) {
  return gemmd::server::ServerMain(argc, argv, gemmd::server::MakeBackend);
}
