// A thread owns the same run of columns in several rows, and asks for all of them before it uses
// any. Runs move in the widest units that the tensor's alignment and length allow.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/device/runs.cuh"

namespace gemmd::kernels {

inline constexpr int kPatchThreads = 256;

// How a block covers its part of a matrix. A thread's rows are neighbours, or else take turns with
// those of the other threads.
template <int kRunLength, int kLanesAcross, int kRowsEach, bool kNeighbours>
struct Patch : Pieces {
  static constexpr int kRun = kRunLength;
  static constexpr int kRows = kRowsEach;
  static constexpr int kRowStep = kNeighbours ? 1 : kPatchThreads / kLanesAcross;
  static constexpr int kWidth = kLanesAcross * kRun;
  static constexpr int kHeight = kPatchThreads / kLanesAcross * kRows;

  int64_t down;
  int64_t across;
  int64_t blocks;

  Patch(int64_t batch, int64_t rows, int64_t cols)
      : down(CeilDiv(rows, kHeight)),
        across(CeilDiv(cols, kWidth)),
        blocks(batch * down * across) {}

  template <typename Kernel, typename... Arguments>
  cudaError_t Launch(Kernel kernel, cudaStream_t stream, const Arguments&... arguments) const {
    return Pieces::Launch(*this, blocks, kPatchThreads, kernel, stream, arguments...);
  }

  __device__ Run FirstRun(int64_t block) const {
    const int64_t j = SplitOff(block, across) * kWidth + threadIdx.x % kLanesAcross * kRun;
    const int64_t i =
        SplitOff(block, down) * kHeight + threadIdx.x / kLanesAcross * (kNeighbours ? kRows : 1);
    return {block, i, j};
  }
};

inline bool HasContiguousRows(const Tensor& tensor) {
  const int64_t strides = tensor.row_stride | (tensor.batch > 1 ? tensor.batch_stride : 0);
  return tensor.col_stride == 1 && strides * BitsOf(tensor.type) % 8 == 0;
}

// The most bytes, up to 16, of which every row of such a tensor is a whole number of aligned units.
inline int UnitOf(const Tensor& tensor) {
  const int64_t strides =
      (tensor.rows > 1 ? tensor.row_stride : 0) | (tensor.batch > 1 ? tensor.batch_stride : 0);
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) | 16 |
                               BytesOf(tensor.type, strides) | BytesOf(tensor.type, tensor.cols));
}

// Whether all its runs are whole, and move in the widest units.
template <typename P>
bool IsWhole(const Tensor& tensor) {
  return tensor.cols % P::kRun == 0 &&
         UnitOf(tensor) >= std::min<int64_t>(16, BytesOf(tensor.type, P::kRun));
}

// A thread's runs in one tensor. What lies outside it reads as zero bytes and is not written.
// kWhole promises that IsWhole holds, which saves a sixth of a quantizer's time.
template <DataType kType, typename P, bool kWhole = false>
class PatchRuns {
 public:
  __device__ PatchRuns(const Tensor& tensor, int unit, const Run& first)
      : first_(static_cast<char*>(tensor.data) +
               tensor.Index(first.b, first.i, first.j) * kBits / 8),
        step_(tensor.row_stride * kBits / 8 * P::kRowStep),
        unit_(unit),
        rows_(first.j < tensor.cols ? RowsAmong(tensor.rows - first.i) : 0),
        cols_(std::min(first.Before(tensor.cols), int{P::kRun})) {}

  static constexpr DataType type() { return kType; }
  __device__ int rows() const { return rows_; }
  __device__ int cols() const { return cols_; }

  __device__ __forceinline__ void Load() {
    ForEachUnit(0, P::kRows, []<typename Unit>(const Unit* from, uint32_t* word, int shift) {
      const Unit unit = *from;
      if constexpr (sizeof(Unit) < 4) {
        *word |= uint32_t{unit} << shift;
      } else {
        std::memcpy(word, &unit, sizeof(unit));
      }
    });
  }

  __device__ __forceinline__ void Get(int row, float (&values)[P::kRun]) const {
    constexpr int kInWord = 32 / kBits;
#pragma unroll
    for (int n = 0; n < P::kRun; n += 2) {
      auto raw = [&](int at) { return words_[row][at / kInWord] >> at % kInWord * kBits; };
      if constexpr (IsFp8(kType)) {
        const float2 pair = __half22float2(
            __nv_cvt_fp8x2_to_halfraw2(raw(n), kType == DataType::kF8E4M3 ? __NV_E4M3 : __NV_E5M2));
        values[n] = pair.x;
        values[n + 1] = pair.y;
      } else {
        values[n] = Decode<float, kType>(raw(n));
        values[n + 1] = Decode<float, kType>(raw(n + 1));
      }
    }
  }

  __device__ __forceinline__ void Store(int row, const float (&values)[P::kRun]) {
    const auto encoded = EncodeRun<kType>(values);
    std::memcpy(words_[row], &encoded, kBytes);
    ForEachUnit(row, row + 1, []<typename Unit>(Unit* to, const uint32_t* word, int shift) {
      Unit unit;
      if constexpr (sizeof(Unit) < 4) {
        unit = *word >> shift;
      } else {
        std::memcpy(&unit, word, sizeof(unit));
      }
      *to = unit;
    });
  }

 private:
  static constexpr int kBits = BitsOf(kType);
  static constexpr int kBytes = P::kRun * kBits / 8;

  __device__ static int RowsAmong(int64_t left) {
    const int rows = std::clamp<int64_t>(left, 0, P::kRows * P::kRowStep);
    return (rows + P::kRowStep - 1) / P::kRowStep;
  }

  // For the rows from `begin` to `end`, calls `f(address, the word that it starts in, its place
  // there in bits)`.
  template <int kUnit = (kBytes < 16 ? kBytes : 16), typename F>
  __device__ __forceinline__ void ForEachUnit(int begin, int end, F&& f) {
    if constexpr (kUnit > std::max(kBits / 8, 1)) {
      if (!kWhole && unit_ < kUnit) return ForEachUnit<kUnit / 2>(begin, end, f);
    }
    using Unit = std::conditional_t<kUnit == 16, uint4, RawOf<8 * kUnit>>;
#pragma unroll
    for (int r = begin; r < end; ++r) {
#pragma unroll
      for (int at = 0; at < kBytes; at += kUnit) {
        if (r < rows_ && (kWhole || at == 0 || 8 * at < cols_ * kBits))
          f(reinterpret_cast<Unit*>(first_ + r * step_ + at), &words_[r][at / 4], at % 4 * 8);
      }
    }
  }

  char* first_;
  int64_t step_;
  int unit_;
  int rows_;
  int cols_;
  uint32_t words_[P::kRows][kBytes / 4] = {};
};

}  // namespace gemmd::kernels
