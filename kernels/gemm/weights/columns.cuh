// Brings a tile's weights and their scales from memory into registers, a slab at a time.
//
// A quad of lanes has two adjacent columns, and each lane loads its own part of them, so no warp
// waits for another. That is a quarter faster than a ring in shared memory. A lane loads the
// aligned vectors that cover its part, which works for any alignment. Nothing after a column's end
// is read: it becomes zeros.
#pragma once

#include "kernels/device/loose_bytes.cuh"
#include "kernels/gemm/weights/job.cuh"

namespace gemmd::kernels::weights {

// kRecipe is kNone for 8-bit weights with F32 scales or none.
template <Recipe kRecipe>
class Columns {
 public:
  static constexpr bool kFp4 = HasFp4Elements(kRecipe);
  static constexpr int kSlabBytes = kSlabDepth >> kFp4;
  static constexpr int kLaneWords = kSlabBytes / 16;

  // A lane's 32 weights of each column.
  struct Slab {
    uint32_t words[2][kLaneWords];
    uint32_t scales[2];
  };

  // The lane's first column in a tile.
  __device__ static int Own() { return threadIdx.x / 4 * 2; }

  // The last column stands in for those beyond it.
  __device__ __forceinline__ void Start(const Job& job, const Tile& tile, int slab) {
    const ScaledTensor& weights = job.WeightsOf(tile);
    const Tensor& elements = weights.elements;
    const Recipe recipe = kRecipe == Recipe::kNone ? weights.recipe : kRecipe;
    const int member = job.MemberOf(tile);
    const int k = slab * kSlabDepth + Ahead();
    const bool blocks = HasBlocks(recipe);
    const int block = blocks ? k >> DepthShift(recipe) : 0;
    left_ = elements.cols - slab * kSlabDepth;
    scaled_ = recipe != Recipe::kNone;
    scale_step_ = !blocks ? 0
                          : (kSlabDepth >> DepthShift(recipe)) * kScaleBytes *
                                (weights.swizzled ? kTileLines : weights.scales.col_stride);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int64_t col = std::min<int64_t>(tile.first_col + Own() + c, elements.rows - 1);
      next_[c] = static_cast<const char*>(elements.data) + (elements.Index(member, col, k) >> kFp4);
      next_scales_[c] = static_cast<const uint8_t*>(weights.scales.data) +
                        kScaleBytes * ScaleIndex(weights, member, col >> LineShift(recipe), block);
    }
    skewed_ = __any_sync(kAllLanes, (Skew(0) | Skew(1)) != 0);
  }

  // Starts to bring the next slab.
  __device__ __forceinline__ void Fetch() {
    if (left_ >= kSlabDepth + (skewed_ ? 16 << kFp4 : 0)) {
      FetchVectors();
    } else {
      FetchLastBytes();
      skewed_ = false;  // What is left after this is less than a slab.
    }
    left_ -= kSlabDepth;
#pragma unroll
    for (int c = 0; c < 2; ++c) next_[c] += kSlabBytes, next_scales_[c] += scale_step_;
  }

  // Asks the L2 cache for a later slab, in one instruction: each lane of a quad takes a column or
  // its scales. Scales that lie along k come with the earlier ones.
  __device__ __forceinline__ void Prefetch() const {
    constexpr int kAhead = 3;
    const bool second = threadIdx.x & 1, scales = threadIdx.x & 2;
    const void* address = (second ? next_[1] : next_[0]) + kAhead * kSlabBytes;
    if (scales) address = (second ? next_scales_[1] : next_scales_[0]) + kAhead * scale_step_;
    if (left_ >= (kAhead + 1) * kSlabDepth && (!scales || scale_step_ >= 32))
      asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }

  // The slab that was fetched last.
  __device__ __forceinline__ Slab Take() {
    Slab slab;
    if (skewed_) {
#pragma unroll
      for (int c = 0; c < 2; ++c) ShiftDown(words_[c], Skew(c));
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) {
#pragma unroll
      for (int w = 0; w < kLaneWords; ++w) slab.words[c][w] = words_[c][w];
      slab.scales[c] = scales_[c];
    }
    return slab;
  }

 private:
  static constexpr int kScaleBytes = kRecipe == Recipe::kNone ? 4 : 1;
  static constexpr int kVectors = kLaneWords / 4;

  // How far the lane's weights are from the start of a slab.
  __device__ static int Ahead() { return threadIdx.x % 4 * 32; }
  // How far after an aligned address they start.
  __device__ int Skew(int c) const { return reinterpret_cast<uintptr_t>(next_[c]) % 16; }

  // `count` of the lane's weights exist, if that is under 32.
  __device__ __forceinline__ uint32_t LoadScales(int c, int count) const {
    const uint8_t* from = next_scales_[c];
    if constexpr (kRecipe == Recipe::kNone) {
      return scaled_ ? __ldg(reinterpret_cast<const uint32_t*>(from)) : __float_as_uint(1);
    } else {
      if (kRecipe == Recipe::kNvfp4 && count > 16)
        return __ldg(reinterpret_cast<const uint16_t*>(from));
      return count > 0 ? __ldg(from) : 0;
    }
  }

  __device__ __forceinline__ void FetchVectors() {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
#pragma unroll
      for (int v = 0; v <= kVectors; ++v) {
        if (v == kVectors && !skewed_) continue;
        uint32_t* to = words_[c] + 4 * v;
        asm volatile("ld.global.nc.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(next_[c] - Skew(c) + 16 * v));
      }
      scales_[c] = LoadScales(c, 32);
    }
  }

  __device__ __forceinline__ void FetchLastBytes() {
    const int count = left_ - Ahead();
#pragma unroll
    for (int c = 0; c < 2; ++c) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        LooseBytes<uint8_t> bytes;
        bytes.Fetch(next_[c] + 16 * v, std::clamp(((count + kFp4) >> kFp4) - 16 * v, 0, 16));
        const uint4 vector = bytes.Get();
        uint32_t* to = words_[c] + 4 * v;
        to[0] = vector.x, to[1] = vector.y, to[2] = vector.z, to[3] = vector.w;
      }
      scales_[c] = LoadScales(c, count);
    }
  }

  __device__ __forceinline__ static void ShiftDown(uint32_t (&words)[kLaneWords + 4], int bytes) {
#pragma unroll
    for (int w = 0; w < kLaneWords + 2; ++w) words[w] = bytes & 8 ? words[w + 2] : words[w];
#pragma unroll
    for (int w = 0; w < kLaneWords + 1; ++w) words[w] = bytes & 4 ? words[w + 1] : words[w];
#pragma unroll
    for (int w = 0; w < kLaneWords; ++w)
      words[w] = __funnelshift_r(words[w], words[w + 1], 8 * bytes);
  }

  uint32_t words_[2][kLaneWords + 4];
  uint32_t scales_[2];
  const char* next_[2];
  const uint8_t* next_scales_[2];
  int scale_step_;
  int left_;  // Elements from the next slab on.
  bool skewed_;
  bool scaled_;
};

}  // namespace gemmd::kernels::weights
