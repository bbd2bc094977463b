// A long program of small steps, prepared, against the same launches as a CUDA graph.
#include <algorithm>
#include <bit>
#include <cstdio>
#include <format>
#include <numeric>
#include <random>

#include "bench/cublas_baseline.h"
#include "bench/service/cases.h"
#include "bench/service/chain_add.h"
#include "bench/service/timing.h"

namespace gemmd::bench {
namespace {

constexpr int kRows = 8;
constexpr int kSide = 256;
constexpr int kElements = kRows * kSide;
constexpr int kLayers = 300;  // Each is two steps: a product and an add.
constexpr int kInputs = 4;
constexpr int kRounds = 8;
constexpr int kCallsPerRound = 50;

Matrix Bf16(int rows, const std::vector<int>& values) {
  std::vector<uint16_t> elements;
  elements.reserve(values.size());
  for (const int value : values) {
    Require(std::abs(value) <= 256, "the chain's values are not exact in BF16");
    elements.push_back(std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16);
  }
  return {DataType::kBF16, rows, kSide, Bytes::Own(std::move(elements))};
}

// x = x * weights + addend, 300 times over. The weights move each column to another and may flip
// its sign, so the values stay small integers, and a step that is left out changes the answer.
class Problem {
 public:
  Problem() {
    std::vector<int> cycle(kSide);
    std::iota(cycle.begin(), cycle.end(), 0);
    std::ranges::shuffle(cycle, random_);
    std::vector<int> dense(kSide * kSide);
    for (int i = 0; i < kSide; ++i) {
      moves_.push_back({cycle[i], cycle[(i + 1) % kSide], random_() % 2 == 0 ? 1 : -1});
      dense[moves_[i].from * kSide + moves_[i].to] = moves_[i].sign;
    }
    const std::vector<int> added = Draw(1);
    weights = Bf16(kSide, dense);
    addend = Bf16(kRows, added);
    for (int i = 0; i < kInputs; ++i) {
      std::vector<int> x = Draw(16);
      inputs.push_back(Bf16(kRows, x));
      for (int layer = 0; layer < kLayers; ++layer) x = Layer(x, added);
      answers_.push_back(Bf16(kRows, x));
    }
  }

  bool IsAnswer(int input, std::span<const uint16_t> result) const {
    // Zero may have either sign.
    const auto same = [](uint16_t a, uint16_t b) { return a == b || ((a | b) & 0x7FFF) == 0; };
    return std::ranges::equal(result, answers_[input].bytes().As<uint16_t>(), same);
  }

  Matrix weights;
  Matrix addend;
  std::vector<Matrix> inputs;

 private:
  struct Move {
    int from;
    int to;
    int sign;
  };

  std::vector<int> Draw(int largest) {
    std::vector<int> values(kElements);
    for (int& value : values) value = std::uniform_int_distribution(-largest, largest)(random_);
    return values;
  }

  std::vector<int> Layer(const std::vector<int>& x, std::vector<int> sums) const {
    for (int row = 0; row < kElements; row += kSide) {
      for (const auto& [from, to, sign] : moves_) sums[row + to] += sign * x[row + from];
    }
    return sums;
  }

  std::mt19937 random_{std::random_device()()};
  std::vector<Move> moves_;
  std::vector<Matrix> answers_;
};

// The whole blocking call, from an input in the caller's memory to the result there.
class PreparedChain {
 public:
  PreparedChain(const Problem& problem, const ClientOptions& options)
      : problem_(problem), client_(options) {
    const Matrix weights = client_.Put(problem.weights).matrix;
    const Matrix addend = client_.Put(problem.addend).matrix;
    Program program;
    Matrix x = program.Input({DataType::kBF16, kRows, kSide});
    for (int layer = 1; layer <= kLayers; ++layer) {
      const Elementwise add = {Function::kAdd, program.Define(Gemm{.a = x, .b = weights}), addend};
      if (layer < kLayers) x = program.Define(add);
      if (layer == kLayers) last_ = program.Add(add);
    }
    prepared_ = client_.Prepare(std::move(program));
  }

