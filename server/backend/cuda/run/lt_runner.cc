#include "server/backend/cuda/run/lt_runner.h"

#include <bit>
#include <cstring>
#include <limits>

#include "common/tensor/elements.h"
#include "server/backend/cuda/lt_descriptors.h"
#include "server/backend/cuda/run/probe.h"
#include "server/program/arena.h"

namespace gemmd::server {
namespace {

constexpr double kShortSeconds = 100e-6;
constexpr int kRepeatsOfShort = 8;
// How long a trial holds up new long runs, for those under way to end.
constexpr absl::Duration kPatience = absl::Milliseconds(20);
// A shape whose probe would take more memory keeps its usual algorithm.
constexpr int64_t kMostProbeBytes = int64_t{4} << 30;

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

}  // namespace

absl::Status LtRunner::Initialize(cudaStream_t stream) {
  stream_ = stream;
  for (Event& mark : marks_) {
    ABSL_RETURN_IF_ERROR(
        Create(mark, "creating an event", cudaEventCreateWithFlags, cudaEventDefault));
  }
  ABSL_RETURN_IF_ERROR(
      Create(workspace_, "allocating cuBLAS's workspace", cudaMalloc, LtLibrary::kWorkspaceBytes));
  return Create(handle_, "starting cuBLASLt", cublasLtCreate);
}

absl::Status LtRunner::Multiply(const LtShape& shape, const LtAlgorithm& algorithm,
                                const ops::Arithmetic<Tensor>& arithmetic,
                                const ops::Product<Tensor>& product, cudaStream_t stream) {
  const auto& [c, bias, d, pre_activation] = product.results;
  LtDescriptors call(
      shape, {bias.data, pre_activation.data, product.a.scales.data, product.b.scales.data});
  ABSL_RETURN_IF_ERROR(CudaStatus(call.status, "describing a product to cuBLASLt"));
  const auto algo = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  return CudaStatus(
      cublasLtMatmul(handle_.get(), &call.matmul, Scalar(arithmetic.alpha, shape.accumulator).get(),
                     product.a.elements.data, &call.a, product.b.elements.data, &call.b,
                     Scalar(arithmetic.beta, shape.accumulator).get(), c ? c.data : d.data, &call.c,
                     d.data, &call.d, &algo, workspace_.get(), LtLibrary::kWorkspaceBytes, stream),
      "running cuBLASLt");
}

absl::StatusOr<double> LtRunner::SecondsOf(absl::FunctionRef<absl::Status()> launch) {
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventRecord(marks_[0].get(), stream_), "recording an event"));
  ABSL_RETURN_IF_ERROR(launch());
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventRecord(marks_[1].get(), stream_), "recording an event"));
  ABSL_RETURN_IF_ERROR(CudaStatus(cudaEventSynchronize(marks_[1].get()), "running cuBLASLt"));
  float milliseconds = 0;
  ABSL_RETURN_IF_ERROR(CudaStatus(
      cudaEventElapsedTime(&milliseconds, marks_[0].get(), marks_[1].get()), "reading a timer"));
  return milliseconds / 1e3;
}

absl::StatusOr<double> LtRunner::SecondsOfShort(absl::FunctionRef<absl::Status()> launch) {
  ABSL_ASSIGN_OR_RETURN(const GraphExec graph, Capture(stream_, nullptr, [&] {
                          absl::Status status;
                          for (int i = 0; i < kRepeatsOfShort; ++i) status.Update(launch());
                          return status;
                        }));
  auto run = [&] { return CudaStatus(cudaGraphLaunch(graph.get(), stream_), "running a graph"); };
  // The first run keeps the GPU busy while the second is enqueued.
  ABSL_RETURN_IF_ERROR(run());
  ABSL_ASSIGN_OR_RETURN(const double seconds, SecondsOf(run));
  return seconds / kRepeatsOfShort;
}

