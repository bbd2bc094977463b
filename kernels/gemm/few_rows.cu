// Work:   a block owns 32 or 64 columns of the weights and up to 16 rows. Eight teams of two warps
//         take turns along k, 64 bytes of each column at a time, and add their sums in a fixed
//         order at the end. The weights are the tensor cores' wide operand and the rows their
//         narrow one.
// Memory: a lane loads 16 bytes of a column straight into registers, a turn or two ahead. A team's
//         stretch of the rows passes through shared memory. The order of k within an instruction is
//         free as long as both sides agree, so the weights are never shuffled.
// Scales: byte scales multiply the decoded weights, which is exact; F32 scales multiply the sums.
// Edges:  the last column stands in for those beyond it. Beyond k the rows are zeros, against
//         whatever weights of the column the registers last held.
#include <algorithm>

#include <cuda_pipeline_primitives.h>

#include "common/ops/element_math.h"
#include "common/tensor/elements.h"
#include "gemmd/kernels/few_rows_gemm.h"
#include "kernels/device/grid.cuh"
#include "kernels/device/halves.cuh"
#include "kernels/device/lanes.cuh"
#include "kernels/device/loose_bytes.cuh"
#include "kernels/gemm/forms.h"
#include "kernels/gemm/weight_pairs.cuh"

namespace gemmd::kernels {
namespace {

using enum DataType;

constexpr int kTeams = 8;
constexpr int kTeamThreads = 64;
constexpr int kThreads = kTeams * kTeamThreads;
constexpr int kMostRows = 16;

struct Job {
  ops::Arithmetic<Tensor> arithmetic;
  Tensor rows;
  ScaledTensor weights;  // n x k, with its scales as ScalesAlongK gives them.
  ops::Results<Tensor> results;
  int64_t row_blocks;
  int64_t col_blocks;
};

// Not through the read-only cache: a kernel that starts early is alive while its input is written.
__device__ __forceinline__ void LoadOnce(bool wanted, const void* address, uint4& v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(address), "r"(uint32_t{wanted}));
}

__device__ __forceinline__ uint32_t WordOf(const uint4& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

// A team's stretches of the rows in shared memory, one for each turn in flight, in vectors of 8
// elements. Each of a quad's lanes needs kLaneVectors adjacent ones.
template <int kRows, int kLaneVectors, int kTurnsInFlight>
class Stretches {
 public:
  static constexpr int kAcross = 4 * kLaneVectors;
  static constexpr int kRowBytes = 16 * kAcross;
  static constexpr int kBytes = kTurnsInFlight * kRows * kRowBytes;

  // `count` rows start at `rows`.
  __device__ Stretches(const void* memory, const uint16_t* rows, int64_t ld, int count) : ld_(ld) {
    const int team = threadIdx.x / kTeamThreads, thread = threadIdx.x % kTeamThreads;
    const uint32_t start = __cvta_generic_to_shared(memory) + team * kBytes;
    to_ = Kept(start + Offset(thread / kAcross, thread % kAcross));
    from_ = Kept(start + Offset(thread % 32 / 4, thread % 4 * kLaneVectors));
    rows_left_ = Kept(count - thread / kAcross);
    k_ = 8 * (team * kAcross + thread % kAcross);
    next_ = rows + thread / kAcross * ld + k_;
  }

  // Starts to bring the team's next stretch.
  __device__ __forceinline__ void Fetch(int slot, int depth) {
#pragma unroll
    for (int top = 0; top < kRows; top += kTeamThreads / kAcross) {
      if (top < rows_left_)
        CopyAsync(to_ + (slot * kRows + top) * kRowBytes, next_ + top * ld_, k_ < depth);
    }
    k_ += 8 * kTeams * kAcross;
    next_ += 8 * kTeams * kAcross;
  }

  // The lane's v-th vector of its r-th row.
  __device__ __forceinline__ uint4 Get(int slot, int r, int v) const {
    uint4 eight;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(eight.x), "=r"(eight.y), "=r"(eight.z), "=r"(eight.w)
                 : "r"((from_ ^ 16 * v) + (slot * kRows + 8 * r) * kRowBytes)
                 : "memory");
    return eight;
  }

 private:
  // Lanes that read together meet different banks. An asynchronous copy stays whole only if it
  // permutes each 128 bytes by an XOR.
  __device__ static int Offset(int row, int x) {
    return row * kRowBytes + 16 * (x ^ row % 2 ^ x / 8 * 2);
  }

  const int64_t ld_;
  const uint16_t* next_;
  uint32_t to_;
  uint32_t from_;
  int rows_left_;
  int k_;
};

// One warp's work on kCols columns. kRecipe is kNone for E4M3 with F32 scales or none. A lane
// serves every eighth column and every eighth row.
template <DataType kType, Recipe kRecipe, int kCols, int kRows>
class Worker {
 public:
  static constexpr bool kFp4 = HasFp4Elements(kRecipe);
  static constexpr int kLaneDepth = kFp4 ? 32 : 16;
  static constexpr int kTurnDepth = 4 * kLaneDepth;
  static constexpr int kLaneCols = kCols / 8;
  static constexpr int kLaneRows = kRows / 8;

