// Runs programs as the server's lanes do, through the planner, but without the server around them.
#pragma once

#include <future>
#include <memory>
#include <vector>

#include "bench/cuda_support.h"
#include "server/backend/cuda/run/cuda_lane.h"

namespace gemmd::bench {

using server::Operand;
using server::View;

// A program on random resident data. Failures throw std::runtime_error.
class Workbench {
 public:
  Workbench();

  cudaStream_t stream() const { return lane_.stream(); }

  // A matrix of random values.
  View Random(const Layout& layout);
  // Several, each aligned as a buffer is.
  std::vector<View> Random(const Layout& layout, int count);
  // `values` in a recipe, with the scales that Quantize would give it.
  Operand Quantized(const View& values, Recipe recipe, bool columnwise, bool swizzled);
  // The ops that would make it. The last is a Quantize.
  std::vector<server::Op> Quantizing(const View& values, Recipe recipe, bool columnwise,
                                     bool swizzled);
  // A column of I64.
  View Integers(const std::vector<int64_t>& values);
  // A matrix that exists only while a plan runs.
  View Temporary(const Layout& layout);
  Tensor TensorOf(const View& view) const;

  // Plans ops as one program, and returns its number for Enqueue.
  int Plan(std::vector<server::Op> ops);
  void Enqueue(int plan);
  // The kernel families of a plan.
  std::string Kernels(int plan) const;

  // Checks some elements of D against a sum in double precision, relative to the size of its terms,
  // within what its types allow. Returns their relative error in the Frobenius norm.
  double CheckProduct(const server::Product& product, Activation activation = Activation::kNone);
  // Runs ops on the CPU backend, on copies of all matrices, and compares the results, which the GPU
  // has made already. They have no temporaries, and are not in place.
  // The CPU takes seconds, so that goes on in another thread.
  std::future<void> CheckAgainstCpu(const std::vector<server::Op>& ops);
  // Overwrites a result, so that a check sees only what was written later.
  void Poison(const View& view) const;
  // A slice's values, decoded, row by row.
  std::vector<double> Values(const Operand& operand);

 private:
  struct Planned {
    std::shared_ptr<const server::CudaExecutable> executable;
    server::Bindings bindings;
    DeviceMemory memory;

    server::Placement placement() const { return {*executable, bindings, memory.get()}; }
  };

  View Allocate(const Layout& layout);
  std::shared_ptr<const server::CudaExecutable> Compile(std::vector<server::Op> ops) const;
  void RunOnce(std::vector<server::Op> ops);

  server::CudaLane& lane_;
  std::vector<server::Slot> slots_;  // One for each buffer and temporary.
  server::Bindings bindings_;
  std::vector<std::unique_ptr<Planned>> plans_;
};

}  // namespace gemmd::bench
