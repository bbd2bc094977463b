// What the kernels for tiny products share.
#pragma once

#include <cstdint>
#include <optional>

#include "common/ops/element_math.h"
#include "gemmd/ops.h"

namespace gemmd::kernels::tiny {

inline constexpr int kThreads = 256;
inline constexpr int kMostSide = 32;

// One matrix of every member. A and B are both seen as lines x k.
struct Matrices {
  void* first = nullptr;
  void* const* each = nullptr;  // If set, used instead of `first` and `batch_stride`.
  int64_t batch_stride = 0;
  int row_stride = 0;
  int col_stride = 0;
  int rows = 0;
  int cols = 0;
  int alignment = 0;  // In bytes, of each member's first element.

  constexpr explicit operator bool() const { return first != nullptr; }

  template <typename T>
  __device__ T* Of(int64_t member) const {
    return each ? static_cast<T*>(each[member]) : static_cast<T*>(first) + member * batch_stride;
  }

  constexpr bool along_rows() const { return col_stride == 1; }
  // Whether it is made of whole, aligned vectors of `count` elements.
  constexpr bool HasVectors(int count, int element_bytes) const {
    const int length = along_rows() ? cols : rows;
    const int ld = along_rows() ? row_stride : col_stride;
    return (along_rows() || row_stride == 1) && (length | ld) % count == 0 &&
           alignment >= count * element_bytes;
  }
};

struct Batch {
  Matrices a, b, c, d;
  int64_t count;
  double alpha;
  double beta;
  float narrow_alpha = static_cast<float>(alpha);
  float narrow_beta = static_cast<float>(beta);

  constexpr int m() const { return d.rows; }
  constexpr int n() const { return d.cols; }
  constexpr int k() const { return a.cols; }

  // Element (i, j) of a member's D, from its sum.
  template <DataType kType, typename Acc>
  __device__ __forceinline__ Acc Finish(int64_t member, int i, int j, Acc sum) const {
    constexpr bool kWide = sizeof(Acc) == sizeof(double);
    sum = Weighted<Acc>(kWide ? alpha : narrow_alpha, sum);
    if (!c) return sum;
    const auto raw = c.Of<RawOf<BitsOf(kType)>>(member)[i * c.row_stride + j * c.col_stride];
    return sum + Weighted<Acc>(kWide ? beta : narrow_beta, Decode<Acc, kType>(raw));
  }
};

template <DataType kType>
using AccOf = std::conditional_t<kType == DataType::kF64, double, float>;

// Divides numbers below 2^16 by one that is at most 2^12.
class Divisor {
 public:
  explicit Divisor(int value = 1) : value_(value), reciprocal_(CeilDiv(int64_t{1} << 31, value)) {}

  __host__ __device__ int value() const { return value_; }
  // Returns the remainder.
  __device__ int SplitOff(int& n) const {
    const int whole = n;
    n = __umulhi(2 * whole, reciprocal_);
    return whole - n * value_;
  }

 private:
  int value_;
  uint32_t reciprocal_;
};

// tiny_spans.cu, for 16-bit types.
bool FitsAsSpans(const Batch& batch);
cudaError_t LaunchSpans(DataType type, const Batch& batch, cudaStream_t stream);

// tiny_staged.cu. No side is above kMostSide, here and in the next.
cudaError_t LaunchStaged(DataType type, const Batch& batch, cudaStream_t stream);

// tiny_tensor_cores.cu. Returns nothing, and launches nothing, unless the batch is made of vectors.
std::optional<cudaError_t> TryTensorCores(DataType type, const Batch& batch, cudaStream_t stream);

}  // namespace gemmd::kernels::tiny
