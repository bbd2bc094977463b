// Tiny 16-bit products on tensor cores, straight from global memory.
// Work:   a warp owns several members, each padded with zeros to a square of 8, 16 or 32.
// Memory: a lane loads and stores vectors of W words, where the square's side is 8 W. Word w of
//         every lane's vector makes up fragment w, so index x of that fragment is the element
//         2 W (x / 2) + 2 w + x % 2. Rows are dealt to fragments by the same rule. All axes then
//         agree, and a matrix that is stored the other way round only needs its fragments
//         transposed.
#include <bit>

#include "kernels/device/grid.cuh"
#include "kernels/device/halves.cuh"
#include "kernels/device/lanes.cuh"
#include "kernels/gemm/tiny.cuh"

namespace gemmd::kernels::tiny {
namespace {

constexpr int kWarps = kThreads / 32;
// Enough for about 2 KB in flight for each warp.
template <int W>
constexpr int kMembersEach = W == 1 ? 8 : 4 / W;

template <int W>
struct alignas(4 * W) Words {
  uint32_t word[W];
};

// A lane's vectors in one matrix, as it is stored. With few bytes in a member, finding them must
// cost next to nothing.
template <int W>
class Places {
 public:
  __device__ explicit Places(const Matrices& matrices) {
    const bool as_is = matrices.along_rows();
    const int ld = as_is ? matrices.row_stride : matrices.col_stride;
#pragma unroll
    for (int f = 0; f < W; ++f) {
      const bool inside = first_col() < (as_is ? matrices.cols : matrices.rows) &&
                          row(f) < (as_is ? matrices.rows : matrices.cols);
      offsets_[f] = Kept(inside ? 2 * (row(f) * ld + first_col()) : 0);
      masks_[f] = inside ? UINT32_MAX : 0;
    }
  }

  __device__ static int first_col() { return threadIdx.x % 4 * 2 * W; }
  __device__ static int row(int fragment) {
    const int x = threadIdx.x % 32 / 4;
    return 2 * W * (x / 2) + 2 * fragment + x % 2;
  }
  __device__ bool Has(int fragment) const { return masks_[fragment] != 0; }

  // A lane that is outside loads the member's first vector, so that no load waits behind a branch.
  __device__ Words<W> Load(uintptr_t member, int fragment) const {
    return std::bit_cast<Words<W>>(__ldca(At(member, fragment)));
  }
  __device__ void ClearOutside(Words<W> (&square)[W]) const {
#pragma unroll
    for (int e = 0; e < W * W; ++e) square[e / W].word[e % W] &= masks_[e / W];
  }
  __device__ void Store(uintptr_t member, int fragment, const Words<W>& words) const {
    __stwb(At(member, fragment), std::bit_cast<Vector>(words));
  }

 private:
  using Vector = std::conditional_t<W == 1, uint32_t, std::conditional_t<W == 2, uint2, uint4>>;

  __device__ Vector* At(uintptr_t member, int fragment) const {
    return reinterpret_cast<Vector*>(member + offsets_[fragment]);
  }

