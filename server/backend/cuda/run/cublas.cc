#include "server/backend/cuda/run/cublas.h"

#include <bit>
#include <cstring>
#include <limits>

#include "common/tensor/elements.h"

namespace gemmd::server {
namespace {

// What NVIDIA advises for Hopper and later.
constexpr size_t kWorkspaceBytes = 32 << 20;
constexpr double kShortSeconds = 100e-6;
constexpr int kRepeatsOfShort = 8;

cudaDataType CudaTypeOf(DataType type) {
  using enum DataType;
  switch (type) {
    case kF64:
      return CUDA_R_64F;
    case kF16:
      return CUDA_R_16F;
    case kBF16:
      return CUDA_R_16BF;
    case kF8E4M3:
      return CUDA_R_8F_E4M3;
    case kF8E5M2:
      return CUDA_R_8F_E5M2;
    case kI8:
      return CUDA_R_8I;
    case kI32:
      return CUDA_R_32I;
    case kC64:
      return CUDA_C_32F;
    case kC128:
      return CUDA_C_64F;
    default:
      return CUDA_R_32F;
  }
}

cublasComputeType_t ComputeTypeOf(const LtShape& shape) {
  if (shape.accumulator == DataType::kI32) return CUBLAS_COMPUTE_32I;
  if (shape.accumulator == DataType::kF64 || shape.accumulator == DataType::kC128)
    return CUBLAS_COMPUTE_64F;
  return shape.precision == Precision::kTf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

cublasOperation_t OperationOf(LtShape::Turn turn) {
  if (turn == LtShape::Turn::kNone) return CUBLAS_OP_N;
  return turn == LtShape::Turn::kTranspose ? CUBLAS_OP_T : CUBLAS_OP_C;
}

cublasLtMatmulMatrixScale_t ScaleModeOf(Recipe recipe) {
  if (recipe == Recipe::kPerLine) return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  return recipe == Recipe::kBlock1d ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                    : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

// The constants are flags, and their unions are the combined epilogues.
uint32_t EpilogueOf(const LtShape& shape) {
  uint32_t epilogue = 0;
  if (shape.bias) epilogue |= CUBLASLT_EPILOGUE_BIAS;
  if (shape.activation == Activation::kRelu) epilogue |= CUBLASLT_EPILOGUE_RELU;
  if (shape.activation == Activation::kGeluTanh)
    epilogue |= shape.pre_activation ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU;
  return epilogue != 0 ? epilogue : uint32_t{CUBLASLT_EPILOGUE_DEFAULT};
}

// A coefficient where cuBLAS reads it: in the accumulator's type on the host, or on the device.
class Scalar {
 public:
  Scalar(const ops::Coefficient<Tensor>& coefficient, DataType accumulator)
      : on_device_(coefficient.matrix.data) {
    if (on_device_ != nullptr) return;
    WithAccumulator(accumulator, [&]<typename Acc>() {
      const Acc value = ValueOf<Acc>(coefficient, 0);
      std::memcpy(&on_host_, &value, sizeof(value));
    });
  }

  const void* get() const { return on_device_ != nullptr ? on_device_ : &on_host_; }

 private:
  const void* on_device_;
  ComplexOf<double> on_host_ = {};
};

// The descriptors of one call. They live on the stack, and need no destroying.
class Descriptors {
 public:
  struct Pointers {
    const void* bias;
    const void* pre_activation;
    const void* a_scales;
    const void* b_scales;
  };

  Descriptors(const LtShape& shape, const Pointers& pointers) {
    Note(cublasLtMatmulDescInit(&matmul, ComputeTypeOf(shape), CudaTypeOf(shape.accumulator)));
    const bool turned_a = shape.turn_a != LtShape::Turn::kNone;
    const bool turned_b = shape.turn_b != LtShape::Turn::kNone;
    Describe(a, shape.a, turned_a ? shape.k : shape.m, turned_a ? shape.m : shape.k, shape.batch);
    Describe(b, shape.b, turned_b ? shape.n : shape.k, turned_b ? shape.k : shape.n, shape.batch);
    Describe(c, shape.c ? shape.c : shape.d, shape.m, shape.n, shape.batch);
    Describe(d, shape.d, shape.m, shape.n, shape.batch);

    Set(CUBLASLT_MATMUL_DESC_TRANSA, OperationOf(shape.turn_a));
    Set(CUBLASLT_MATMUL_DESC_TRANSB, OperationOf(shape.turn_b));
    Set(CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(shape));
    if (shape.scalars_on_device)
      Set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
    if (shape.bias) {
      Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
      Set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CudaTypeOf(shape.bias.data_type()));
      Set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, shape.bias.batch_stride);
    }
    if (shape.pre_activation) {
      Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointers.pre_activation);
      Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, shape.pre_activation.ld);
      Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, shape.pre_activation.batch_stride);
    }
    if (shape.recipe_a != Recipe::kNone) {
      Set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, ScaleModeOf(shape.recipe_a));
      Set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, ScaleModeOf(shape.recipe_b));
      Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.a_scales);
      Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.b_scales);
    }
  }

  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  cublasLtMatmulDescOpaque_t matmul;
  cublasLtMatrixLayoutOpaque_t a, b, c, d;

 private:
  void Note(cublasStatus_t result) {
    if (status == CUBLAS_STATUS_SUCCESS) status = result;
  }

  template <typename T>
  void Set(cublasLtMatmulDescAttributes_t attribute, T value) {
    Note(cublasLtMatmulDescSetAttribute(&matmul, attribute, static_cast<const void*>(&value),
                                        sizeof(T)));
  }

  void Describe(cublasLtMatrixLayoutOpaque_t& layout, const LtShape::Matrix& matrix, int64_t rows,
                int64_t cols, int64_t batch) {
    Note(cublasLtMatrixLayoutInit(&layout, CudaTypeOf(matrix.data_type()), rows, cols, matrix.ld));
    if (batch == 1) return;
    const auto count = static_cast<int32_t>(batch);
    Note(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                                          sizeof(count)));
    Note(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                          &matrix.batch_stride, sizeof(int64_t)));
  }
};

}  // namespace

