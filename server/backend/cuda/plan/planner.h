// Turns a program's ops into launches. A pure function of the program and the kind of GPU.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

#include "server/backend/cuda/plan/library_defects.h"
#include "server/base/interrupt.h"
#include "server/program/dataflow.h"

namespace gemmd::server {

struct GpuTraits {
  int capability = 0;  // 90 for compute capability 9.0.
  int multiprocessors = 0;
  LibraryDefects defects;  // Of the cuBLAS that is loaded, on this GPU.
};

// What runs one step.
struct Launch {
  enum class Kernel : uint8_t {
    kOurs,           // The op's own kernel; for a Gemm or GroupedGemm, the general one.
    kCopy,           // A Convert of plain bytes, for the copy engine.
    kCublasLt,       // A Gemm of one product.
    kCublasBatched,  // A Gemm whose products are the members of `shape`.
    kTiny,           // A Gemm of one product, or of several that differ only in their places.
    kMixed,          // A Gemm of any number of products, or a GroupedGemm.
    kFewRows,        // A Gemm of one product.
    kSplit,          // A Gemm of one product.
    kGrouped,        // A GroupedGemm.
    kWeights,        // A Gemm of one product, or a GroupedGemm.
    kSearch,         // A Search.
  };

  // For kCopy.
  enum class Order : uint8_t {
    kInTurn,
    // It waits for no step after the first such copy, until a kAfterAll. Later steps wait for it.
    kAhead,
    kAside,     // Later steps may run beside it. They leave its bytes alone until a kAfterAll.
    kAfterAll,  // It waits for the copies that run aside.
  };

  Kernel kernel = Kernel::kOurs;
  LtShape shape;
  LtAlgorithm algorithm = {};
  bool tunable = false;         // Whether another of cuBLASLt's algorithms may stand in.
  int64_t workspace_bytes = 0;  // Beyond the table of a list.
  Order order = Order::kInTurn;
};

// Rewrites the steps so that each is one launch, adding the slots that they need, and returns a
// Launch for each. The result is still a program that any backend could run, with the same meaning.
absl::StatusOr<std::vector<Launch>> Plan(Dataflow& flow, const GpuTraits& gpu, LtOracle& oracle,
                                         Interrupt interrupt = NeverInterrupt);

// What statistics and metrics call the launch.
std::string_view FamilyOf(const Op& op, const Launch& launch);

// How long a launch of the general product takes at least, which can be far longer than its work
// suggests. 0 for any other launch.
double LeastSecondsOf(const Op& op, const Launch& launch);

}  // namespace gemmd::server
