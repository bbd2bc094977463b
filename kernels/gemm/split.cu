// An F32 value is exactly the sum of three BF16 pieces, and six of the nine products of pieces give
// all that F32 keeps of a product.
// Work:     one pass writes the pieces. Then a block owns a 128 x 128 tile: one warp loads slabs
//           of k into two stages, and two warp groups multiply 64 rows each.
// Accuracy: tensor cores truncate their sums. So they sum only one slab, smallest pieces first, and
//           the slabs are added in ordinary arithmetic.
// Edges:    the pieces of an infinity, a NaN or a value of extreme size would give another result
//           than the value. The first pass marks the bands that hold one, and the general kernel
//           computes their tiles.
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
constexpr int kStages = 2;
constexpr int kMultipliers = 2 * kGroupThreads;
constexpr int kThreads = kMultipliers + 32;
// Tiles run down bands of this many, so that those in flight share their operands in the L2 cache.
constexpr int kBand = 12;

// Below the first, a value's last piece underflows. From the second on, products of pieces could
// overflow with opposite signs.
constexpr float kLeastSplit = 0x1p-110F;
constexpr float kMostSplit = 0x1p52F;

constexpr int kRun = 8;

__global__ void __launch_bounds__(RunGrid<kRun>::kThreads)
    SplitKernel(const __grid_constant__ Tensor input, const __grid_constant__ Tensor pieces,
                uint8_t* marks, bool rows_are_lines, const RunGrid<kRun> grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](const Run& run) {
    if (run.j >= input.cols) return;
    float rest[kRun];
    LoadRun<TypeSet{1} << static_cast<int>(kF32)>(input, run, rest);
    bool splits = true;
#pragma unroll
    for (const float x : rest)
      splits &= x == 0 || (fabsf(x) >= kLeastSplit && fabsf(x) < kMostSplit);
    if (!splits) marks[(rows_are_lines ? run.i : run.j) / kTile] = 1;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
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
  MarkedBands marked;
  int slabs;
  int down;
  int across;
};

struct Shared {
  using Piece = char[2][kPanelBytes];
  struct Stage {
    Piece a[kPieces];
    Piece b[kPieces];
  };

  union {
    Stage stages[kStages];
    float tile[kTile][kTile + 8];
  };
  Barrier full[kStages];
  Barrier empty[kStages];
};

template <bool kAAlongK, bool kBAlongK>
__device__ __forceinline__ void LoadSlabs(const Job& job, int first_row, int first_col,
                                          Shared& shared) {
  for (int slab = 0; slab < job.slabs; ++slab) {
    const int s = slab % kStages;
    shared.empty[s].wait(slab / kStages % 2 ^ 1);
    shared.full[s].arrive_and_expect_tx(sizeof(Shared::Stage));
#pragma unroll
    for (int e = 0; e < 2 * kPieces; ++e) {
      const int piece = e / 2, half = e % 2;
      LoadPanel<kAAlongK>(job.a, piece, first_row + half * kPanelLines, slab * kDepth,
                          shared.stages[s].a[piece][half], shared.full[s]);
      LoadPanel<kBAlongK>(job.b, piece, first_col + half * kPanelLines, slab * kDepth,
                          shared.stages[s].b[piece][half], shared.full[s]);
    }
  }
}