  // As many as the registers hold.
  static constexpr int kTurnsInFlight = kFp4 && kCols * kRows == 512 ? 2 : 3;

  using Rows = Stretches<kRows, kLaneDepth / 8, kTurnsInFlight>;
  struct Turn {
    uint4 weights[kLaneCols];
    uint32_t scales[kLaneCols];
  };
  union Shared {
    char rows[kTeams][Rows::kBytes];
    float sums[kTeams][kRows][2 * kCols + 4];
  };

  float sums[kCols / 16][kLaneRows][4] = {};

  __device__ Worker(const Job& job, int64_t b, int64_t first_col)
      : job_(job), k_(threadIdx.x / kTeamThreads * kTurnDepth + threadIdx.x % 4 * kLaneDepth) {
    const Tensor& elements = job.weights.elements;
    const Tensor& scales = job.weights.scales;
    const Recipe recipe = kRecipe == Recipe::kNone ? job.weights.recipe : kRecipe;
    auto along = [&](int k) -> uint32_t {
      const int block = DepthShift(recipe) == kWholeAxis ? 0 : k >> DepthShift(recipe);
      return job.weights.swizzled ? block / kTileBlocks * kTileBytes + block % kTileBlocks
                                  : block * scales.col_stride;
    };
    scale_step_ = Kept(along(kTeams * kTurnDepth));
    scales_ = static_cast<const Scale*>(scales.data) + b * scales.batch_stride + along(k_);
    weights_ = static_cast<const char*>(elements.data) + (elements.Index(b, first_col, k_) >> kFp4);
    const int last = std::min<int64_t>(elements.rows - 1 - first_col, 2 * kCols);
#pragma unroll
    for (int c = 0; c < kLaneCols; ++c) {
      const int col = min(first_in_block() + 8 * c, last);
      weight_offsets_[c] = Kept(col * (elements.row_stride >> kFp4));
      scale_offsets_[c] = Kept(
          ScaleIndex(job.weights, 0,
                     (first_col + col) >> (kRecipe == Recipe::kNone ? LineShift(recipe) : 0), 0));
    }
  }

  // The lane's first column.
  __device__ static int first_in_block() {
    return threadIdx.x / 32 % 2 * kCols + threadIdx.x % 32 / 4;
  }

