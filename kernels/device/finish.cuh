// The last step of every product: coefficients, bias, activation and stores.
#pragma once

#include "common/ops/element_math.h"
#include "gemmd/ops.h"
#include "kernels/device/runs.cuh"

namespace gemmd::kernels {

// Results are never FP8 or FP4, and are integers only in integer arithmetic.
template <typename Acc>
inline constexpr TypeSet kResultTypes = TypesWhere([](DataType type) {
  return std::is_integral_v<Acc> ? IsInteger(type) : IsWideFloat(type) || IsComplex(type);
});

// Turns a run of the product into results. Each pair of like steps is a loop that is not unrolled,
// so that the code for all types appears once.
template <TypeSet kSet = ~TypeSet{0}, typename Acc, int N>
__device__ __forceinline__ void FinishRun(const ops::Arithmetic<Tensor>& arithmetic,
                                          const ops::Results<Tensor>& results, const Run& run,
                                          Acc (&values)[N]) {
  const Acc alpha = ValueOf<Acc, kSet>(arithmetic.alpha, run.b);
#pragma unroll
  for (int n = 0; n < N; ++n) values[n] = Weighted(alpha, values[n]);

#pragma unroll 1
  for (int is_bias = 0; is_bias < 2; ++is_bias) {
    const Tensor& addend = is_bias ? results.bias : results.c;
    if (!addend) continue;
    const Acc weight = is_bias ? FromReal<Acc>(1) : ValueOf<Acc, kSet>(arithmetic.beta, run.b);
    Acc terms[N];
    LoadRun<kSet>(addend, run, terms);
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = values[n] + Weighted(weight, terms[n]);
  }

#pragma unroll 1
  for (int is_d = !results.pre_activation; is_d < 2; ++is_d) {
    if (is_d && arithmetic.activation != Activation::kNone) {
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] = Activate(arithmetic.activation, values[n]);
    }
    StoreRun<kResultTypes<Acc> & kSet>(is_d ? results.d : results.pre_activation, run, values);
  }
}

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

// Elements in a run: 32 bytes of accumulators, which also bounds the size of the unrolled code.
template <typename Acc>
inline constexpr int kRunLength = 32 / sizeof(Acc);

}  // namespace gemmd::kernels