  double Seconds() {
    const int input = calls_++ % kInputs;
    Matrix result;
    const double seconds = SecondsOf([&] {
      const PreparedResult all = client_.Run(prepared_, {problem_.inputs[input]});
      result = all[last_].output;
      stats_ = all.stats;
    });
    Require(problem_.IsAnswer(input, result.bytes().As<uint16_t>()), "gemmd's answer is wrong");
    return seconds;
  }

  const CallStats& last_stats() const { return stats_; }

 private:
  const Problem& problem_;
  Client client_;
  PreparedProgram prepared_;
  Step<MatrixResult> last_;
  CallStats stats_;
  int calls_ = 0;
};

// Launching the graph and waiting for it. Its input and result stay on the device.
class GraphChain {
 public:
  explicit GraphChain(const Problem& problem)
      : problem_(problem),
        weights_(OnDevice(problem.weights)),
        addend_(OnDevice(problem.addend)),
        input_(OnDevice(problem.inputs[0])),
        product_(AllocateDevice(kBytes)),
        sum_(AllocateDevice(kBytes)),
        multiply_({kShape, input_.get()}, {problem.weights.layout(), weights_.get()},
                  {kShape, product_.get()}, stream_.get(), {.in_graphs = true}),
        replay_(Captured(stream_.get(), [this] { Enqueue(); })) {}

  double Seconds() const {
    return SecondsOf([&] {
      replay_();
      Wait();
    });
  }

  void CheckResult() const {
    std::vector<uint16_t> result(kElements);
    Check(cudaMemcpyAsync(result.data(), sum_.get(), kBytes, cudaMemcpyDeviceToHost, stream_.get()),
          "reading the result");
    Wait();
    Require(problem_.IsAnswer(0, result), "the graph's answer is wrong");
  }

 private:
  static constexpr Layout kShape = Layout::RowMajor(DataType::kBF16, kRows, kSide);
  static constexpr int64_t kBytes = kShape.SpanBytes();

  DeviceMemory OnDevice(const Matrix& matrix) const {
    const Bytes& bytes = matrix.bytes();
    DeviceMemory memory = AllocateDevice(bytes.size());
    Check(cudaMemcpyAsync(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                          stream_.get()),
          "uploading a matrix");
    return memory;
  }

  void Enqueue() const {
    for (int layer = 0; layer < kLayers; ++layer) {
      multiply_.Run(layer == 0 ? input_.get() : sum_.get(), weights_.get(), product_.get());
      AddBf16(product_.get(), addend_.get(), sum_.get(), kElements, stream_.get());
    }
  }

  void Wait() const { Check(cudaStreamSynchronize(stream_.get()), "waiting for the graph"); }

  const Problem& problem_;
  const CudaStream stream_ = NewStream();
  const DeviceMemory weights_;
  const DeviceMemory addend_;
  const DeviceMemory input_;
  const DeviceMemory product_;
  const DeviceMemory sum_;
  const CublasBaseline multiply_;
  const std::function<void()> replay_;
};

template <typename Side>
double MedianSeconds(Side& side, int calls = kCallsPerRound) {
  std::vector<double> seconds(calls);
  for (double& one : seconds) one = side.Seconds();
  return Median(std::move(seconds));
}

}  // namespace

void Chain(BenchFixture& fixture, const Reporter& report) {
  const Problem problem;
  PreparedChain ours(problem, fixture.options());
  // The server captures a program on each lane that has run it often.
  const double warm = MedianSeconds(ours, fixture.on_gpu() ? 6 * kCallsPerRound : kInputs);
  const CallStats& stats = ours.last_stats();
  std::fprintf(stderr, "  right answers in %.0f us; server: %.0f us queued, %.0f computing (%s)\n",
               warm * 1e6, stats.queue_seconds * 1e6, stats.compute_seconds * 1e6,
               stats.kernel.c_str());
  fixture.RequireGpu();
  const GraphChain graph(problem);
  MedianSeconds(graph);
  const Pair median = Interleave(
      kRounds, [&] { return MedianSeconds(ours); }, [&] { return MedianSeconds(graph); });
  graph.CheckResult();
  report.LowerIsBetter({std::format("{} x ({}x{}x{} and an add)", kLayers, kRows, kSide, kSide),
                        "the same launches as a CUDA graph, in-process", median.ours * 1e6,
                        median.baseline * 1e6, "us", 0.8});
}

}  // namespace gemmd::bench
