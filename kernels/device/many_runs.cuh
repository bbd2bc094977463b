// Several runs at once: R runs of N elements.
//
// One run in flight for each thread does not keep memory busy, and the code that copes with its
// every edge costs as much as the access. So with R above 1 there are no edges: the launch has seen
// to it that each run is an aligned vector or lies outside. If a tensor does not allow that, N is
// 1, which suits any strides. Neither form takes E2M1 or E8M0. With R = 1 these are LoadRun and
// StoreRun.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "kernels/device/runs.cuh"

namespace gemmd::kernels {

// Whether runs of N elements can move as vectors, or repeat one element.
template <int N>
bool HasWholeRuns(const Tensor& tensor) {
  if (!tensor) return true;
  const int64_t strides =
      (tensor.rows > 1 ? tensor.row_stride : 0) | (tensor.batch > 1 ? tensor.batch_stride : 0);
  const uintptr_t low_bits =
      reinterpret_cast<uintptr_t>(tensor.data) | BytesOf(tensor.type, strides);
  return tensor.cols % N == 0 && (tensor.col_stride == 0 ||
                                  (tensor.col_stride == 1 &&
                                   low_bits % std::min<int64_t>(16, BytesOf(tensor.type, N)) == 0));
}

// Calls `f.template operator()<N, R>()` with the form of kElements elements that suits `tensors`.
template <int kElements, int N = 8, typename F>
cudaError_t WithRunsFor(std::initializer_list<Tensor> tensors, F&& f) {
  return std::ranges::all_of(tensors, HasWholeRuns<N>) ? f.template operator()<N, kElements / N>()
                                                       : f.template operator()<1, kElements>();
}

// The same with a third form between those two, which halves the accesses to rows of even length.
template <int kElements, typename F>
cudaError_t WithRunsOrPairsFor(std::initializer_list<Tensor> tensors, F&& f) {
  return std::ranges::all_of(tensors, HasWholeRuns<8>) ? f.template operator()<8, kElements / 8>()
                                                       : WithRunsFor<kElements, 2>(tensors, f);
}

// Calls `f(values[r][n], r, n)` for each.
template <typename Value, int R, int N, typename F>
__device__ __forceinline__ void ForEachElement(Value (&values)[R][N], F&& f) {
#pragma unroll
  for (int r = 0; r < R; ++r) {
#pragma unroll
    for (int n = 0; n < N; ++n) f(values[r][n], r, n);
  }
}

// Calls `f(r, address)` for each of R runs that lies inside `tensor`.
template <int kBits, int R, int N, typename F>
__device__ __forceinline__ void ForEachAddress(const Tensor& tensor, const Run& run, F&& f) {
  int left = run.i < tensor.rows ? run.Before(tensor.cols) : 0;
  auto* address = static_cast<RawOf<kBits>*>(tensor.data) + tensor.Index(run.b, run.i, run.j);
  const int64_t gap = N > 1 ? run.gap : run.gap * tensor.col_stride;
#pragma unroll
  for (int r = 0; r < R; ++r, left -= run.gap, address += gap) {
    if (left > 0) f(r, reinterpret_cast<Vector<kBits, N>*>(address));
  }
}

template <TypeSet kSet = ~TypeSet{0}, typename Acc, int R, int N>
__device__ __forceinline__ void LoadRuns(const Tensor& tensor, const Run& run,
                                         Acc (&values)[R][N]) {
  constexpr TypeSet kWhole = kSet & kDecodable<Acc> & ~kTypesOfWidth<4>;
  if constexpr (R == 1) {
    LoadRun<kSet>(tensor, run, values[0]);
  } else if (N > 1 && tensor.col_stride == 0) {
    const Acc value = run.i < tensor.rows ? Load<Acc, kWhole>(tensor, run.b, run.i, 0) : Acc{};
    const int left = run.Before(tensor.cols);
    ForEachElement(values, [&](Acc& x, int r, int) { x = r * run.gap < left ? value : Acc{}; });
  } else {
    WithWidth<kWhole>(tensor.type, [&]<int kBits, TypeSet kTypes>() {
      using Bits = Vector<kBits, N>;
      Bits vectors[R] = {};
      ForEachAddress<kBits, R, N>(tensor, run,
                                  [&](int r, const Bits* from) { Bits::Copy(&vectors[r], from); });
      WithType<kTypes>(tensor.type, [&]<DataType kType>() {
        ForEachElement(values,
                       [&](Acc& x, int r, int n) { x = Decode<Acc, kType>(vectors[r].raw[n]); });
      });
    });
  }
}

// With R above 1, `matrix` is not quantized.
template <TypeSet kSet = ~TypeSet{0}, typename Acc, int R, int N>
__device__ __forceinline__ void LoadRuns(const ScaledTensor& matrix, const Run& run,
                                         Acc (&values)[R][N]) {
  if constexpr (R == 1) {
    LoadRun(matrix, run, values[0]);
  } else {
    LoadRuns<kSet>(matrix.elements, run, values);
  }
}

template <TypeSet kSet = ~TypeSet{0}, typename Acc, int R, int N>
__device__ __forceinline__ void StoreRuns(const Tensor& tensor, const Run& run,
                                          const Acc (&values)[R][N]) {
  if constexpr (R == 1) {
    StoreRun<kSet>(tensor, run, values[0]);
  } else {
    constexpr TypeSet kWhole = kSet & kEncodable<Acc> & ~kTypesOfWidth<4>;
    WithWidth<kWhole>(tensor.type, [&]<int kBits, TypeSet kTypes>() {
      using Bits = Vector<kBits, N>;
      Bits vectors[R];
      WithType<kTypes>(tensor.type, [&]<DataType kType>() {
#pragma unroll
        for (int r = 0; r < R; ++r) vectors[r] = EncodeRun<kType>(values[r]);
      });
      ForEachAddress<kBits, R, N>(tensor, run,
                                  [&](int r, Bits* to) { Bits::Copy(to, &vectors[r]); });
    });
  }
}

// The types for which the forms with several runs are compiled.
inline constexpr TypeSet kCommonFloats = kWideFloats & ~kTypesOfWidth<64>;

template <TypeSet kSet>
bool AreAllIn(std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(
      tensors, [](const Tensor& t) { return !t || (kSet >> static_cast<int>(t.type) & 1) != 0; });
}

}  // namespace gemmd::kernels
