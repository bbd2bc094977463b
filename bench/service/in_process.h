// The baselines without a service: cuBLASLt on a workload, in this process.
#pragma once

#include "bench/cublas_baseline.h"
#include "client/load/workload.h"

namespace gemmd::bench {

// Each measurement throws if its result is wrong.
class InProcess {
 public:
  explicit InProcess(const load::Workload& workload);

  // The seconds for each of `count` products on resident operands, back to back.
  double SecondsPerResidentProduct(int count);
  // The seconds to copy A and B from pinned memory, multiply, and copy D back.
  double SecondsWithCopies();

 private:
  // A matrix on the device, and in pinned memory.
  struct Mirrored {
    Mirrored(int64_t rows, int64_t cols);
    void Copy(cudaMemcpyKind kind, cudaStream_t stream) const;
    Tensor tensor() const { return {layout, device.get()}; }

    Layout layout;
    DeviceMemory device;
    PinnedMemory host;
  };

  Tensor Upload(const Matrix& matrix, const Mirrored& place);
  void Multiply() const { product_.Run(a_.device.get(), b_.device.get(), d_.device.get()); }
  void Download() const;
  void CheckResult() const;

  const load::Workload& workload_;
  const CudaStream stream_;
  const Mirrored a_;
  const Mirrored b_;
  const Mirrored d_;
  const CublasBaseline product_;
};

}  // namespace gemmd::bench
