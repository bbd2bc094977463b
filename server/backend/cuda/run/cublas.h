// Calls into cuBLAS and cuBLASLt.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <cublasLt.h>

#include "gemmd/kernels/tiny_gemm.h"
#include "gemmd/ops.h"
#include "server/backend/cuda/cuda_support.h"
#include "server/backend/cuda/plan/algorithm_tuner.h"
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
  Cublas(AlgorithmCache& cache, AlgorithmTuner& tuner) : cache_(cache), tuner_(tuner) {}
  absl::Status Initialize(cudaStream_t stream);

  std::optional<LtAlgorithm> Find(const LtShape& shape) override;

  absl::Status Multiply(const LtShape& shape, const LtAlgorithm& algorithm,
                        const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product);
  // The same with whichever algorithm has proved fastest. While that is being found out, it waits
  // for the product.
  absl::Status MultiplyTuned(const LtShape& shape, const LtAlgorithm& usual,
                             const ops::Arithmetic<Tensor>& arithmetic,
                             const ops::Product<Tensor>& product);
  // C, if there is one, is D.
  absl::Status MultiplyMany(const LtShape& shape, const ops::Arithmetic<Tensor>& arithmetic,
                            const kernels::MemberAddresses& members);

 private:
  // The library's best `count` algorithms, in its order.
  std::vector<LtAlgorithm> Suggest(const LtShape& shape, int count);
  absl::StatusOr<double> SecondsOf(absl::FunctionRef<absl::Status()> launch);
  // Repeats it in a graph, which leaves out the host's part.
  absl::StatusOr<double> SecondsOfShort(absl::FunctionRef<absl::Status()> launch);

  AlgorithmCache& cache_;
  AlgorithmTuner& tuner_;
  std::array<Event, 2> marks_;
  cudaStream_t stream_ = nullptr;
  DeviceBlock workspace_;
  Owned<cublasHandle_t, cublasDestroy_v2> handle_;
  Owned<cublasLtHandle_t, cublasLtDestroy> lt_handle_;
};

}  // namespace gemmd::server
