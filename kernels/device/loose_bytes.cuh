// Loads of up to sixteen bytes, padded with zeros.
#pragma once

#include <cstdint>

namespace gemmd::kernels {

// Starts to fill 16 bytes of shared memory, from an aligned address if `reads` and otherwise with
// zeros, as part of the current group of cuda_pipeline_primitives.h.
__device__ __forceinline__ void CopyAsync(uint32_t to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(reads ? 16 : 0)
               : "memory");
}
__device__ __forceinline__ void CopyAsync(void* to, const void* from, bool reads) {
  CopyAsync(__cvta_generic_to_shared(to), from, reads);
}

// From an address of any alignment. Asking and getting are separate steps, so that a thread can
// have several in flight. Addresses and counts are multiples of `sizeof(Unit)`. Nothing after the
// last byte is read; before the first, only the rest of its word.
template <typename Unit>
class LooseBytes {
 public:
  // Asks for `count` bytes, from 0 to 16.
  __device__ __forceinline__ void Fetch(const void* from, int count) {
    shift_ = reinterpret_cast<uintptr_t>(from) % 4;
    end_ = count > 0 ? shift_ + count : 0;
    const auto* words = reinterpret_cast<const uint32_t*>(static_cast<const char*>(from) - shift_);
#pragma unroll
    for (int w = 0; w < 4; ++w) words_[w] = 4 * w + 4 <= end_ ? __ldg(words + w) : 0;
    const auto* tail = reinterpret_cast<const Unit*>(words + end_ / 4);
#pragma unroll
    for (int u = 0; u < kTail; ++u) tail_[u] = u * sizeof(Unit) < end_ % 4 ? __ldg(tail + u) : 0;
  }

  // The bytes, followed by zeros.
  __device__ __forceinline__ uint4 Get() const {
    uint32_t tail = 0;
#pragma unroll
    for (int u = 0; u < kTail; ++u) tail |= tail_[u] << 8 * sizeof(Unit) * u;
    auto word = [&](int w) { return w == end_ / 4 ? tail : w < 4 ? words_[w] : 0; };
    auto shifted = [&](int w) { return __funnelshift_r(word(w), word(w + 1), 8 * shift_); };
    return {shifted(0), shifted(1), shifted(2), shifted(3)};
  }

 private:
  static constexpr int kTail = 4 / sizeof(Unit) - 1;

  uint32_t words_[4];
  uint32_t tail_[kTail];  // The part of a word that ends the bytes.
  uint32_t shift_;
  uint32_t end_;
};

}  // namespace gemmd::kernels
