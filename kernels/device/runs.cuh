// A thread's unit of memory access: a run of N elements along a row.
//
// A run moves in vectors of up to 16 bytes where it is whole, contiguous and aligned, and element
// by element elsewhere. Elements outside the tensor read as 0 and are not written. A launch
// transposes its tensors beforehand if their columns are the contiguous axis.
#pragma once

#include <cstdint>

#include "common/tensor/elements.h"
#include "common/tensor/numbers.h"
#include "kernels/device/grid.cuh"

namespace gemmd::kernels {

// Elements (b, i, j + n * step) for n < N. With a step of 1, j is a multiple of N.
struct Run {
  int64_t b;
  int64_t i;
  int64_t j;
  int step = 1;

  // How many of the first N elements lie inside `layout`.
  template <int N>
  __device__ __forceinline__ int CountIn(const Layout& layout) const {
    if (i >= layout.rows || j >= layout.cols) return 0;
    const int64_t left = layout.cols - j;
    return left > (N - 1) * step ? N : (static_cast<int>(left) + step - 1) / step;
  }
};

// The bits of a whole run, aligned for the widest access that it fills.
template <int kBits, int N>
struct alignas(kBits* N >= 128 ? 16 : kBits * N / 8) Vector {
  RawOf<kBits> raw[kBits == 4 ? N / 2 : N];

  // The run's address if it can move as a vector, else null.
  __device__ __forceinline__ static Vector* At(const Tensor& tensor, int64_t first, int64_t stride,
                                               int count) {
    const int64_t offset = kBits == 4 ? first >> 1 : first * (kBits / 8);
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + offset;
    const bool fits = stride == 1 && count == N && address % alignof(Vector) == 0;
    return fits ? reinterpret_cast<Vector*>(address) : nullptr;
  }

  // As whole words: left to itself the compiler moves narrow elements one at a time.
  __device__ __forceinline__ static void Copy(Vector* to, const Vector* from) {
    using Word = std::conditional_t<alignof(Vector) == 16, uint4, RawOf<alignof(Vector) * 8>>;
#pragma unroll
    for (unsigned w = 0; w < sizeof(Vector) / sizeof(Word); ++w) {
      reinterpret_cast<Word*>(to)[w] = reinterpret_cast<const Word*>(from)[w];
    }
  }
};

// Calls `f.template operator()<bits, the types of kSet that are that wide>()` for `type`. Types of
// one width share their memory accesses, which keeps the code small.
template <TypeSet kSet, int kBits = 4, typename F>
__device__ __forceinline__ void WithWidth(DataType type, F&& f) {
  constexpr TypeSet kHere = kSet & kTypesOfWidth<kBits>;
  if constexpr (kHere != kSet) {
    if (!(kHere >> static_cast<int>(type) & 1)) return WithWidth<kSet & ~kHere, 2 * kBits>(type, f);
  }
  if constexpr (kHere != 0) f.template operator()<kBits, kHere>();
}

template <TypeSet kSet = ~TypeSet{0}, typename Acc, int N>
__device__ __forceinline__ void LoadRun(const Tensor& tensor, const Run& run, Acc (&values)[N]) {
  const int count = run.CountIn<N>(tensor);
  const int64_t first = tensor.Index(run.b, run.i, run.j);
  const int64_t stride = tensor.col_stride * run.step;
  WithWidth<kSet & kDecodable<Acc>>(tensor.type, [&]<int kBits, TypeSet kTypes>() {
    Vector<kBits, N> vector = {};
    if (const auto* source = vector.At(tensor, first, stride, count)) {
      vector.Copy(&vector, source);
    } else {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (n >= count) continue;
        const auto raw = LoadRaw<kBits>(tensor.data, first + n * stride);
        if constexpr (kBits == 4) {
          vector.raw[n / 2] |= raw << n % 2 * 4;
        } else {
          vector.raw[n] = raw;
        }
      }
    }
    WithType<kTypes>(tensor.type, [&]<DataType kType>() {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        values[n] = Decode<Acc, kType>(LoadRaw<kBits>(vector.raw, n));
        // E8M0 has no zero.
        if (kType == DataType::kF8E8M0 && n >= count) values[n] = Acc{};
      }
    });
  });
}

