// An F32 value is exactly the sum of three BF16 pieces, and six of the nine products of pieces give
// all that F32 keeps of a product. An operand that BF16 holds is one piece, and leaves three.
// Work:     one pass writes the pieces. Then a block owns a 128 x 128 tile: one warp loads slabs
//           of k into a ring, and two warp groups multiply 64 rows each.
// Accuracy: tensor cores truncate their sums. So they sum only one slab, smallest pieces first, and
//           the slabs are added in ordinary arithmetic.
// Edges:    the pieces of an infinity, a NaN or a value of extreme size would give another result
//           than the value. The first pass marks the bands that hold one, and the general kernel
//           computes their tiles.
#include <array>

#include "gemmd/kernels/split_gemm.h"
#include "kernels/device/finish.cuh"
#include "kernels/device/halves.cuh"
#include "kernels/device/run_grid.cuh"
#include "kernels/gemm/forms.h"
#include "kernels/gemm/hopper.cuh"
#include "kernels/gemm/marked_bands.h"

namespace gemmd::kernels {
namespace {

using namespace hopper;
using enum DataType;

constexpr int kPieces = 3;
constexpr int kTile = MarkedBands::kLines;
constexpr int kDepth = kBoxRowBytes / 2;
constexpr int kMultipliers = 2 * kGroupThreads;
constexpr int kThreads = kMultipliers + 32;
// Tiles run down bands of this many, so that those in flight share their operands in the L2 cache.
constexpr int kBand = 12;

// Below the first, a value's last piece underflows. From the second on, products of pieces could
// overflow with opposite signs.
constexpr float kLeastSplit = 0x1p-110F;
constexpr float kMostSplit = 0x1p52F;

constexpr int kRun = 8;
constexpr TypeSet kOperandTypes = kCommonFloats | kQuantizedTypes;

__global__ void __launch_bounds__(RunGrid<kRun>::kThreads)
    SplitKernel(const __grid_constant__ ScaledTensor input, const __grid_constant__ Tensor pieces,
                int count, uint8_t* marks, bool rows_are_lines, const RunGrid<kRun> grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](const Run& run) {
    if (run.j >= pieces.cols) return;
    float rest[kRun];
    LoadRun<kOperandTypes>(input, run, rest);
    bool splits = true;
#pragma unroll
    for (const float x : rest)
      splits &= x == 0 || (fabsf(x) >= kLeastSplit && fabsf(x) < kMostSplit);
    if (!splits) marks[(rows_are_lines ? run.i : run.j) / kTile] = 1;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece == count) return;
      uint32_t words[kRun / 2];
#pragma unroll
      for (int w = 0; w < kRun / 2; ++w) {
        words[w] = PackPair<kBF16>(rest[2 * w], rest[2 * w + 1]);
        rest[2 * w] -= __uint_as_float(words[w] << 16);
        rest[2 * w + 1] -= __uint_as_float(words[w] & 0xFFFF0000);
      }
      *reinterpret_cast<uint4*>(static_cast<uint16_t*>(pieces.data) +
                                pieces.Index(piece, run.i, run.j)) = {words[0], words[1], words[2],
                                                                      words[3]};
    }
  });
}

struct Job {
  CUtensorMap a;
  CUtensorMap b;
  ops::Arithmetic<Tensor> arithmetic;
  ops::Results<Tensor> results;
  std::array<Tensor, 2> factors;  // Optional, m x n: the scales that the single piece leaves out.
  MarkedBands marked;
  int slabs;
  int down;
  int across;
};

template <int kOfA, int kOfB>
struct Shared {
  static constexpr int kAPieces = kOfA, kBPieces = kOfB;
  static constexpr int kStages = 4 * kPieces / (kOfA + kOfB);
  using Piece = char[2][kPanelBytes];
  struct Stage {
    Piece a[kOfA];
    Piece b[kOfB];
  };

  union {
    Stage stages[kStages];
    float tile[kTile][kTile + 8];
  };
  Barrier full[kStages];
  Barrier empty[kStages];
};

template <bool kAAlongK, bool kBAlongK, typename S>
__device__ __forceinline__ void LoadSlabs(const Job& job, int first_row, int first_col, S& shared) {
  for (int slab = 0; slab < job.slabs; ++slab) {
    const int s = slab % S::kStages;
    shared.empty[s].wait(slab / S::kStages % 2 ^ 1);
    shared.full[s].arrive_and_expect_tx(sizeof(typename S::Stage));
#pragma unroll
    for (int e = 0; e < 2 * S::kAPieces; ++e) {
      LoadPanel<kAAlongK>(job.a, e / 2, first_row + e % 2 * kPanelLines, slab * kDepth,
                          shared.stages[s].a[e / 2][e % 2], shared.full[s]);
    }
#pragma unroll
    for (int e = 0; e < 2 * S::kBPieces; ++e) {
      LoadPanel<kBAlongK>(job.b, e / 2, first_col + e % 2 * kPanelLines, slab * kDepth,
                          shared.stages[s].b[e / 2][e % 2], shared.full[s]);
    }
  }
}