std::optional<AlgorithmCache::Answer> AlgorithmCache::Get(const LtShape& shape) {
  const absl::MutexLock lock(mutex_);
  std::optional<Answer> answer;
  if (const auto found = young_.find(shape); found != young_.end()) {
    answer.emplace(found->second);
  } else if (const auto aged = old_.extract(shape)) {
    Insert(shape, answer.emplace(aged.mapped()));
  }
  ++(answer ? hits_ : misses_);
  return answer;
}

void AlgorithmCache::Put(const LtShape& shape, const Answer& answer) {
  const absl::MutexLock lock(mutex_);
  Insert(shape, answer);
}

void AlgorithmCache::Insert(const LtShape& shape, const Answer& answer) {
  if (young_.size() == kGeneration) old_ = std::exchange(young_, {});
  young_.emplace(shape, answer);
}

absl::Status Cublas::Initialize(cudaStream_t stream) {
  stream_ = stream;
  for (Event& mark : marks_) {
    ABSL_RETURN_IF_ERROR(
        Create(mark, "creating an event", cudaEventCreateWithFlags, cudaEventDefault));
  }
  ABSL_RETURN_IF_ERROR(
      Create(workspace_, "allocating cuBLAS's workspace", cudaMalloc, kWorkspaceBytes));
  ABSL_RETURN_IF_ERROR(Create(lt_handle_, "starting cuBLASLt", cublasLtCreate));
  ABSL_RETURN_IF_ERROR(Create(handle_, "starting cuBLAS", cublasCreate_v2));
  // Setting the stream drops the workspace, so it comes first.
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cublasSetStream(handle_.get(), stream), "setting cuBLAS's stream"));
  ABSL_RETURN_IF_ERROR(
      CudaStatus(cublasSetWorkspace(handle_.get(), workspace_.get(), kWorkspaceBytes),
                 "setting cuBLAS's workspace"));
  return CudaStatus(
      cublasSetMathMode(handle_.get(), CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
      "setting cuBLAS's math mode");
}

std::optional<LtAlgorithm> Cublas::Find(const LtShape& shape) {
  if (const auto known = cache_.Get(shape)) return *known;
  const std::vector<LtAlgorithm> best = Suggest(shape, 1);
  const AlgorithmCache::Answer answer = best.empty() ? std::nullopt : std::optional(best[0]);
  cache_.Put(shape, answer);
  return answer;
}

std::vector<LtAlgorithm> Cublas::Suggest(const LtShape& shape, int count) {
  // The heuristic looks only at how these are aligned, and planning guarantees 16 bytes.
  const void* aligned = static_cast<std::byte*>(workspace_.get()) + 16;
  Descriptors call(shape, {aligned, aligned, aligned, aligned});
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
  ok = ok && cublasLtMatmulAlgoGetHeuristic(lt_handle_.get(), &call.matmul, &call.a, &call.b,
                                            &call.c, &call.d, &preference, count, results.data(),
                                            &found) == CUBLAS_STATUS_SUCCESS;
  std::vector<LtAlgorithm> algorithms;
  for (int i = 0; ok && i < found; ++i) {
    if (results[i].state == CUBLAS_STATUS_SUCCESS)
      algorithms.push_back(std::bit_cast<LtAlgorithm>(results[i].algo));
  }
  return algorithms;
}

