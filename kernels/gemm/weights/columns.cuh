// Brings a tile's weights and their scales from memory into registers, a slab at a time.
//
// A quad of lanes has two adjacent columns, and a ring of its own in shared memory, so no warp
// waits for another. It copies the aligned vectors that cover a slab, and the aligned word around
// each scale, which works for any alignment. Nothing after a column's end is read: it becomes zeros.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/gemm/weights/job.cuh"

namespace gemmd::kernels::weights {

// kRecipe is kNone for 8-bit weights with F32 scales or none.
template <Recipe kRecipe>
class Columns {
 public:
  static constexpr bool kFp4 = HasFp4Elements(kRecipe);
  static constexpr int kSlabBytes = kSlabDepth >> kFp4;
  static constexpr int kLaneWords = kSlabBytes / 16;
  // A quad's part of a stage: each column with a spare vector, then each lane's two scales. The
  // length staggers the banks.
  static constexpr int kColumnBytes = kSlabBytes + 16;
  static constexpr int kQuadBytes = 2 * kColumnBytes + 32 + (kFp4 ? 0 : 16);
  static constexpr int kStageBytes = kThreads / 4 * kQuadBytes;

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
    const int member = job.MemberOf(tile), lane = threadIdx.x % 4;
    const int k = slab * kSlabDepth;
    const bool blocks = HasBlocks(recipe);
    const int block = blocks ? (k + 32 * lane) >> DepthShift(recipe) : 0;
    left_ = elements.cols - k;
    scaled_ = recipe != Recipe::kNone;
    scale_step_ = !blocks ? 0
                          : (kSlabDepth >> DepthShift(recipe)) * kScaleBytes *
                                (weights.swizzled ? kTileLines : weights.scales.col_stride);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int64_t col = std::min<int64_t>(tile.first_col + Own() + c, elements.rows - 1);
      const auto first = reinterpret_cast<uintptr_t>(elements.data) +
                         (elements.Index(member, col, k) >> kFp4);
      const auto scale = reinterpret_cast<uintptr_t>(weights.scales.data) +
                         kScaleBytes * ScaleIndex(weights, member, col >> LineShift(recipe), block);
      skews_[c] = first % 16;
      next_[c] = first - skews_[c] + 16 * lane;
      scale_skews_[c] = kRecipe == Recipe::kNone ? 0 : scale % 4;
      next_scales_[c] = scale - scale_skews_[c];
    }
    skewed_ = __any_sync(kAllLanes, (skews_[0] | skews_[1]) != 0);
  }

  // Starts to bring the next slab, as part of the current group of copies.
  __device__ __forceinline__ void Fetch(uint32_t stage) {
    left_ > 2 * kSlabDepth ? Copy<false>(stage) : Copy<true>(stage);
    left_ -= kSlabDepth;
#pragma unroll
    for (int c = 0; c < 2; ++c) next_[c] += kSlabBytes, next_scales_[c] += scale_step_;
  }

  // Once the whole warp has seen its copies to this stage end.
  __device__ __forceinline__ Slab Take(uint32_t stage) const {
    const uint32_t quad = stage + threadIdx.x / 4 * kQuadBytes, lane = threadIdx.x % 4;
    Slab slab;
    uint32_t words[2][kLaneWords + 4];
    auto load = [&](int c, int v) {
      uint32_t* to = words[c] + 4 * v;
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(quad + c * kColumnBytes + 4 * kLaneWords * lane + 16 * v)
                   : "memory");
    };
#pragma unroll
    for (int v = 0; v < kLaneWords / 2; ++v) load(v % 2, v / 2);
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(slab.scales[0]), "=r"(slab.scales[1])
                 : "r"(quad + 2 * kColumnBytes + 8 * lane)
                 : "memory");
    if (skewed_) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        load(c, kLaneWords / 4);
        ShiftDown(words[c], skews_[c]);
      }
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) {
#pragma unroll
      for (int w = 0; w < kLaneWords; ++w) slab.words[c][w] = words[c][w];
      if constexpr (kRecipe == Recipe::kNone) {
        if (!scaled_) slab.scales[c] = __float_as_uint(1);
      } else {
        slab.scales[c] = slab.scales[c] >> 8 * scale_skews_[c] & (1 << 8 * kLaneScales) - 1;
      }
    }
    return slab;
  }

 private:
  static constexpr int kScaleBytes = kRecipe == Recipe::kNone ? 4 : 1;
  static constexpr int kLaneScales = kRecipe == Recipe::kNvfp4 ? 2 : 1;

  // Near the end, reads only `count` bytes if that is fewer, and fills the rest with zeros.
  template <bool kNearEnd, int kBytes>
  __device__ __forceinline__ static void CopyBytes(uint32_t to, uintptr_t from, int count) {
    count = kNearEnd ? std::clamp(count, 0, kBytes) : kBytes;
    if constexpr (kBytes == 16) {
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                   "r"(count)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(count)
                   : "memory");
    }
  }

  template <bool kNearEnd>
  __device__ __forceinline__ void Copy(uint32_t stage) const {
    const uint32_t quad = stage + threadIdx.x / 4 * kQuadBytes;
    const int lane = threadIdx.x % 4;
    // An F32 scale serves the whole quad.
    const int scales = kRecipe == Recipe::kNone
                           ? 1
                           : std::clamp((left_ - 32 * lane + 32 / kLaneScales - 1) /
                                            (32 / kLaneScales),
                                        0, int{kLaneScales});
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int bytes = ((left_ + kFp4) >> kFp4) + skews_[c] - 16 * lane;
#pragma unroll
      for (int at = 0; at <= kSlabBytes; at += 64) {
        if (at < kSlabBytes || (skewed_ && lane == 0))
          CopyBytes<kNearEnd, 16>(quad + c * kColumnBytes + 16 * lane + at, next_[c] + at,
                                  bytes - at);
      }
      if (kRecipe != Recipe::kNone || scaled_)
        CopyBytes<kNearEnd, 4>(quad + 2 * kColumnBytes + 8 * lane + 4 * c, next_scales_[c],
                               scales > 0 ? scale_skews_[c] + scales * kScaleBytes : 0);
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

  uintptr_t next_[2];
  uintptr_t next_scales_[2];
  int skews_[2];  // How far after an aligned address each column and its scale start.
  int scale_skews_[2];
  int scale_step_;
  int left_;  // Elements from the next slab on.
  bool skewed_;
  bool scaled_;
};

}  // namespace gemmd::kernels::weights
