// A thread's unit of memory access: a run of N elements along a row.
//
// A run moves in vectors of up to 16 bytes where it is whole, contiguous and aligned, and element
// by element elsewhere. Elements outside the tensor read as 0 and are not written. A launch
// transposes its tensors beforehand if their columns are the contiguous axis.
//
// One run in flight for each thread does not keep memory busy, so most kernels take R runs at once.
// Those also share the work of finding their address and their type.
#pragma once

#include <cstdint>

#include "common/tensor/elements.h"
#include "common/tensor/numbers.h"
#include "kernels/device/grid.cuh"

namespace gemmd::kernels {

// Elements (b, i, j + n * step) for n < N. With a step of 1, j is a multiple of N. Where there are
// several runs, each starts `gap` columns after the last, which is a multiple of N too.
struct Run {
  int64_t b;
  int64_t i;
  int64_t j;
  int step = 1;
  int gap = 0;

  // How many columns lie between j and `end`, as far as any runs reach.
  __device__ __forceinline__ int Before(int64_t end) const {
    return static_cast<int>(std::clamp<int64_t>(end - j, 0, 1 << 30));
  }
  __device__ __forceinline__ int LeftIn(const Layout& layout) const {
    return i < layout.rows ? Before(layout.cols) : 0;
  }
  // How far element n of run r is from j.
  __device__ __forceinline__ int Offset(int r, int n) const { return r * gap + n * step; }
  __device__ __forceinline__ Run operator[](int r) const { return {b, i, j + r * gap, step, gap}; }
};

// The bits of a whole run, aligned for the widest access that it fills.
template <int kBits, int N>
struct alignas(kBits* N >= 128 ? 16 : kBits * N / 8) Vector {
  RawOf<kBits> raw[kBits == 4 ? N / 2 : N];

