// Kernels in which each thread owns some runs of an output, and needs no other thread.
#pragma once

#include <cstdint>

#include "kernels/device/many_runs.cuh"

namespace gemmd::kernels {

// Gives each thread R runs. Up to a warp of threads share a stretch of a row.
template <int N, int R = 1>
class RunGrid : public Pieces {
 public:
  static constexpr int kThreads = 256;

  explicit RunGrid(const Tensor& output) : rows_(output.rows) {
    while ((R * N << lanes_log2_) < output.cols && lanes_log2_ < 5) ++lanes_log2_;
    across_ = CeilDiv(output.cols, R * N << lanes_log2_);
    stretches_ = output.batch * output.rows * across_;
    // Where vectors cannot be stored, the lanes interleave their runs so that each store
    // instruction still covers whole sectors.
    Tensor whole = output;
    whole.cols = N;
    if (!HasWholeRuns<N>(whole) && output.type != DataType::kF4E2M1) step_ = 1 << lanes_log2_;
  }

  int64_t blocks() const { return CeilDiv(stretches_, kThreads >> lanes_log2_); }

  template <typename Kernel, typename... Arguments>
  cudaError_t Launch(Kernel kernel, cudaStream_t stream, const Arguments&... arguments) const {
    return Pieces::Launch(*this, blocks(), kThreads, kernel, stream, arguments...);
  }

  // Calls `f(run)` with the first of this thread's runs, if it has any.
  template <typename F>
  __device__ __forceinline__ void ForEach(F&& f) const {
    int64_t b = piece() * (kThreads >> lanes_log2_) + (threadIdx.x >> lanes_log2_);
    if (b >= stretches_) return;
    const int step = R == 1 ? step_ : 1;
    const int within = (threadIdx.x & ((1 << lanes_log2_) - 1)) * (step == 1 ? N : 1);
    const int64_t j = SplitOff(b, across_) * (R * N << lanes_log2_) + within;
    const int64_t i = SplitOff(b, rows_);
    f(Run{b, i, j, step, N << lanes_log2_});
  }

 private:
  int64_t rows_;
  int64_t across_;
  int64_t stretches_;
  int lanes_log2_ = 0;
  int step_ = 1;
};

// `op` with every tensor transposed if `guide` is better walked down its columns.
template <typename Op>
Op AlongRowsOf(const Tensor& guide, const Op& op) {
  if (guide.RunsAlongRows()) return op;
  return op.Map([](const Tensor& tensor, ops::Access) { return Transposed(tensor); });
}

// For an op that does not mind where a row ends: all rows as one, if every tensor has the shape of
// `guide` and its rows follow each other. That aligns them, and leaves no thread idle.
template <typename Op>
Op WithRowsJoined(const Layout& guide, const Op& op) {
  bool joins = true;
  const Op joined = op.Map([&](Tensor tensor, ops::Access) {
    if (!tensor) return tensor;
    joins &= tensor.rows == guide.rows && tensor.cols == guide.cols &&
             (tensor.rows == 1 || tensor.row_stride == tensor.cols * tensor.col_stride);
    tensor.cols *= std::exchange(tensor.rows, 1);
    return tensor;
  });
  return joins ? joined : op;
}

}  // namespace gemmd::kernels