  // Starts to bring the warp's next turn.
  __device__ __forceinline__ void Load(Turn& turn) {
    const int depth = job_.rows.cols;
    // An F32 scale serves the whole quad. Beyond k a byte scale is the least, since an infinite
    // weight would not vanish against a zero.
    const bool scaled = kRecipe == Recipe::kNone
                            ? job_.weights.quantized() && (k_ & -kTurnDepth) < depth
                            : k_ < depth;
    using Loaded = std::conditional_t<kRecipe == Recipe::kNvfp4, uint16_t, Scale>;
#pragma unroll
    for (int c = 0; c < kLaneCols; ++c)
      LoadOnce(k_ < depth, weights_ + weight_offsets_[c], turn.weights[c]);
#pragma unroll
    for (int c = 0; c < kLaneCols; ++c) {
      turn.scales[c] = kRecipe == Recipe::kNone ? __float_as_uint(1) : 0;
      if (scaled)
        turn.scales[c] = __ldca(reinterpret_cast<const Loaded*>(scales_ + scale_offsets_[c]));
    }
    k_ += kTeams * kTurnDepth;
    weights_ += kTeams * kTurnDepth >> kFp4;
    scales_ += scale_step_;
  }

  __device__ __forceinline__ void Multiply(const Turn& turn, const Rows& rows, int slot) {
    float unscaled[kCols / 16][kLaneRows][4] = {};
    auto& target = kRecipe == Recipe::kNone ? unscaled : sums;
#pragma unroll
    for (int v = 0; v < kLaneDepth / 8; ++v) {
      uint4 eights[kLaneRows];
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) eights[r] = rows.Get(slot, r, v);
#pragma unroll
      for (int e = 0; e < kCols / 8; ++e) {
        const int tile = e % (kCols / 16), pair = 4 * v + e / (kCols / 16) * 2;
        const uint32_t a[4] = {
            WeightPair(turn, 2 * tile, pair), WeightPair(turn, 2 * tile + 1, pair),
            WeightPair(turn, 2 * tile, pair + 1), WeightPair(turn, 2 * tile + 1, pair + 1)};
#pragma unroll
        for (int r = 0; r < kLaneRows; ++r)
          MultiplyAdd<kType>(target[tile][r], a, RowPair(eights[r], pair % 4),
                             RowPair(eights[r], pair % 4 + 1));
      }
    }
    if constexpr (kRecipe == Recipe::kNone) {
#pragma unroll
      for (int e = 0; e < kCols / 4 * kLaneRows; ++e) {
        const int tile = e / (4 * kLaneRows), r = e / 4 % kLaneRows, x = e % 4;
        sums[tile][r][x] += unscaled[tile][r][x] * __uint_as_float(turn.scales[2 * tile + x / 2]);
      }
    }
  }

 private:
  using Scale = std::conditional_t<kRecipe == Recipe::kNone, uint32_t, uint8_t>;

  // The `pair`-th two weights of the lane's column `c`.
  __device__ __forceinline__ static uint32_t WeightPair(const Turn& turn, int c, int pair) {
    return kernels::WeightPair<kType, kF8E4M3, kRecipe>(
        WordOf(turn.weights[c], pair / (kFp4 ? 4 : 2)), turn.scales[c], pair);
  }

  // Of eight elements of a row, those that the `pair`-th two of their weights meet.
  __device__ __forceinline__ static uint32_t RowPair(const uint4& eight, int pair) {
    if constexpr (!kFp4) return WordOf(eight, pair);
    return __byte_perm(WordOf(eight, pair / 2), WordOf(eight, pair / 2 + 2),
                       pair % 2 ? 0x7632 : 0x5410);
  }

  const Job& job_;
  int k_;  // The lane's first, in the next turn.
  const char* weights_;
  uint32_t scale_step_;
  const Scale* scales_;
  uint32_t weight_offsets_[kLaneCols];
  uint32_t scale_offsets_[kLaneCols];
};

