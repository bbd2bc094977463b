// Turns a program's ops into launches. A pure function of the program and the kind of GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "server/backend/cuda/plan/lt_shape.h"
#include "server/program/program.h"

namespace gemmd::server {

struct GpuTraits {
  int capability = 0;  // 90 for compute capability 9.0.
  int multiprocessors = 0;
};

// What runs one step.
struct Launch {
  enum class Kernel : uint8_t {
    kOurs,           // The op's own kernel; for a Gemm, the general one.
    kCopy,           // A Convert of plain bytes, for the copy engine.
    kCublasLt,       // A Gemm of one product.
    kCublasBatched,  // A Gemm whose products all have `shape`.
  };

  Kernel kernel = Kernel::kOurs;
  LtShape shape;
  LtAlgorithm algorithm = {};
};

// Rewrites the steps so that each is one launch, adding the slots that they need, and returns a
// Launch for each. The result is still a program that any backend could run, with the same meaning.
std::vector<Launch> Plan(Program& program, const GpuTraits& gpu, LtOracle& oracle);

}  // namespace gemmd::server