template <bool kAAlongK, bool kBAlongK>
__device__ __forceinline__ void MultiplySlabs(int slabs, Shared& shared, float (&sums)[kTile / 2]) {
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  float part[kTile / 2] = {};
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    const int s = slab % kStages;
    const uint32_t a = cute::cast_smem_ptr_to_uint(shared.stages[s].a[0][group]);
    const uint32_t b = cute::cast_smem_ptr_to_uint(shared.stages[s].b);
    shared.full[s].wait(slab / kStages % 2);
    RunProducts<kTile / 2>(part, [&] {
#pragma unroll
      for (int order = kPieces - 1; order >= 0; --order) {
#pragma unroll
        for (int piece = 0; piece <= order; ++piece) {
          MultiplyPanels<kBF16, kTile, kAAlongK, kBAlongK>(
              a + piece * sizeof(Shared::Piece), b + (order - piece) * sizeof(Shared::Piece), part,
              /*add=*/order < kPieces - 1 || piece > 0);
        }
      }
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

__global__ void __launch_bounds__(kThreads, 1)
    SplitGemmKernel(const __grid_constant__ Job job, bool a_along_k, bool b_along_k) {
  Shared& shared = SharedMemory<Shared>();
  const int band_top = blockIdx.x / (kBand * job.across) * kBand;
  const int within = blockIdx.x - band_top * job.across;
  const int height = min(kBand, job.down - band_top);
  const int first_row = (band_top + within % height) * kTile;
  const int first_col = within / height * kTile;
  if (job.marked.Has(first_row, first_col)) return;

  if (threadIdx.x < kStages) {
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
    FinishRun(job.arithmetic, job.results, Run{0, first_row + e / kTile, first_col + e % kTile},
              values);
  }
}

// Rows of pieces are padded to whole cache lines.
int64_t PiecesBytes(int64_t lines, int64_t k) {
  return BytesOf(kBF16, kPieces * RoundUp(lines, kDepth) * RoundUp(k, kDepth));
}
int64_t MarksBytes(int64_t m, int64_t n) {
  return RoundUp(CeilDiv(m, kTile) + CeilDiv(n, kTile), 256);
}

// Writes the pieces of an operand of lines x k to `memory`, in its own order, and maps them.
cudaError_t Split(const Tensor& operand, void* memory, uint8_t* marks, CUtensorMap& map,
                  cudaStream_t stream) {
  const bool along_k = operand.RunsAlongRows();
  const Tensor input = along_k ? operand : Transposed(operand);
  Tensor pieces = {Layout::RowMajor(kBF16, input.rows, RoundUp(input.cols, kDepth), kPieces),
                   memory};
  pieces.cols = input.cols;
  if (const cudaError_t error = MapRows(pieces, kPanelLines, map)) return error;
  pieces.batch = 1;
  return RunGrid<kRun>(pieces).Launch(SplitKernel, stream, input, pieces, marks, along_k);
}

}  // namespace

bool SplitGemmTakes(const ops::Arithmetic<Tensor>& arithmetic,
                    const ops::Product<Tensor>& product) {
  return arithmetic.accumulator == kF32 && product.batch() == 1 && product.work() > 0 &&
         product.a.elements.type == kF32 && product.b.elements.type == kF32 &&
         std::max({product.m(), product.n(), product.k()}) <= 1 << 30 &&
         CeilDiv(product.m(), kTile) * CeilDiv(product.n(), kTile) <= 1 << 30;
}

int64_t SplitGemmWorkspaceBytes(int64_t m, int64_t n, int64_t k) {
  return MarksBytes(m, n) + PiecesBytes(m, k) + PiecesBytes(n, k);
}

cudaError_t SplitGemm(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& given,
                      void* workspace, cudaStream_t stream) {
  const ops::Product<Tensor> product = WithRowMajorResult(given);
  const Tensor a = product.a.elements;
  const Tensor b = Transposed(product.b.elements);
  Job job = {.arithmetic = arithmetic,
             .results = product.results,
             .slabs = static_cast<int>(CeilDiv(product.k(), kDepth)),
             .down = static_cast<int>(CeilDiv(a.rows, kTile)),
             .across = static_cast<int>(CeilDiv(b.rows, kTile))};
  auto* marks = static_cast<uint8_t*>(workspace);
  uint8_t* pieces = marks + MarksBytes(a.rows, b.rows);
  job.marked = {marks, marks + job.down};

  if (const cudaError_t error = cudaMemsetAsync(marks, 0, pieces - marks, stream)) return error;
  if (const cudaError_t error = Split(a, pieces, job.marked.rows, job.a, stream)) return error;
  pieces += PiecesBytes(a.rows, a.cols);
  if (const cudaError_t error = Split(b, pieces, job.marked.cols, job.b, stream)) return error;
  if (const cudaError_t error = LaunchWithSharedMemory(
          SplitGemmKernel, int64_t{job.down} * job.across, kThreads, sizeof(Shared) + kBoxAlignment,
          stream, job, a.RunsAlongRows(), b.RunsAlongRows()))
    return error;
  return GeneralGemm(arithmetic, product, job.marked, stream);
}

}  // namespace gemmd::kernels
