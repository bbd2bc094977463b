// Kernels in which each thread owns some runs of an output, and needs no other thread.
#pragma once

#include <cstdint>

#include "kernels/device/runs.cuh"

namespace gemmd::kernels {

// The step for the runs of `lanes` neighbouring threads. Where vectors cannot move, the lanes
// interleave their runs, so that each instruction still covers whole sectors.
template <int N>
int StepFor(const Tensor& tensor, int lanes) {
  const int64_t strides =
      (tensor.rows > 1 ? tensor.row_stride : 0) | (tensor.batch > 1 ? tensor.batch_stride : 0);
  const uintptr_t low_bits = reinterpret_cast<uintptr_t>(tensor.data) | BytesOf(tensor.type, strides);
  const bool aligned = low_bits % std::min<int64_t>(16, BytesOf(tensor.type, N)) == 0;
  return aligned || tensor.type == DataType::kF4E2M1 ? 1 : std::min(lanes, 32);
}

// The first column of the `rank`-th of such threads.
template <int N>
__device__ __forceinline__ int FirstColumnOf(int rank, int step) {
  return (rank & -step) * N + (rank & (step - 1));
}

// Gives each thread R runs. Up to a warp of threads share a stretch of a row.
template <int N, int R = 1>
class RunGrid {
 public:
  static constexpr int kThreads = 256;

  explicit RunGrid(const Tensor& output) : rows_(output.rows) {
    while ((R * N << lanes_log2_) < output.cols && lanes_log2_ < 5) ++lanes_log2_;
    across_ = CeilDiv(output.cols, R * N << lanes_log2_);
    stretches_ = output.batch * output.rows * across_;
    step_ = StepFor<N>(output, 1 << lanes_log2_);
  }

  int64_t blocks() const { return CeilDiv(stretches_, kThreads >> lanes_log2_); }

  // Calls `f(run)` with the first of each R runs of this thread.
  template <typename F>
  __device__ __forceinline__ void ForEach(F&& f) const {
    const int within = FirstColumnOf<N>(threadIdx.x & ((1 << lanes_log2_) - 1), step_);
    const int64_t each = kThreads >> lanes_log2_;
    for (int64_t stretch = blockIdx.x * each + (threadIdx.x >> lanes_log2_); stretch < stretches_;
         stretch += gridDim.x * each) {
      int64_t b = stretch;
      const int64_t j = SplitOff(b, across_) * (R * N << lanes_log2_) + within;
      const int64_t i = SplitOff(b, rows_);
      f(Run{b, i, j, step_, N << lanes_log2_});
    }
  }

 private:
  int64_t rows_;
  int64_t across_;
  int64_t stretches_;
  int lanes_log2_ = 0;
  int step_;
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
