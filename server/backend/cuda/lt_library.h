// Asks cuBLASLt how to run a product, and keeps clear of its defects.
#pragma once

#include <optional>
#include <vector>

#include "server/backend/cuda/cuda_support.h"
#include "server/backend/cuda/plan/library_defects.h"
#include "server/base/lru_cache.h"

namespace gemmd::server {

// Thread-safe.
class LtLibrary final : public LtOracle {
 public:
  // What NVIDIA advises for Hopper and later. Each lane has this much.
  static constexpr size_t kWorkspaceBytes = 32 << 20;
  static constexpr int kMostSuggestions = 8;

  absl::Status Initialize(LibraryDefects defects);

  // The first suggestion. Answers are cached, refusals included.
  std::optional<LtAlgorithm> Find(const LtShape& shape) override;
  // At most `count` of the library's best algorithms, in its order.
  std::vector<LtAlgorithm> Suggest(const LtShape& shape, int count) const;

  CacheUsage usage() const { return answers_.usage(); }

 private:
  std::optional<LtAlgorithm> WithoutDefects(const LtShape& shape,
                                            cublasLtMatmulAlgo_t algorithm) const;

  LibraryDefects defects_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  DeviceBlock placeholder_;  // Stands for the bias and the scales.
  LruCache<const std::optional<LtAlgorithm>> answers_{/*most_entries=*/16384,
                                                      /*most_bytes=*/16 << 20};
};

}  // namespace gemmd::server
