#include "server/backend/cuda/lt_library.h"

#include <algorithm>
#include <bit>

#include "server/backend/cuda/lt_descriptors.h"

namespace gemmd::server {
namespace {

int32_t Setting(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t name) {
  int32_t value = 0;
  size_t written = 0;
  (void)cublasLtMatmulAlgoConfigGetAttribute(&algorithm, name, &value, sizeof(value), &written);
  return value;
}

}  // namespace

absl::Status LtLibrary::Initialize(LibraryDefects defects) {
  defects_ = std::move(defects);
  ABSL_RETURN_IF_ERROR(Create(placeholder_, "starting cuBLASLt", cudaMalloc, 256));
  return Create(handle_, "starting cuBLASLt", cublasLtCreate);
}

std::optional<LtAlgorithm> LtLibrary::Find(const LtShape& shape) {
  const std::string_view key(reinterpret_cast<const char*>(&shape), sizeof(shape));
  if (const auto known = answers_.Find(key)) return *known;
  std::vector<LtAlgorithm> best = Suggest(shape, 1);
  if (best.empty()) best = Suggest(shape, kMostSuggestions);
  const auto answer = best.empty() ? std::nullopt : std::optional(best[0]);
  answers_.Insert(key, std::make_shared<std::optional<LtAlgorithm>>(answer), sizeof(answer));
  return answer;
}

// For many long sums every suggestion splits k. A slightly lower number of splits is nearly as
// fast, and often clears a defect.
std::optional<LtAlgorithm> LtLibrary::WithoutDefects(const LtShape& shape,
                                                     cublasLtMatmulAlgo_t algorithm) const {
  LtAlgorithmTraits traits = {Setting(algorithm, CUBLASLT_ALGO_CONFIG_ID),
                              Setting(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM)};
  if (!AnyStrikes(defects_, shape, traits)) return std::bit_cast<LtAlgorithm>(algorithm);
  const void* aligned = placeholder_.get();
  LtDescriptors call(shape, {aligned, aligned, aligned, aligned});
  while (--traits.splits > 1) {
    cublasLtMatmulHeuristicResult_t check;
    if (!AnyStrikes(defects_, shape, traits) &&
        cublasLtMatmulAlgoConfigSetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                             &traits.splits,
                                             sizeof(traits.splits)) == CUBLAS_STATUS_SUCCESS &&
        cublasLtMatmulAlgoCheck(handle_.get(), &call.matmul, &call.a, &call.b, &call.c, &call.d,
                                &algorithm, &check) == CUBLAS_STATUS_SUCCESS &&
        check.workspaceSize <= kWorkspaceBytes) {
      return std::bit_cast<LtAlgorithm>(algorithm);
    }
  }
  return std::nullopt;
}

std::vector<LtAlgorithm> LtLibrary::Suggest(const LtShape& shape, int count) const {
  // The heuristic looks only at how these are aligned, and planning guarantees 16 bytes.
  const void* aligned = static_cast<std::byte*>(placeholder_.get()) + 16;
  LtDescriptors call(shape, {aligned, aligned, aligned, aligned});
  cublasLtMatmulPreferenceOpaque_t preference;
  bool ok = call.status == CUBLAS_STATUS_SUCCESS &&
            cublasLtMatmulPreferenceInit(&preference) == CUBLAS_STATUS_SUCCESS;
  auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    ok = ok && cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value,
                                                    sizeof(value)) == CUBLAS_STATUS_SUCCESS;
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // The other schemes keep partial sums in the result's type, where they can overflow.
  const bool full_width = shape.d.data_type() == shape.accumulator;
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{full_width ? CUBLASLT_REDUCTION_SCHEME_MASK
                             : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, static_cast<uint32_t>(shape.a.alignment));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<uint32_t>(shape.b.alignment));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
         static_cast<uint32_t>((shape.c ? shape.c : shape.d).alignment));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, static_cast<uint32_t>(shape.d.alignment));

  std::vector<cublasLtMatmulHeuristicResult_t> results(count);
  int found = 0;
  ok = ok && cublasLtMatmulAlgoGetHeuristic(handle_.get(), &call.matmul, &call.a, &call.b, &call.c,
                                            &call.d, &preference, count, results.data(),
                                            &found) == CUBLAS_STATUS_SUCCESS;
  std::vector<LtAlgorithm> algorithms;
  for (int i = 0; ok && i < found; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    const std::optional<LtAlgorithm> sound = WithoutDefects(shape, results[i].algo);
    if (sound && std::ranges::count(algorithms, *sound) == 0) algorithms.push_back(*sound);
  }
  return algorithms;
}

}  // namespace gemmd::server