absl::Status Cublas::Multiply(const LtShape& shape, const LtAlgorithm& algorithm,
                              const ops::Arithmetic<Tensor>& arithmetic,
                              const ops::Product<Tensor>& product) {
  const auto& [c, bias, d, pre_activation] = product.results;
  Descriptors call(shape,
                   {bias.data, pre_activation.data, product.a.scales.data, product.b.scales.data});
  ABSL_RETURN_IF_ERROR(CudaStatus(call.status, "describing a product to cuBLASLt"));
  const auto algo = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  return CudaStatus(
      cublasLtMatmul(lt_handle_.get(), &call.matmul,
                     Scalar(arithmetic.alpha, shape.accumulator).get(), product.a.elements.data,
                     &call.a, product.b.elements.data, &call.b,
                     Scalar(arithmetic.beta, shape.accumulator).get(), c ? c.data : d.data, &call.c,
                     d.data, &call.d, &algo, workspace_.get(), kWorkspaceBytes, stream_),
      "running cuBLASLt");
}

absl::StatusOr<double> Cublas::SecondsOf(absl::FunctionRef<absl::Status()> launch) {
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventRecord(marks_[0].get(), stream_), "recording an event"));
  ABSL_RETURN_IF_ERROR(launch());
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventRecord(marks_[1].get(), stream_), "recording an event"));
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventSynchronize(marks_[1].get()), "running cuBLASLt"));
  float milliseconds = 0;
  ABSL_RETURN_IF_ERROR(CudaStatus(
      cudaEventElapsedTime(&milliseconds, marks_[0].get(), marks_[1].get()), "reading a timer"));
  return milliseconds / 1e3;
}

absl::StatusOr<double> Cublas::SecondsOfShort(absl::FunctionRef<absl::Status()> launch) {
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed),
                                  "capturing a graph"));
  absl::Status status;
  for (int i = 0; i < kRepeatsOfShort; ++i) status.Update(launch());
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  status.Update(Create(graph, "capturing a graph",
                       [this](cudaGraph_t* made) { return cudaStreamEndCapture(stream_, made); }));
  ABSL_RETURN_IF_ERROR(status);
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> runnable;
  ABSL_RETURN_IF_ERROR(
      Create(runnable, "preparing a graph", cudaGraphInstantiateWithFlags, graph.get(), 0));
  auto run = [&] {
    return CudaStatus(cudaGraphLaunch(runnable.get(), stream_), "running a graph");
  };
  // The first run keeps the GPU busy while the second is enqueued.
  ABSL_RETURN_IF_ERROR(run());
  ABSL_ASSIGN_OR_RETURN(const double seconds, SecondsOf(run));
  return seconds / kRepeatsOfShort;
}

absl::Status Cublas::MultiplyTuned(const LtShape& shape, const LtAlgorithm& usual,
                                   const ops::Arithmetic<Tensor>& arithmetic,
                                   const ops::Product<Tensor>& product) {
  if (!AlgorithmTuner::Suits(shape)) return Multiply(shape, usual, arithmetic, product);
  const AlgorithmTuner::Choice choice =
      tuner_.Choose(shape, usual, [&] { return Suggest(shape, AlgorithmTuner::kMostCandidates); });
  auto launch = [&] { return Multiply(shape, choice.algorithm, arithmetic, product); };
  if (!choice.trial) return launch();

  absl::StatusOr<double> seconds = SecondsOf(launch);
  // One short launch is mostly the time to start it. With no C, repeating it changes nothing.
  if (seconds.ok() && *seconds < kShortSeconds) seconds = SecondsOfShort(launch);
  tuner_.Report(shape, *choice.trial, seconds.value_or(std::numeric_limits<double>::infinity()));
  return seconds.ok() ? absl::OkStatus() : Multiply(shape, usual, arithmetic, product);
}

absl::Status Cublas::MultiplyMany(const LtShape& shape, const ops::Arithmetic<Tensor>& arithmetic,
                                  const kernels::MemberAddresses& members) {
  return CudaStatus(
      cublasGemmBatchedEx(
          handle_.get(), OperationOf(shape.turn_a), OperationOf(shape.turn_b), shape.m, shape.n,
          shape.k, Scalar(arithmetic.alpha, shape.accumulator).get(), members.a,
          CudaTypeOf(shape.a.data_type()), shape.a.ld, members.b, CudaTypeOf(shape.b.data_type()),
          shape.b.ld, Scalar(arithmetic.beta, shape.accumulator).get(), members.d,
          CudaTypeOf(shape.d.data_type()), shape.d.ld, static_cast<int>(members.count),
          ComputeTypeOf(shape), CUBLAS_GEMM_DEFAULT),
      "running cuBLAS");
}

}  // namespace gemmd::server
