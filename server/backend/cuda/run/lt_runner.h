// Runs products with cuBLASLt, and finds out which algorithms are fastest.
#pragma once

#include <array>

#include "gemmd/ops.h"
#include "server/backend/cuda/gpu.h"

namespace gemmd::server {

// The handle and workspace of one stream. Used by one thread at a time.
class LtRunner {
 public:
  explicit LtRunner(Gpu& gpu) : gpu_(gpu) {}
  absl::Status Initialize(cudaStream_t stream);

  void set_in_long_run(bool in_long_run) { in_long_run_ = in_long_run; }

  // With a shape that is `by_address`, the product's A, B and D point to arrays of addresses on the
  // device, and its C is D or absent. `stream` is the runner's own, or takes turns with it.
  absl::Status Multiply(const LtShape& shape, const LtAlgorithm& algorithm,
                        const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product, cudaStream_t stream);
  LtAlgorithm FastestSoFar(const LtShape& shape, const LtAlgorithm& usual) const {
    return gpu_.tuner.Peek(shape, usual).algorithm;
  }
  // Multiplies on its own stream, with whichever algorithm has proved fastest. While that is being
  // found out, it waits for the product.
  absl::Status MultiplyTuned(const LtShape& shape, const LtAlgorithm& usual,
                             const ops::Arithmetic<Tensor>& arithmetic,
                             const ops::Product<Tensor>& product);

 private:
  void OfferCandidates(const LtShape& shape, const LtAlgorithm& usual,
                       const ops::Arithmetic<Tensor>& arithmetic,
                       const ops::Product<Tensor>& product);
  absl::StatusOr<double> SecondsOf(absl::FunctionRef<absl::Status()> launch);
  // Repeats it in a graph, which leaves out the host's part.
  absl::StatusOr<double> SecondsOfShort(absl::FunctionRef<absl::Status()> launch);

  Gpu& gpu_;
  bool in_long_run_ = false;
  std::array<Event, 2> marks_;
  cudaStream_t stream_ = nullptr;
  DeviceBlock workspace_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
};

}  // namespace gemmd::server