// An E2M1 tensor must be contiguous along the run, and the step must be 1.
template <TypeSet kSet = ~TypeSet{0}, typename Acc, int N>
__device__ __forceinline__ void StoreRun(const Tensor& tensor, const Run& run,
                                         const Acc (&values)[N]) {
  const int count = run.CountIn<N>(tensor);
  const int64_t first = tensor.Index(run.b, run.i, run.j);
  const int64_t stride = tensor.col_stride * run.step;
  WithWidth<kSet & kEncodable<Acc>>(tensor.type, [&]<int kBits, TypeSet kTypes>() {
    constexpr int kShare = kBits == 4 ? 2 : 1;  // Elements in one item of the vector.
    Vector<kBits, N> vector;
    WithType<kTypes>(tensor.type, [&]<DataType kType>() {
#pragma unroll
      for (int n = 0; n < N; n += kShare) {
        vector.raw[n / kShare] = Encode<kType>(values[n]);
        if constexpr (kBits == 4) vector.raw[n / 2] |= Encode<kType>(values[n + 1]) << 4;
      }
    });
    if (auto* target = vector.At(tensor, first, stride, count)) return vector.Copy(target, &vector);
    auto* items = static_cast<RawOf<kBits>*>(tensor.data) + first / kShare;
#pragma unroll
    for (int n = 0; n < N / kShare; ++n) {
      if (n * kShare < count) items[n * stride] = vector.raw[n];
    }
  });
}

// Loads values: for a quantized matrix, element * scale * multiplier in F32. N is at most 16.
template <TypeSet kSet = ~TypeSet{0}, typename Acc, int N>
__device__ __forceinline__ void LoadRun(const ScaledTensor& matrix, const Run& run,
                                        Acc (&values)[N]) {
  if constexpr (!std::is_integral_v<Acc>) {
    if (matrix.quantized()) {
      // The scale is asked for first, so that its trip to memory overlaps the elements'.
      const int count = run.CountIn<N>(matrix.elements);
      const float first_scale = count > 0 ? ScaleOf(matrix, run.b, run.i, run.j) : 0;
      const float multiplier = MultiplierOf(matrix, run.b);
      float elements[N];
      LoadRun<kQuantizedTypes>(matrix.elements, run, elements);
      const bool one_scale = run.step == 1 && (!matrix.columnwise || LineShift(matrix.recipe) != 0);
      if (one_scale && count == N) {
#pragma unroll
        for (int n = 0; n < N; ++n) elements[n] *= first_scale;
      } else {
#pragma unroll 1
        for (int n = 0; n < count; ++n) {
          const float scale = ScaleOf(matrix, run.b, run.i, run.j + n * run.step);
#pragma unroll
          for (int m = 0; m < N; ++m) elements[m] *= m == n ? scale : 1.0F;
        }
      }
#pragma unroll
      for (int n = 0; n < N; ++n)
        values[n] = FromReal<Acc>(n < count ? elements[n] * multiplier : 0);
      return;
    }
  }
  LoadRun<kSet>(matrix.elements, run, values);
}

// Gives each thread of a launch one run of an output.
template <int N>
class RunGrid {
 public:
  static constexpr int kThreads = 256;

  explicit RunGrid(const Tensor& output) : rows_(output.rows), lines_(output.batch * output.rows) {
    while ((N << across_log2_) < output.cols && (1 << across_log2_) < kThreads) ++across_log2_;
    col_blocks_ = CeilDiv(output.cols, N << across_log2_);
    blocks_ = CeilDiv(lines_, kThreads >> across_log2_) * col_blocks_;
    // Where vectors cannot be stored, the lanes of a warp interleave their runs so that each store
    // instruction still covers whole sectors.
    const int64_t strides =
        (output.rows > 1 ? output.row_stride : 0) | (output.batch > 1 ? output.batch_stride : 0);
    const uintptr_t low_bits =
        reinterpret_cast<uintptr_t>(output.data) | BytesOf(output.type, strides);
    const bool aligned = low_bits % std::min<int64_t>(16, BytesOf(output.type, N)) == 0;
    if (!aligned && output.type != DataType::kF4E2M1) step_ = std::min(32, 1 << across_log2_);
  }

  __host__ __device__ int64_t blocks() const { return blocks_; }

  // Calls `f(run)` for each run of this thread.
  template <typename F>
  __device__ __forceinline__ void ForEach(F&& f) const {
    const int across = threadIdx.x & ((1 << across_log2_) - 1);
    const int within = (across & -step_) * N + (across & (step_ - 1));
    for (int64_t block = blockIdx.x; block < blocks_; block += gridDim.x) {
      int64_t line = block;
      const int64_t j = SplitOff(line, col_blocks_) * (N << across_log2_) + within;
      line = line * (kThreads >> across_log2_) + (threadIdx.x >> across_log2_);
      if (line >= lines_) continue;
      const int64_t i = SplitOff(line, rows_);
      f(Run{line, i, j, step_});
    }
  }

 private:
  int64_t rows_;
  int64_t lines_;  // Rows, over the whole batch.
  int64_t col_blocks_;
  int64_t blocks_;
  int across_log2_ = 0;  // Threads of a block that share a row.
  int step_ = 1;
};

// `op` with every tensor transposed if `guide` is better walked down its columns.
template <typename Op>
Op AlongRowsOf(const Tensor& guide, const Op& op) {
  if (guide.RunsAlongRows()) return op;
  return op.Map([](const Tensor& tensor, ops::Access) { return Transposed(tensor); });
}

}  // namespace gemmd::kernels
