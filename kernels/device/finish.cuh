// The last step of every product: coefficients, bias, activation and stores.
#pragma once

#include "common/ops/element_math.h"
#include "gemmd/ops.h"
#include "kernels/device/many_runs.cuh"

namespace gemmd::kernels {

// Results are never FP8 or FP4, and are integers only in integer arithmetic.
template <typename Acc>
inline constexpr TypeSet kResultTypes = TypesWhere([](DataType type) {
  return std::is_integral_v<Acc> ? IsInteger(type) : IsWideFloat(type) || IsComplex(type);
});

// Calls `f.template operator()<value>()`, for a `value` from kFirst to kLast. A loop inside `f`
// then has no branches on it.
template <auto kFirst, auto kLast, typename F>
__device__ __forceinline__ void WithEnum(decltype(kFirst) value, F&& f) {
  using Enum = decltype(kFirst);
  constexpr int kMiddle = (static_cast<int>(kFirst) + static_cast<int>(kLast)) / 2;
  if constexpr (kFirst == kLast) {
    f.template operator()<kFirst>();
  } else if (static_cast<int>(value) <= kMiddle) {
    WithEnum<kFirst, static_cast<Enum>(kMiddle)>(value, f);
  } else {
    WithEnum<static_cast<Enum>(kMiddle + 1), kLast>(value, f);
  }
}

// Turns runs of the product into results. Each pair of like steps is a loop that is not unrolled,
// so that the code for all types appears once.
template <TypeSet kSet = ~TypeSet{0}, typename Acc, int R, int N>
__device__ __forceinline__ void FinishRuns(const ops::Arithmetic<Tensor>& arithmetic,
                                           const ops::Results<Tensor>& results, const Run& run,
                                           Acc (&values)[R][N]) {
  const Acc alpha = ValueOf<Acc, kSet>(arithmetic.alpha, run.b);
  ForEachElement(values, [&](Acc& x, int, int) { x = Weighted(alpha, x); });

#pragma unroll 1
  for (int is_bias = 0; is_bias < 2; ++is_bias) {
    const Tensor& addend = is_bias ? results.bias : results.c;
    if (!addend) continue;
    const Acc weight = is_bias ? FromReal<Acc>(1) : ValueOf<Acc, kSet>(arithmetic.beta, run.b);
    Acc terms[R][N];
    LoadRuns<kSet>(addend, run, terms);
    ForEachElement(values, [&](Acc& x, int r, int n) { x = x + Weighted(weight, terms[r][n]); });
  }

#pragma unroll 1
  for (int is_d = !results.pre_activation; is_d < 2; ++is_d) {
    WithEnum<Activation::kNone, Activation::kSilu>(
        is_d ? arithmetic.activation : Activation::kNone, [&]<Activation kActivation>() {
          ForEachElement(values, [](Acc& x, int, int) { x = Activate(kActivation, x); });
        });
    StoreRuns<kResultTypes<Acc> & kSet>(is_d ? results.d : results.pre_activation, run, values);
  }
}

template <TypeSet kSet = ~TypeSet{0}, typename Acc, int N>
__device__ __forceinline__ void FinishRun(const ops::Arithmetic<Tensor>& arithmetic,
                                          const ops::Results<Tensor>& results, const Run& run,
                                          Acc (&values)[N]) {
  FinishRuns<kSet>(arithmetic, results, run, reinterpret_cast<Acc(&)[1][N]>(values));
}

// Elements in a run: 32 bytes of accumulators, which also bounds the size of the unrolled code.
template <typename Acc>
inline constexpr int kRunLength = 32 / sizeof(Acc);

}  // namespace gemmd::kernels