template <bool kAAlongK, bool kBAlongK, typename S>
__device__ __forceinline__ void MultiplySlabs(int slabs, S& shared, float (&sums)[kTile / 2]) {
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  float part[kTile / 2] = {};
  if (S::kStages > 2) BeginTurns(group);
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    const int s = slab % S::kStages;
    const uint32_t a = cute::cast_smem_ptr_to_uint(shared.stages[s].a[0][group]);
    const uint32_t b = cute::cast_smem_ptr_to_uint(shared.stages[s].b);
    shared.full[s].wait(slab / S::kStages % 2);
    if (S::kStages > 2) AwaitTurn(group);
    RunProducts<kTile / 2>(part, [&] {
      bool add = false;
#pragma unroll
      for (int order = kPieces - 1; order >= 0; --order) {
#pragma unroll
        for (int piece = 0; piece <= order; ++piece) {
          if (piece >= S::kAPieces || order - piece >= S::kBPieces) continue;
          MultiplyPanels<kBF16, kTile, kAAlongK, kBAlongK>(
              a + piece * sizeof(typename S::Piece),
              b + (order - piece) * sizeof(typename S::Piece), part, std::exchange(add, true));
        }
      }
      if (S::kStages > 2) PassTurn(group);
    });
    if (threadIdx.x % 32 == 0) shared.empty[s].arrive();
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) sums[i] += part[i];
  }
}

// Calls `f.template operator()<a, b>()`.
template <typename F>
__device__ __forceinline__ void WithOrders(bool a, bool b, F f) {
  if (a) {
    b ? f.template operator()<true, true>() : f.template operator()<true, false>();
  } else {
    b ? f.template operator()<false, true>() : f.template operator()<false, false>();
  }
}

template <typename S>
__global__ void __launch_bounds__(kThreads, 1)
    SplitGemmKernel(const __grid_constant__ Job job, bool a_along_k, bool b_along_k) {
  S& shared = SharedMemory<S>();
  const int band_top = blockIdx.x / (kBand * job.across) * kBand;
  const int within = blockIdx.x - band_top * job.across;
  const int height = min(kBand, job.down - band_top);
  const int first_row = (band_top + within % height) * kTile;
  const int first_col = within / height * kTile;
  if (job.marked.Has(first_row, first_col)) return;

  if (threadIdx.x < S::kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kMultipliers / 32);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (threadIdx.x >= kMultipliers) {
    if (threadIdx.x > kMultipliers) return;
    return WithOrders(a_along_k, b_along_k, [&]<bool kA, bool kB>() {
      LoadSlabs<kA, kB>(job, first_row, first_col, shared);
    });
  }

  float sums[kTile / 2] = {};
  WithOrders(a_along_k, b_along_k,
             [&]<bool kA, bool kB>() { MultiplySlabs<kA, kB>(job.slabs, shared, sums); });
  NamedBarrier::sync(kMultipliers, 0);
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < kTile / 2; i += 2) {
    reinterpret_cast<float2&>(shared.tile[row + i % 4 * 4][i / 4 * 8 + threadIdx.x % 4 * 2]) = {
        sums[i], sums[i + 1]};
  }
  NamedBarrier::sync(kMultipliers, 0);
#pragma unroll 1
  for (int e = threadIdx.x * kRun; e < kTile * kTile; e += kMultipliers * kRun) {
    float values[kRun];
#pragma unroll
    for (int n = 0; n < kRun; ++n) values[n] = shared.tile[e / kTile][e % kTile + n];
    const Run run = {0, first_row + e / kTile, first_col + e % kTile};
#pragma unroll 1
    for (const Tensor& tensor : job.factors) {
      if (!tensor) continue;
      float factors[kRun];
      LoadRun<TypeSet{1} << static_cast<int>(kF32)>(tensor, run, factors);
#pragma unroll
      for (int n = 0; n < kRun; ++n) values[n] *= factors[n];
    }
    FinishRun(job.arithmetic, job.results, run, values);
  }
}

// Rows of pieces are padded to whole cache lines.
int64_t PiecesBytes(int64_t lines, int64_t k) {
  return BytesOf(kBF16, kPieces * RoundUp(lines, kDepth) * RoundUp(k, kDepth));
}
int64_t MarksBytes(int64_t m, int64_t n) {
  return RoundUp(CeilDiv(m, kTile) + CeilDiv(n, kTile), 256);
}

template <int kOfA, int kOfB>
cudaError_t Multiply(const Job& job, bool a_along_k, bool b_along_k, cudaStream_t stream) {
  using S = Shared<kOfA, kOfB>;
  return LaunchWithSharedMemory(SplitGemmKernel<S>, int64_t{job.down} * job.across, kThreads,
                                sizeof(S) + kBoxAlignment, stream, job, a_along_k, b_along_k);
}