// A request's own numbers could hide a difference, or make one by rounding. So the candidates are
// compared on a probe: operands of the same layouts on which all right algorithms agree exactly.
void LtRunner::OfferCandidates(const LtShape& shape, const LtAlgorithm& usual,
                               const ops::Arithmetic<Tensor>& given,
                               const ops::Product<Tensor>& product) {
  std::vector<LtAlgorithm> candidates =
      gpu_.library.Suggest(shape, AlgorithmTuner::kMostCandidates);
  std::erase(candidates, usual);
  candidates.insert(candidates.begin(), usual);

  ops::Arithmetic<Tensor> arithmetic = {.accumulator = given.accumulator};
  if (shape.scalars_on_device) arithmetic = given;
  ops::Product<Tensor> probe = product;
  Tensor expected = probe.results.d;
  Tensor flag = {Layout::RowMajor(DataType::kI32, 1, 1), &flag};
  const std::array inputs = {&probe.a.elements, &probe.a.scales, &probe.b.elements, &probe.b.scales,
                             &arithmetic.alpha.matrix};
  auto lay_out = [&](std::byte* base) {
    int64_t bytes = 0;
    auto place = [&](Tensor* tensor) {
      if (!*tensor) return;
      if (base != nullptr) tensor->data = base + bytes;
      bytes += RoundUp(tensor->SpanBytes(), Arena::kAlignment);
    };
    std::ranges::for_each(inputs, place);
    std::ranges::for_each(std::array{&probe.results.d, &expected, &flag}, place);
    return bytes;
  };

  std::unique_ptr<Memory> memory;
  auto prepare = [&]() -> absl::Status {
    const int64_t bytes = lay_out(nullptr);
    if (candidates.size() < 2 || bytes > kMostProbeBytes) return absl::CancelledError();
    ABSL_ASSIGN_OR_RETURN(memory, gpu_.pool.Borrow(bytes, stream_));
    lay_out(memory->data());
    for (uint32_t i = 0; i < inputs.size(); ++i) {
      if (!*inputs[i]) continue;
      ABSL_RETURN_IF_ERROR(CudaStatus(FillWithSigns(*inputs[i], i, stream_), "probing"));
    }
    ops::Product<Tensor> first = probe;
    first.results.d = expected;
    return Multiply(shape, usual, arithmetic, first, stream_);
  };
  const bool prepared = prepare().ok();
  gpu_.tuner.Offer(shape, candidates, [&](const LtAlgorithm& candidate) {
    const Tensor& d = probe.results.d;
    int differs = 1;
    auto ok = [](cudaError_t result) { return CudaStatus(result, "probing").ok(); };
    return prepared && ok(cudaMemsetAsync(d.data, 0xFF, d.SpanBytes(), stream_)) &&
           ok(cudaMemsetAsync(flag.data, 0, sizeof(differs), stream_)) &&
           Multiply(shape, candidate, arithmetic, probe, stream_).ok() &&
           ok(FlagDifference(d, expected, static_cast<int*>(flag.data), stream_)) &&
           ok(cudaMemcpyAsync(&differs, flag.data, sizeof(differs), cudaMemcpyDefault, stream_)) &&
           ok(cudaStreamSynchronize(stream_)) && differs == 0;
  });
}

absl::Status LtRunner::MultiplyTuned(const LtShape& shape, const LtAlgorithm& usual,
                                     const ops::Arithmetic<Tensor>& arithmetic,
                                     const ops::Product<Tensor>& product) {
  const AlgorithmTuner::Choice choice = gpu_.tuner.Choose(shape, usual);
  if (choice.wants_candidates) OfferCandidates(shape, usual, arithmetic, product);
  auto launch = [&] { return Multiply(shape, choice.algorithm, arithmetic, product, stream_); };
  if (!choice.trial) return launch();

  absl::StatusOr<double> seconds;
  auto time = [&] {
    seconds = SecondsOf(launch);
    // One short launch is mostly the time to start it. With no C, repeating it changes nothing.
    if (seconds.ok() && *seconds < kShortSeconds) seconds = SecondsOfShort(launch);
  };
  // Beside another lane's long launch, the time would say nothing about the algorithm.
  const bool alone =
      in_long_run_ ? gpu_.long_runs.RunAlone(kPatience, time) : gpu_.long_runs.Watch(time);
  gpu_.tuner.Report(shape, *choice.trial,
                    seconds.ok() && alone ? *seconds : std::numeric_limits<double>::infinity());
  return seconds.ok() ? absl::OkStatus() : Multiply(shape, usual, arithmetic, product, stream_);
}

}  // namespace gemmd::server
