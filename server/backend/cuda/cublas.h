// Calls into cuBLAS and cuBLASLt.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include <absl/container/flat_hash_map.h>
#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>
#include <cublasLt.h>

#include "gemmd/ops.h"
#include "server/backend/cuda/cuda_support.h"
#include "server/backend/cuda/plan/lt_shape.h"

namespace gemmd::server {

// cuBLASLt's answers, refusals included, shared by all lanes. It is bounded: entries that go unused
// for a whole generation are dropped. Thread-safe.
class AlgorithmCache {
 public:
  using Answer = std::optional<LtAlgorithm>;

  std::optional<Answer> Get(const LtShape& shape);
  void Put(const LtShape& shape, const Answer& answer);

  int64_t hits() const { return hits_; }
  int64_t misses() const { return misses_; }

 private:
  static constexpr size_t kGeneration = 8192;

  void Insert(const LtShape& shape, const Answer& answer);

  absl::Mutex mutex_;
  absl::flat_hash_map<LtShape, Answer> young_;
  absl::flat_hash_map<LtShape, Answer> old_;
  std::atomic<int64_t> hits_ = 0;
  std::atomic<int64_t> misses_ = 0;
};

// The handles and workspace of one stream. Used by one thread at a time.
class Cublas final : public LtOracle {
 public:
  explicit Cublas(AlgorithmCache& cache) : cache_(cache) {}
  absl::Status Initialize(cudaStream_t stream);

  std::optional<LtAlgorithm> Find(const LtShape& shape) override;

  absl::Status Multiply(const LtShape& shape, const LtAlgorithm& algorithm,
                        const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product);
  // `pointers` is on the device: `count` addresses of A, then of B, then of D.
  absl::Status MultiplyMany(const LtShape& shape, const ops::Arithmetic<Tensor>& arithmetic,
                            void* const* pointers, int count);

 private:
  AlgorithmCache& cache_;
  cudaStream_t stream_ = nullptr;
  DeviceBlock workspace_;
  Owned<cublasHandle_t, cublasDestroy_v2> handle_;
  Owned<cublasLtHandle_t, cublasLtDestroy> lt_handle_;
};

}  // namespace gemmd::server
