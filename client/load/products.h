// Callers that send a workload to gemmd and check what comes back.
#pragma once

#include <cstdint>

#include "client/load/engine.h"
#include "client/load/workload.h"
#include "gemmd/options.h"

namespace gemmd::load {

// Which matrices stay on the server.
enum class Residence : uint8_t {
  kNone,
  kWeights,  // B.
  kAll,      // A, B and D. Only the last result in each of a few buffers is checked.
};

// Clients, each with connections of its own, that share one copy of what is resident.
class ProductLoad {
 public:
  // Connects and uploads. `workload` must outlive this object. Throws Error.
  ProductLoad(const Workload& workload, Residence residence, int clients,
              const ClientOptions& client_options, const CallOptions& call_options = {});

  Measurement Run(const Plan& plan) const;

  // The results that Run has left on the server and that are wrong. Throws Error.
  int64_t CountWrongResidentResults() const;

 private:
  Callers callers_;
};

}  // namespace gemmd::load