// Whether BF16 holds an operand of lines x k, but for factors that are the same all along k.
bool IsOnePiece(const ScaledTensor& operand) {
  const DataType type = operand.elements.type;
  return (type == kBF16 || BitsOf(type) <= 8) &&
         (HasByteScales(operand.recipe) ||
          (!HasBlocks(operand.recipe) && HasScalesAlongK(operand)));
}

// Takes those factors from it, as matrices with its lines and with `others` columns.
std::array<Tensor, 2> TakeFactors(ScaledTensor& operand, int64_t others) {
  auto spread = [&](Tensor factor, bool varies) {
    static_cast<Layout&>(factor) = {
        kF32, 1, operand.elements.rows, others, 0, varies ? factor.row_stride : 0, 0};
    return factor;
  };
  std::array factors = {spread(std::exchange(operand.multiplier, {}), false), Tensor{}};
  if (!HasByteScales(operand.recipe)) {
    factors[1] = spread(ScalesAlongK(operand), operand.recipe == Recipe::kPerLine);
    operand = {operand.elements};
  }
  return factors;
}

// Writes `count` pieces of an operand of lines x k to `memory`, in its own order, and maps them.
cudaError_t Split(const ScaledTensor& operand, int count, void* memory, uint8_t* marks,
                  CUtensorMap& map, cudaStream_t stream) {
  const bool along_k = operand.elements.RunsAlongRows();
  const ScaledTensor input = along_k ? operand : Transposed(operand);
  const int64_t rows = input.elements.rows, cols = input.elements.cols;
  Tensor pieces = {Layout::RowMajor(kBF16, rows, RoundUp(cols, kDepth), count), memory};
  pieces.cols = cols;
  if (const cudaError_t error = MapRows(pieces, kPanelLines, map)) return error;
  pieces.batch = 1;
  return RunGrid<kRun>(pieces).Launch(SplitKernel, stream, input, pieces, count, marks, along_k);
}

}  // namespace

bool SplitGemmTakes(const ops::Arithmetic<Tensor>& arithmetic,
                    const ops::Product<Tensor>& product) {
  return arithmetic.accumulator == kF32 && product.batch() == 1 && product.work() > 0 &&
         AreAllIn<kOperandTypes>({product.a.elements, product.b.elements}) &&
         std::max({product.m(), product.n(), product.k()}) <= 1 << 30 &&
         CeilDiv(product.m(), kTile) * CeilDiv(product.n(), kTile) <= 1 << 30;
}

int64_t SplitGemmWorkspaceBytes(int64_t m, int64_t n, int64_t k) {
  return MarksBytes(m, n) + PiecesBytes(m, k) + PiecesBytes(n, k);
}

cudaError_t SplitGemm(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& given,
                      void* workspace, cudaStream_t stream) {
  const ops::Product<Tensor> product = WithRowMajorResult(given);
  const int64_t m = product.m(), n = product.n();
  ScaledTensor a = product.a, b = Transposed(product.b);
  Job job = {.arithmetic = arithmetic,
             .results = product.results,
             .slabs = static_cast<int>(CeilDiv(product.k(), kDepth)),
             .down = static_cast<int>(CeilDiv(m, kTile)),
             .across = static_cast<int>(CeilDiv(n, kTile))};
  const int of_a = IsOnePiece(a) ? 1 : kPieces;
  const int of_b = IsOnePiece(b) && of_a > 1 ? 1 : kPieces;
  if (of_a == 1) job.factors = TakeFactors(a, n);
  if (of_b == 1) {
    job.factors = TakeFactors(b, m);
    for (Tensor& factor : job.factors) factor = Transposed(factor);
  }
  auto* marks = static_cast<uint8_t*>(workspace);
  uint8_t* pieces = marks + MarksBytes(m, n);
  job.marked = {marks, marks + job.down};

  if (const cudaError_t error = cudaMemsetAsync(marks, 0, pieces - marks, stream)) return error;
  if (const cudaError_t error = Split(a, of_a, pieces, job.marked.rows, job.a, stream))
    return error;
  pieces += PiecesBytes(m, product.k());
  if (const cudaError_t error = Split(b, of_b, pieces, job.marked.cols, job.b, stream))
    return error;
  const auto multiply = of_a == 1   ? Multiply<1, kPieces>
                        : of_b == 1 ? Multiply<kPieces, 1>
                                    : Multiply<kPieces, kPieces>;
  if (const cudaError_t error =
          multiply(job, a.elements.RunsAlongRows(), b.elements.RunsAlongRows(), stream))
    return error;
  return GeneralGemm(arithmetic, product, job.marked, stream);
}

}  // namespace gemmd::kernels