  uint32_t offsets_[W];
  uint32_t masks_[W];
};

template <int W>
__device__ __forceinline__ void Transpose(Words<W> (&square)[W]) {
#pragma unroll
  for (int e = 0; e < W * W; ++e) {
    const int i = e / W, j = e % W;
    if (j < i) continue;
    const uint32_t turned = TransposeFragment(square[i].word[j]);
    if (j > i) square[i].word[j] = TransposeFragment(square[j].word[i]);
    square[j].word[i] = turned;
  }
}

// Stores a * b' for one member, if it is `wanted`. `finish(i, j, sum)` gives an element of D.
template <DataType kType, int W, typename Finish>
__device__ __forceinline__ void MultiplySquares(const Words<W> (&a)[W], const Words<W> (&b)[W],
                                                const Places<W>& in_d, uintptr_t d, bool wanted,
                                                Finish finish) {
  auto fragment = [](const Words<W>(&square)[W], int i, int j) {
    return i < W && j < W ? square[i].word[j] : 0;
  };
#pragma unroll
  for (int i = 0; i < W; i += 2) {
    float sums[W][4] = {};
#pragma unroll
    for (int p = 0; p < W; p += 2) {
#pragma unroll
      for (int j = 0; j < W; ++j) {
        MultiplyAdd<kType>(sums[j],
                           {fragment(a, i, p), fragment(a, i + 1, p), fragment(a, i, p + 1),
                            fragment(a, i + 1, p + 1)},
                           fragment(b, j, p), fragment(b, j, p + 1));
      }
    }
#pragma unroll
    for (int half = 0; half < 2 && half < W; ++half) {
      if (!wanted || !in_d.Has(i + half)) continue;
      auto element = [&](int j, int x) {
        return finish(in_d.row(i + half), in_d.first_col() + 2 * j + x, sums[j][2 * half + x]);
      };
      Words<W> packed;
#pragma unroll
      for (int j = 0; j < W; ++j) packed.word[j] = PackPair<kType>(element(j, 0), element(j, 1));
      in_d.Store(d, i + half, packed);
    }
  }
}

// kBare: alpha is 1 and there is no C.
template <DataType kType, int W, bool kBare>
__global__ void __launch_bounds__(kThreads, W == 1 && kBare ? 5
                                            : W == 4        ? 3
                                                            : 4)
    TensorCoreKernel(const __grid_constant__ Batch batch, int64_t blocks) {
  constexpr int kMembers = kMembersEach<W>;
  const Places<W> in_a(batch.a), in_b(batch.b), in_d(batch.d);
  AwaitEarlierKernels();
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t first = (block * kWarps + threadIdx.x / 32) * kMembers;
    const int count = std::clamp<int64_t>(batch.count - first, 0, kMembers);
    // Each lane finds one member. The last of the batch stands in for those beyond it.
    const int64_t own = std::min(first + threadIdx.x % kMembers, batch.count - 1);
    auto find = [own](const Matrices& matrices) {
      return reinterpret_cast<uintptr_t>(matrices.Of<uint16_t>(own));
    };
    const uintptr_t own_a = find(batch.a), own_b = find(batch.b), own_d = find(batch.d);
    Words<W> a[kMembers][W], b[kMembers][W];
#pragma unroll
    for (int u = 0; u < kMembers; ++u) {
      const uintptr_t left = __shfl_sync(kAllLanes, own_a, u),
                      right = __shfl_sync(kAllLanes, own_b, u);
#pragma unroll
      for (int f = 0; f < W; ++f) a[u][f] = in_a.Load(left, f), b[u][f] = in_b.Load(right, f);
    }
    auto prepare = [](const Matrices& matrices, const Places<W>& places,
                      Words<W>(&squares)[kMembers][W]) {
#pragma unroll
      for (auto& square : squares) places.ClearOutside(square);
      if (matrices.along_rows()) return;
#pragma unroll
      for (auto& square : squares) Transpose(square);
    };
    prepare(batch.a, in_a, a);
    prepare(batch.b, in_b, b);
#pragma unroll
    for (int u = 0; u < kMembers; ++u) {
      MultiplySquares<kType>(a[u], b[u], in_d, __shfl_sync(kAllLanes, own_d, u), u < count,
                             [&](int i, int j, float sum) {
                               return kBare ? sum : batch.Finish<kType>(first + u, i, j, sum);
                             });
    }
  }
}

template <int W>
std::optional<cudaError_t> TrySide(DataType type, const Batch& batch, cudaStream_t stream) {
  if (!batch.d.along_rows() || !batch.d.HasVectors(2 * W, 2) || !batch.a.HasVectors(2 * W, 2) ||
      !batch.b.HasVectors(2 * W, 2))
    return std::nullopt;
  const int64_t blocks = CeilDiv(batch.count, kWarps * kMembersEach<W>);
  constexpr void (*kKernels[2][2])(Batch, int64_t) = {
      {TensorCoreKernel<DataType::kBF16, W, false>, TensorCoreKernel<DataType::kBF16, W, true>},
      {TensorCoreKernel<DataType::kF16, W, false>, TensorCoreKernel<DataType::kF16, W, true>}};
  return LaunchBlocks<Start::kEarly>(kKernels[type == DataType::kF16][batch.alpha == 1 && !batch.c],
                                     blocks, kThreads, stream, batch, blocks);
}

}  // namespace

std::optional<cudaError_t> TryTensorCores(DataType type, const Batch& batch, cudaStream_t stream) {
  const int side = std::max({batch.m(), batch.n(), batch.k()});
  // The very smallest would leave most lanes idle.
  if (side > 32 || batch.m() * batch.n() * batch.k() <= 64) return std::nullopt;
  if (side <= 8) return TrySide<1>(type, batch, stream);
  return side <= 16 ? TrySide<2>(type, batch, stream) : TrySide<4>(type, batch, stream);
}

}  // namespace gemmd::kernels::tiny