__device__ __forceinline__ void FinishElement(const Job& job, int64_t b, int64_t i, int64_t j,
                                              float sum) {
  constexpr TypeSet kTypes = TypesWhere(IsHalfOrF32);
  auto value_of = [b](const ops::Coefficient<Tensor>& x) {
    return x.matrix ? Load<float, kTypes>(x.matrix, b, 0, 0) : static_cast<float>(x.real);
  };
  const auto& [c, bias, d, pre_activation] = job.results;
  sum = Weighted(value_of(job.arithmetic.alpha), sum * MultiplierOf(job.weights, b));
  if (c) sum += Weighted(value_of(job.arithmetic.beta), Load<float, kTypes>(c, b, i, j));
  if (bias) sum += Load<float, kTypes>(bias, b, i, j);
  if (pre_activation) Store<float, kTypes>(pre_activation, b, i, j, sum);
  Store<float, kTypes>(d, b, i, j, Activate(job.arithmetic.activation, sum));
}

template <DataType kType, Recipe kRecipe, int kCols, int kRows>
__global__ void __launch_bounds__(kThreads, 1) FewRowsKernel(const __grid_constant__ Job job) {
  using W = Worker<kType, kRecipe, kCols / 2, kRows>;
  constexpr int kRound = kTeams * W::kTurnDepth;
  constexpr int kTurnsInFlight = W::kTurnsInFlight;
  extern __shared__ __align__(128) uint4 memory[];
  auto& shared = *reinterpret_cast<typename W::Shared*>(memory);
  const int team = threadIdx.x / kTeamThreads;
  const int depth = job.rows.cols;

  int64_t b = blockIdx.x;
  const int64_t first_row = SplitOff(b, job.row_blocks) * kRows;
  const int64_t first_col = SplitOff(b, job.col_blocks) * kCols;
  const uint16_t* rows =
      static_cast<const uint16_t*>(job.rows.data) + job.rows.Index(b, first_row, 0);
  const int count = std::min<int64_t>(job.rows.rows - first_row, kRows);
  W worker(job, b, first_col);
  typename W::Rows stretches(shared.rows, rows, job.rows.row_stride, count);
  typename W::Turn turns[kTurnsInFlight] = {};
  auto load = [&](int slot) {
    worker.Load(turns[slot]);
    stretches.Fetch(slot, depth);
    __pipeline_commit();
  };
  auto sync_team = [team] {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kTeamThreads) : "memory");
  };

  AwaitEarlierKernels();
#pragma unroll
  for (int slot = 0; slot < kTurnsInFlight - 1; ++slot) load(slot);
#pragma unroll 1
  for (int k = team * W::kTurnDepth; k < depth;) {
#pragma unroll
    for (int slot = 0; slot < kTurnsInFlight; ++slot, k += kRound) {
      if (k >= depth) break;
      __pipeline_wait_prior(kTurnsInFlight - 2);
      sync_team();
      load((slot + kTurnsInFlight - 1) % kTurnsInFlight);
      worker.Multiply(turns[slot], stretches, slot);
    }
  }
  // Racecheck loses track unless a team with no last turn passes as many barriers as the others.
  if (team * W::kTurnDepth > (depth - 1) % kRound) sync_team();

  __pipeline_wait_prior(0);
  __syncthreads();
#pragma unroll
  for (int e = 0; e < kCols * kRows / kTeamThreads; ++e) {
    const int tile = e / (kRows / 2), r = e / 4 % (kRows / 8), x = e % 4;
    shared.sums[team][8 * r + threadIdx.x % 4 * 2 + x % 2]
               [W::first_in_block() + 16 * tile + x / 2 * 8] = worker.sums[tile][r][x];
  }
  __syncthreads();
#pragma unroll 1
  for (int e = threadIdx.x; e < kCols * count; e += kThreads) {
    const int i = e / kCols, j = e % kCols;
    if (first_col + j >= job.results.d.cols) continue;
    float sum = 0;
#pragma unroll
    for (int t = 0; t < kTeams; ++t) sum += shared.sums[t][i][j];
    FinishElement(job, b, first_row + i, first_col + j, sum * SumFactor(kType, kRecipe));
  }
}

