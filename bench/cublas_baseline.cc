#include "bench/cublas_baseline.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <utility>

namespace gemmd::bench {
namespace {

constexpr size_t kWorkspaceBytes = 64 << 20;
constexpr int kCandidates = 8;
constexpr double kSecondsPerTrial = 0.003;

// A thread's baselines run one at a time. Never freed: CUDA may have shut down by then.
void* Workspace() {
  thread_local void* const workspace = AllocateDevice(kWorkspaceBytes).release();
  return workspace;
}

// The type of alpha and beta for a result of type `result`.
DataType ScaleType(DataType result) {
  const bool own = result == DataType::kF64 || result == DataType::kI32 || IsComplex(result);
  return own ? result : DataType::kF32;
}

// The largest power of two, up to 256, that divides the address.
uint32_t AlignmentOf(const void* address) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | 256;
  return static_cast<uint32_t>(bits & -bits);
}

double SecondsInGraph(cudaStream_t stream, const std::function<void(int)>& launch) {
  constexpr int kLaunches = 100;
  const auto replay = Captured(stream, [&] {
    for (int i = 0; i < kLaunches; ++i) launch(i);
  });
  replay();
  return SecondsPerLaunch(stream, 4, [&](int /*i*/) { replay(); }) / kLaunches;
}

}  // namespace

void Expect(cublasStatus_t status, const std::string& doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(doing + ": " + cublasLtGetStatusName(status));
}

cudaDataType CudaType(DataType type) {
  using enum DataType;
  constexpr std::pair<DataType, cudaDataType> kTypes[] = {
      {kF64, CUDA_R_64F},   {kF32, CUDA_R_32F},        {kF16, CUDA_R_16F},
      {kBF16, CUDA_R_16BF}, {kF8E4M3, CUDA_R_8F_E4M3}, {kF8E5M2, CUDA_R_8F_E5M2},
      {kI8, CUDA_R_8I},     {kI32, CUDA_R_32I},        {kC64, CUDA_C_32F},
      {kC128, CUDA_C_64F}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  throw std::runtime_error("cuBLASLt has no type " + std::string(NameOf(type)));
}

CublasBaseline::CublasBaseline(const Tensor& a, const Tensor& b, const Tensor& d,
                               cudaStream_t stream, const CublasOptions& options)
    : stream_(stream), swapped_(d.RunsAlongRows()) {
  cublasLtHandle_t handle = nullptr;
  Expect(cublasLtCreate(&handle), "creating a handle");
  handle_.reset(handle);
  const Layout first = swapped_ ? Transposed(b) : a;
  const Layout second = swapped_ ? Transposed(a) : b;
  first_ = Describe(first, d.batch);
  second_ = Describe(second, d.batch);
  result_ = Describe(d, d.batch);
  DescribeOperation(first, second, d.type, options.precision);
  if (options.configure) options.configure(operation_.get(), swapped_);
  ChooseAlgorithm(a, b, d, options.in_graphs);
}

// Describes the matrix, or its transpose, whichever is column-major.
CublasBaseline::MatrixLayout CublasBaseline::Describe(const Layout& layout, int64_t batch) {
  const Layout stored = layout.RunsAlongRows() ? Transposed(layout) : layout;
  cublasLtMatrixLayout_t handle = nullptr;
  Expect(cublasLtMatrixLayoutCreate(&handle, CudaType(stored.type), stored.rows, stored.cols,
                                    std::max(stored.col_stride, stored.rows)),
         "describing a matrix");
  MatrixLayout owned(handle);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    Expect(cublasLtMatrixLayoutSetAttribute(handle, attribute, &value, sizeof(value)),
           "describing a batch");
  };
  if (batch > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        stored.batch == 1 ? int64_t{0} : stored.batch_stride);
  }
  return owned;
}

