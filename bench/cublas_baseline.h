// D = A * B as a careful user of cuBLASLt would run it.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <string>

#include <cublasLt.h>

#include "bench/cuda_support.h"
#include "gemmd/functions.h"
#include "gemmd/tensor.h"

namespace gemmd::bench {

struct CublasOptions {
  Precision precision = Precision::kFull;
  // Sets further attributes, such as FP8 scales. If `swapped`, cuBLASLt's A is our B, transposed:
  // that is how it writes a row-major D.
  std::function<void(cublasLtMatmulDesc_t operation, bool swapped)> configure;
  // Times the candidates in CUDA graphs. Outside one, a small product is as slow as its launch.
  bool in_graphs = false;
};

cudaDataType CudaType(DataType type);
// Throws std::runtime_error unless it is a success.
void Expect(cublasStatus_t status, const std::string& doing);

// The fastest of cuBLASLt's top algorithms for one problem, among those that keep partial sums in
// the compute type. Failures, and problems that cuBLASLt refuses, throw std::runtime_error.
class CublasBaseline {
 public:
  // Times the candidates on these device tensors, overwriting `d`. Each has a stride of 1 on one
  // axis, and any batch stride.
  CublasBaseline(const Tensor& a, const Tensor& b, const Tensor& d, cudaStream_t stream,
                 const CublasOptions& options = {});

  // Enqueues the product on matrices that are laid out, and aligned, as the constructor's were.
  void Run(const void* a, const void* b, void* d) const;

 private:
  using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  static MatrixLayout Describe(const Layout& layout, int64_t batch);
  void DescribeOperation(const Layout& first, const Layout& second, DataType result,
                         Precision precision);
  void ChooseAlgorithm(const Tensor& a, const Tensor& b, const Tensor& d, bool in_graphs);
  cublasStatus_t Launch(const void* a, const void* b, void* d) const;

  cudaStream_t stream_;
  bool swapped_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  MatrixLayout first_;
  MatrixLayout second_;
  MatrixLayout result_;
  alignas(16) std::array<std::byte, 16> one_ = {};  // In the operation's scale type.
  cublasLtMatmulAlgo_t algorithm_ = {};
};

}  // namespace gemmd::bench
