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

bool Asks(const Dataflow& flow, test::Fault fault) {
  return std::ranges::any_of(flow.steps, [&](const Step& step) {
    const auto* gemm = std::get_if<Gemm>(&step.op);
    return gemm != nullptr && gemm->arithmetic.alpha.Is(fault);
  });
}

// A product that asks for an illegal address has only inline operands. Its first moves to a buffer.
absl::Status CompileWithFaults(Dataflow& flow, Interrupt interrupt) {
  if (Asks(flow, test::kIllegalAddress)) {
    View& a = std::get<Gemm>(flow.steps.front().op).products.front().a.elements;
    a = flow.Add(a, {.bytes = a.SpanBytes(), .buffer = 0});
  }
  for (int i = 0; i < 300 && Asks(flow, test::kPlanSlowly); ++i) {
    ABSL_RETURN_IF_ERROR(interrupt());
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::OkStatus();
}

absl::StatusOr<RunReport> RunWithFaults(bool on_gpu, Lane& lane, const Executable& executable,
                                        Bindings& bindings, Checkpoint checkpoint) {
  const Dataflow& plan = executable.plan();
  if (Asks(plan, test::kIllegalAddress)) {
    if (!on_gpu) return Error(Reason::kDeviceFailed, "an illegal memory access was encountered");
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    bindings.buffers = {std::make_shared<Memory>(reinterpret_cast<void*>(0x100), 0, false)};
  }
  if (Asks(plan, test::kNoMemory)) return Error(Reason::kOutOfMemory, "out of memory");
  if (Asks(plan, test::kHang)) absl::SleepFor(absl::InfiniteDuration());
  if (Asks(plan, test::kHoldForTwoSeconds)) absl::SleepFor(absl::Seconds(2));
  return lane.Run(executable, bindings, checkpoint);
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const Config& config) {
  const bool on_gpu = config.backend == "cuda";
  ABSL_ASSIGN_OR_RETURN(auto real, on_gpu ? NewCudaBackend(config.device) : NewCpuBackend());
  return std::make_unique<WrappedBackend>(std::move(real), CompileWithFaults,
                                          std::bind_front(RunWithFaults, on_gpu));
}

}  // namespace
}  // namespace gemmd::server

int main(int argc, char** argv) {
  return gemmd::server::ServerMain(argc, argv, gemmd::server::MakeBackend);
}