void CublasBaseline::DescribeOperation(const Layout& first, const Layout& second, DataType result,
                                       Precision precision) {
  const DataType scale = ScaleType(result);
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  const auto set_one = [&](auto one) { std::memcpy(one_.data(), &one, sizeof(one)); };
  if (scale == DataType::kF64 || scale == DataType::kC128) {
    compute = CUBLAS_COMPUTE_64F;
    set_one(1.0);
  } else if (scale == DataType::kI32) {
    compute = CUBLAS_COMPUTE_32I;
    set_one(int32_t{1});
  } else {
    if (precision == Precision::kTf32) compute = CUBLAS_COMPUTE_32F_FAST_TF32;
    set_one(1.0F);
  }
  cublasLtMatmulDesc_t operation = nullptr;
  Expect(cublasLtMatmulDescCreate(&operation, compute, CudaType(scale)), "describing a product");
  operation_.reset(operation);
  const auto set_transpose = [&](cublasLtMatmulDescAttributes_t attribute, const Layout& layout) {
    const int32_t transpose = layout.RunsAlongRows() ? CUBLAS_OP_T : CUBLAS_OP_N;
    Expect(cublasLtMatmulDescSetAttribute(operation, attribute, &transpose, sizeof(transpose)),
           "setting a transpose");
  };
  set_transpose(CUBLASLT_MATMUL_DESC_TRANSA, first);
  set_transpose(CUBLASLT_MATMUL_DESC_TRANSB, second);
}

void CublasBaseline::ChooseAlgorithm(const Tensor& a, const Tensor& b, const Tensor& d,
                                     bool in_graphs) {
  cublasLtMatmulPreference_t preference = nullptr;
  Expect(cublasLtMatmulPreferenceCreate(&preference), "creating a preference");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owned(preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    Expect(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value)),
           "setting a preference");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         ScaleType(d.type) == d.type ? uint32_t{CUBLASLT_REDUCTION_SCHEME_MASK}
                                     : uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, AlignmentOf(swapped_ ? b.data : a.data));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, AlignmentOf(swapped_ ? a.data : b.data));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, AlignmentOf(d.data));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, AlignmentOf(d.data));

  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> candidates = {};
  int count = 0;
  Expect(cublasLtMatmulAlgoGetHeuristic(handle_.get(), operation_.get(), first_.get(),
                                        second_.get(), result_.get(), result_.get(), preference,
                                        kCandidates, candidates.data(), &count),
         "asking for algorithms");

  const auto run = [&](int /*launch*/) { Run(a.data, b.data, d.data); };
  double best_seconds = std::numeric_limits<double>::infinity();
  int best = -1;
  // There and back, so that neither cold nor hot clocks favour one end of the list.
  for (int trial = 0; trial < 2 * count; ++trial) {
    const int index = trial < count ? trial : 2 * count - 1 - trial;
    algorithm_ = candidates[index].algo;
    if (Launch(a.data, b.data, d.data) != CUBLAS_STATUS_SUCCESS) continue;
    double seconds = SecondsPerLaunch(stream_, 1, run);
    if (in_graphs) {
      seconds = SecondsInGraph(stream_, run);
    } else if (seconds < kSecondsPerTrial) {
      const double launches = std::clamp(kSecondsPerTrial / seconds, 2.0, 50.0);
      seconds = SecondsPerLaunch(stream_, static_cast<int>(launches), run);
    }
    if (seconds < best_seconds) {
      best_seconds = seconds;
      best = index;
    }
  }
  if (best < 0) throw std::runtime_error("cuBLASLt has no algorithm for the problem");
  algorithm_ = candidates[best].algo;
}

cublasStatus_t CublasBaseline::Launch(const void* a, const void* b, void* d) const {
  alignas(16) static constexpr std::array<std::byte, 16> kZero = {};
  return cublasLtMatmul(handle_.get(), operation_.get(), one_.data(), swapped_ ? b : a,
                        first_.get(), swapped_ ? a : b, second_.get(), kZero.data(), d,
                        result_.get(), d, result_.get(), &algorithm_, Workspace(), kWorkspaceBytes,
                        stream_);
}

void CublasBaseline::Run(const void* a, const void* b, void* d) const {
  const cublasStatus_t status = Launch(a, b, d);
  if (status != CUBLAS_STATUS_SUCCESS) Expect(status, "multiplying");
}

}  // namespace gemmd::bench