template <DataType kType, Recipe kRecipe, int kCols, int kRows>
cudaError_t LaunchShape(Job job, cudaStream_t stream) {
  const Tensor& d = job.results.d;
  job.col_blocks = CeilDiv(d.cols, kCols);
  return LaunchWithSharedMemory<Start::kEarly>(
      FewRowsKernel<kType, kRecipe, kCols, kRows>, d.batch * job.row_blocks * job.col_blocks,
      kThreads, sizeof(typename Worker<kType, kRecipe, kCols / 2, kRows>::Shared), stream, job);
}

template <DataType kType, Recipe kRecipe>
cudaError_t LaunchJob(Job job, cudaStream_t stream) {
  const Tensor& d = job.results.d;
  job.row_blocks = CeilDiv(d.rows, kMostRows);
  // Wider blocks read the rows less often, but must still fill the GPU.
  auto waves = [&](int cols) {
    return CeilDiv(d.batch * job.row_blocks * CeilDiv(d.cols, cols), CurrentGpu().multiprocessors);
  };
  constexpr decltype(&LaunchJob<kType, kRecipe>) kShapes[2][2] = {
      {LaunchShape<kType, kRecipe, 32, 8>, LaunchShape<kType, kRecipe, 32, 16>},
      {LaunchShape<kType, kRecipe, 64, 8>, LaunchShape<kType, kRecipe, 64, 16>}};
  return kShapes[4 * waves(64) <= 3 * waves(32)][d.rows > 8](job, stream);
}

bool ScalesFit(const ScaledTensor& weights, DataType row_type) {
  if (!weights.quantized()) return true;
  const Tensor& scales = weights.scales;
  if (!HasScalesAlongK(weights) || scales.Index(0, scales.rows, scales.cols) > INT32_MAX)
    return false;
  // A lane reads its two NVFP4 scales at once.
  if (weights.recipe == Recipe::kNvfp4) return HasAlignedRows(scales, 2);
  return !HasByteScales(weights.recipe) || row_type == kBF16;
}

}  // namespace

bool FewRowsGemmTakes(const ops::Arithmetic<Tensor>& arithmetic,
                      const ops::Product<Tensor>& product) {
  const Tensor& rows = product.a.elements;
  const ScaledTensor weights = Transposed(product.b);
  const DataType type = weights.elements.type;
  const int64_t blocks =
      product.batch() * CeilDiv(product.m(), kMostRows) * CeilDiv(product.n(), 32);
  return FinishesInF32(arithmetic, product.results) && product.k() > 0 && product.k() <= 1 << 30 &&
         blocks <= 1 << 30 && !product.a.quantized() && !product.a.multiplier &&
         IsHalf(rows.type) && type == (HasFp4Elements(weights.recipe) ? kF4E2M1 : kF8E4M3) &&
         product.k() % (128 / BitsOf(type)) == 0 && HasAlignedRows(rows) &&
         HasAlignedRows(weights.elements) && weights.elements.row_stride <= 1 << 24 &&
         ScalesFit(weights, rows.type);
}

cudaError_t FewRowsGemm(const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product, cudaStream_t stream) {
  Job job = {arithmetic, product.a.elements, Transposed(product.b), product.results};
  job.weights.scales = ScalesAlongK(job.weights);
  const bool f16 = job.rows.type == kF16;
  switch (job.weights.recipe) {
    case Recipe::kMxfp8:
      return LaunchJob<kBF16, Recipe::kMxfp8>(job, stream);
    case Recipe::kMxfp4:
      return LaunchJob<kBF16, Recipe::kMxfp4>(job, stream);
    case Recipe::kNvfp4:
      return f16 ? LaunchJob<kF16, Recipe::kNvfp4>(job, stream)
                 : LaunchJob<kBF16, Recipe::kNvfp4>(job, stream);
    default:
      return f16 ? LaunchJob<kF16, Recipe::kNone>(job, stream)
                 : LaunchJob<kBF16, Recipe::kNone>(job, stream);
  }
}

}  // namespace gemmd::kernels
