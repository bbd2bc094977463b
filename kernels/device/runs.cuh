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
  int gap = 0;  // Where a thread has several runs, how far apart they start.

  __device__ __forceinline__ Run operator[](int r) const { return {b, i, j + r * gap, step, gap}; }
  // How far element n of run r is from j.
  __device__ __forceinline__ int Offset(int r, int n) const { return r * gap + n * step; }
  // How many columns lie between j and `end`, as far as any runs reach.
  __device__ __forceinline__ int Before(int64_t end) const {
    return static_cast<int>(std::clamp<int64_t>(end - j, 0, 1 << 30));
  }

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

// Up to eight elements, with the first in the lowest bits.
template <int N, typename Acc>
__device__ __forceinline__ uint32_t EncodeE2M1Word(const Acc* values) {
  uint32_t magnitudes = 0, signs = 0;
#pragma unroll
  for (int n = N - 1; n >= 0; --n) {
    const float x = RoundToOdd(values[n]);
    magnitudes = 16 * magnitudes + MagnitudeAsE2M1(x);
    signs = __funnelshift_l(SignAsE2M1(x), signs, 4);
  }
  return magnitudes | (signs & 0x88888888);
}

// The hardware converts two floats at once.
template <DataType kType, typename Acc, int N>
__device__ __forceinline__ Vector<BitsOf(kType), N> EncodeRun(const Acc (&values)[N]) {
  constexpr bool kPairs = std::is_same_v<Acc, float>;
  Vector<BitsOf(kType), N> bits;
  if constexpr (N == 1) bits.raw[0] = Encode<kType>(values[0]);
#pragma unroll
  for (int n = 0; n < N / 2; ++n) {
    const Acc low = values[2 * n], high = values[2 * n + 1];
    if constexpr (kType == DataType::kF4E2M1) {
      constexpr int kInWord = std::min(N, 8);
      if (2 * n % kInWord == 0)
        reinterpret_cast<RawOf<4 * kInWord>*>(bits.raw)[2 * n / kInWord] =
            EncodeE2M1Word<kInWord>(values + 2 * n);
    } else if constexpr (kPairs && IsFp8(kType)) {
      reinterpret_cast<uint16_t*>(bits.raw)[n] = __nv_cvt_float2_to_fp8x2(
          {low, high}, __NV_SATFINITE, kType == DataType::kF8E4M3 ? __NV_E4M3 : __NV_E5M2);
    } else if constexpr (kPairs && kType == DataType::kI8) {
      // As Encode, without its branches: this conversion saturates, and makes NaN 0.
      bits.raw[2 * n] = min(max(__float2int_rz(low), -128), 127);
      bits.raw[2 * n + 1] = min(max(__float2int_rz(high), -128), 127);
    } else if constexpr (kPairs && kType == DataType::kBF16) {
      reinterpret_cast<__nv_bfloat162*>(bits.raw)[n] = __floats2bfloat162_rn(low, high);
    } else if constexpr (kPairs && kType == DataType::kF16) {
      reinterpret_cast<__half2*>(bits.raw)[n] = __floats2half2_rn(low, high);
    } else {
      bits.raw[2 * n] = Encode<kType>(low);
      bits.raw[2 * n + 1] = Encode<kType>(high);
    }
  }
  return bits;
}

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
    WithType<kTypes>(tensor.type, [&]<DataType kType>() { vector = EncodeRun<kType>(values); });
    if (auto* target = vector.At(tensor, first, stride, count)) return vector.Copy(target, &vector);
    auto* items = static_cast<RawOf<kBits>*>(tensor.data) + first / kShare;
#pragma unroll
    for (int n = 0; n < N / kShare; ++n) {
      if (n * kShare < count) items[n * stride] = vector.raw[n];
    }
  });
}

// Starts to bring some contiguous elements of row i into the L2 cache, if it exists.
__device__ __forceinline__ void Prefetch(const Tensor& tensor, int64_t b, int64_t i, int64_t begin,
                                         int64_t end) {
#if __CUDA_ARCH__ >= 900
  if (!tensor || tensor.col_stride != 1 || i >= tensor.rows) return;
  auto address = [&](int64_t j) {
    return reinterpret_cast<int64_t>(tensor.data) + BytesOf(tensor.type, tensor.Index(b, i, j));
  };
  const int64_t first = (address(begin) + 15) & ~15, bytes = (address(end) - first) & ~15;
  if (bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(int(bytes)));
#endif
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

}  // namespace gemmd::kernels
