// A backend that plans as if for a GPU and runs the plans on the CPU. The conformance suite against
// it checks every repacking, padding and decoding step on a host without a GPU.
#pragma once

#include <memory>

#include "server/backend/cpu/cpu_backend.h"
#include "tests/planned/leftovers.h"
#include "tests/planned/picky_oracle.h"
#include "tests/support/wrapped_backend.h"

namespace gemmd::server {

inline std::unique_ptr<Backend> NewPlannedBackend(const GpuTraits& gpu) {
  return std::make_unique<WrappedBackend>(
      NewCpuBackend(), [gpu](Dataflow& flow, Interrupt interrupt) -> absl::Status {
        PickyOracle oracle;
        ABSL_RETURN_IF_ERROR(Plan(flow, gpu, oracle, interrupt).status());
        AddLeftovers('\xFF', flow);  // NaN in most types.
        return absl::OkStatus();
      });
}

}  // namespace gemmd::server