  // The address of element `first`, if runs from there on can move as vectors; else null.
  __device__ __forceinline__ static Vector* At(const Tensor& tensor, int64_t first,
                                               int64_t stride) {
    const int64_t offset = kBits == 4 ? first >> 1 : first * (kBits / 8);
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + offset;
    const bool fits = stride == 1 && address % alignof(Vector) == 0;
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

// Calls `f(values[r][n], r, n)` for each.
template <typename Value, int R, int N, typename F>
__device__ __forceinline__ void ForEachElement(Value (&values)[R][N], F&& f) {
#pragma unroll
  for (int r = 0; r < R; ++r) {
#pragma unroll
    for (int n = 0; n < N; ++n) f(values[r][n], r, n);
  }
}

// The hardware converts two floats at once.
template <DataType kType, typename Acc, int N>
__device__ __forceinline__ Vector<BitsOf(kType), N> EncodeRun(const Acc (&values)[N]) {
  constexpr bool kPairs = std::is_same_v<Acc, float>;
  Vector<BitsOf(kType), N> bits;
#pragma unroll
  for (int n = 0; n < N / 2; ++n) {
    const Acc low = values[2 * n], high = values[2 * n + 1];
    if constexpr (kType == DataType::kF4E2M1) {
      bits.raw[n] = Encode<kType>(low) | Encode<kType>(high) << 4;
    } else if constexpr (kPairs && IsFp8(kType)) {
      reinterpret_cast<uint16_t*>(bits.raw)[n] = __nv_cvt_float2_to_fp8x2(
          {low, high}, __NV_SATFINITE, kType == DataType::kF8E4M3 ? __NV_E4M3 : __NV_E5M2);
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

template <TypeSet kSet = ~TypeSet{0}, typename Acc, int R, int N>
__device__ __forceinline__ void LoadRuns(const Tensor& tensor, const Run& run,
                                         Acc (&values)[R][N]) {
  const int left = run.LeftIn(tensor);
  const int64_t first = tensor.Index(run.b, run.i, run.j);
  const int64_t stride = tensor.col_stride * run.step;
  WithWidth<kSet & kDecodable<Acc>>(tensor.type, [&]<int kBits, TypeSet kTypes>() {
    using Bits = Vector<kBits, N>;
    const Bits* source = Bits::At(tensor, first, stride);
    Bits vectors[R] = {};
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (source && run.Offset(r, 0) + N <= left) {
        Bits::Copy(&vectors[r], source + static_cast<unsigned>(r * run.gap) / N);
      } else if (run.Offset(r, 0) < left) {
        int64_t index = first + run.Offset(r, 0) * tensor.col_stride;
#pragma unroll
        for (int n = 0; n < N; ++n, index += stride) {
          if (run.Offset(r, n) >= left) continue;
          const auto raw = LoadRaw<kBits>(tensor.data, index);
          if constexpr (kBits == 4) {
            vectors[r].raw[n / 2] |= raw << n % 2 * 4;
          } else {
            vectors[r].raw[n] = raw;
          }
        }
      }
    }
    WithType<kTypes>(tensor.type, [&]<DataType kType>() {
      ForEachElement(values, [&](Acc& value, int r, int n) {
        value = Decode<Acc, kType>(LoadRaw<kBits>(vectors[r].raw, n));
        // E8M0 has no zero.
        if (kType == DataType::kF8E8M0 && run.Offset(r, n) >= left) value = Acc{};
      });
    });
  });
}

// An E2M1 tensor must be contiguous along the runs, and the step must be 1.
template <TypeSet kSet = ~TypeSet{0}, typename Acc, int R, int N>
__device__ __forceinline__ void StoreRuns(const Tensor& tensor, const Run& run,
                                          const Acc (&values)[R][N]) {
  const int left = run.LeftIn(tensor);
  const int64_t first = tensor.Index(run.b, run.i, run.j);
  const int64_t stride = tensor.col_stride * run.step;
  WithWidth<kSet & kEncodable<Acc>>(tensor.type, [&]<int kBits, TypeSet kTypes>() {
    constexpr int kShare = kBits == 4 ? 2 : 1;  // Elements in one item of the vector.
    using Bits = Vector<kBits, N>;
    Bits vectors[R];
    WithType<kTypes>(tensor.type, [&]<DataType kType>() {
#pragma unroll
      for (int r = 0; r < R; ++r) vectors[r] = EncodeRun<kType>(values[r]);
    });
    Bits* target = Bits::At(tensor, first, stride);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if (target && run.Offset(r, 0) + N <= left) {
        Bits::Copy(target + static_cast<unsigned>(r * run.gap) / N, &vectors[r]);
      } else if (run.Offset(r, 0) < left) {
        auto* item = static_cast<RawOf<kBits>*>(tensor.data) +
                     (first + run.Offset(r, 0) * tensor.col_stride) / kShare;
#pragma unroll
        for (int n = 0; n < N / kShare; ++n, item += stride) {
          if (run.Offset(r, n * kShare) < left) *item = vectors[r].raw[n];
        }
      }
    }
  });
}

template <TypeSet kSet = ~TypeSet{0}, typename Acc, int N>
__device__ __forceinline__ void LoadRun(const Tensor& tensor, const Run& run, Acc (&values)[N]) {
  LoadRuns<kSet>(tensor, run, reinterpret_cast<Acc(&)[1][N]>(values));
}

template <TypeSet kSet = ~TypeSet{0}, typename Acc, int N>
__device__ __forceinline__ void StoreRun(const Tensor& tensor, const Run& run,
                                         const Acc (&values)[N]) {
  StoreRuns<kSet>(tensor, run, reinterpret_cast<const Acc(&)[1][N]>(values));
}

// Loads values: for a quantized matrix, element * scale * multiplier in F32. N is at most 16.
template <typename Acc, int R, int N>
__device__ __forceinline__ void LoadRuns(const ScaledTensor& matrix, const Run& run,
                                         Acc (&values)[R][N]) {
  if constexpr (!std::is_integral_v<Acc>) {
    if (matrix.quantized()) {
      const int left = run.LeftIn(matrix.elements);
      // The scales are asked for first, so that their trip to memory overlaps the elements'.
      uint32_t first_scales[R] = {};
#pragma unroll
      for (int r = 0; r < R; ++r) {
        if (run.Offset(r, 0) < left) first_scales[r] = ScaleBitsOf(matrix, run.b, run.i, run[r].j);
      }
      const float multiplier = MultiplierOf(matrix, run.b);
      float elements[R][N];
      LoadRuns<kQuantizedTypes>(matrix.elements, run, elements);
      if (run.step == 1 && (!matrix.columnwise || LineShift(matrix.recipe) != 0)) {
        ForEachElement(elements, [&](float& x, int r, int) {
          x *= DecodeScale(matrix.recipe, first_scales[r]);
        });
      } else {
#pragma unroll 1
        for (int e = 0; e < R * N; ++e) {
          const int offset = run.Offset(e / N, e % N);
          const float scale = offset < left ? ScaleOf(matrix, run.b, run.i, run.j + offset) : 0;
          ForEachElement(elements, [&](float& x, int r, int n) { x *= r * N + n == e ? scale : 1; });
        }
      }
      ForEachElement(values, [&](Acc& value, int r, int n) {
        value = FromReal<Acc>(run.Offset(r, n) < left ? elements[r][n] * multiplier : 0);
      });
      return;
    }
  }
  LoadRuns(matrix.elements, run, values);
}

template <typename Acc, int N>
__device__ __forceinline__ void LoadRun(const ScaledTensor& matrix, const Run& run,
                                        Acc (&values)[N]) {
  LoadRuns(matrix, run, reinterpret_cast<Acc(&)[1][N]>(values));
}

}  // namespace gemmd::kernels
