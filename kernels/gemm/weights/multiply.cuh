// Work:   blocks stay on the GPU, and take tiles as the Schedule says. Each of two warp groups has
//         64 columns. The weights are the tensor cores' operand in registers and the rows their
//         flexible one, so a tile is only as tall as it needs to be.
// Memory: the copy engine brings the packed rows. No warp is set aside for it: the last to finish
//         with a stage refills it.
// Scales: byte scales multiply the decoded weights, which is exact. F32 scales multiply the sums of
//         a slab, which are then added in ordinary arithmetic.
// Edges:  a tile may load rows of the next band, whose results are not stored.
#pragma once

#include "kernels/gemm/hopper.cuh"
#include "kernels/gemm/weight_pairs.cuh"
#include "kernels/gemm/weights/columns.cuh"

namespace gemmd::kernels::weights {

// Some slabs of a tile, for one block.
struct Task {
  Tile tile;
  int first_slab;
  int slabs = 0;  // 0 once there are no more.
  int place;      // For its sums, or -1 if they are the whole tile's.
};

__device__ __forceinline__ Task TaskOf(const Job& job, int turn) {
  const int bands = job.CountBands();
  const Schedule schedule(bands * job.across, job.slabs, job.blocks);
  const int block = blockIdx.x;
  const int waves = (schedule.whole - block + job.blocks - 1) / job.blocks;
  if (turn < waves) return {job.TileAt(turn * job.blocks + block, bands), 0, job.slabs, -1};
  const int start = block * schedule.share;
  const int number = start / job.slabs + turn - waves;
  const int begin = max(start - number * job.slabs, 0);
  const int end = min(start + schedule.share - number * job.slabs, job.slabs);
  if (number >= schedule.shared || begin >= end) return {};
  return {job.TileAt(schedule.whole + number, bands), begin, end - begin, number + block};
}

template <DataType kType, DataType kElement, Recipe kRecipe, int kHeight>
class Block {
  using Weights = Columns<kRecipe>;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kSums = kHeight / 2;
  static constexpr bool kScalesRows = kType == DataType::kF8E4M3;
  static constexpr int kPanels = BytesOf(kType, kSlabDepth) / kBoxRowBytes;
  static constexpr int kSteps = kPanels * hopper::kSteps;
  // Row scales come in aligned vectors too.
  static constexpr int kRowScales = kScalesRows ? kHeight + 4 : 0;
  static constexpr int kRowBytes = kPanels * kHeight * kBoxRowBytes + 4 * kRowScales;

 public:
  static constexpr int kResident = BlocksPerMultiprocessor(kElement, kHeight);

 private:
  // The rest of the multiprocessor's memory is the cache through which the weights come.
  static constexpr int kRowStages = std::clamp((160 << 10) / kResident / kRowBytes, 3, 8);
  // Short tiles wait on memory, and tall ones have no registers for two slabs of weights. Weights
  // that need no decoding must come early: the tensor cores read the very registers that they were
  // loaded into, and the compiler would let a later fetch overwrite them.
  static constexpr bool kFetchesEarly = kHeight <= 64 || kType == kElement;

 public:
  struct Shared {
    char rows[kRowStages][kPanels][kHeight * kBoxRowBytes];
    // A warp's sums on their way out, turned to row-major. The padding staggers the banks.
    float staged[kWarps][16][16 + 4];
    float row_scales[kRowStages][std::max(kRowScales, 4)];
    hopper::Barrier full[kRowStages];
    uint32_t leavers[kRowStages];
  };

  __device__ Block(const Job& job, Shared& shared) : job_(job), shared_(shared) {
    if (threadIdx.x < kRowStages) {
      shared.full[threadIdx.x].init(1);
      shared.leavers[threadIdx.x] = 0;
      cutlass::arch::fence_barrier_init();
    }
    if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&job.packed_map);
  }

  // Starts the first loads.
  __device__ __forceinline__ void Start(const Task& task) {
    columns_.Start(job_, task.tile, task.first_slab);
    columns_.Fetch();
    // The packing kernel started this one only once all before it had ended, so nothing else is
    // being written.
    cudaGridDependencySynchronize();
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int slab = 0; slab < min(kRowStages, task.slabs); ++slab)
      FetchRows(task, slab, (row_stage_ + slab) % kRowStages);
  }

  __device__ __forceinline__ void Multiply(const Task& task) {
#pragma unroll
    for (float& sum : sums_) sum = 0;
#pragma unroll 1
    for (int slab = 0; slab < task.slabs; ++slab) {
      const typename Weights::Slab weights = columns_.Take();
      const bool more = slab + 1 < task.slabs;
      if (kFetchesEarly && more) columns_.Fetch();
      uint32_t decoded[kSteps][4];
      Decode(weights, decoded);
      if (!kFetchesEarly && more) columns_.Fetch();
      shared_.full[row_stage_].wait(phase_);
      [[maybe_unused]] float part[kSums];
      float* target = kRecipe == Recipe::kNone ? part : sums_;
      StartProducts(decoded, target);
      // With a second block beside it, the instruction costs more than the wait.
      if (kResident == 1) columns_.Prefetch();
      cute::warpgroup_wait<0>();
#pragma unroll
      for (int i = 0; i < kSums; ++i) cute::warpgroup_fence_operand(target[i]);
      if constexpr (kRecipe == Recipe::kNone) AddScaled(part, weights, task.tile);

      __syncwarp();
      if (threadIdx.x % 32 == 0 &&
          atomicInc(&shared_.leavers[row_stage_], kWarps - 1) == kWarps - 1 &&
          slab + kRowStages < task.slabs)
        FetchRows(task, slab + kRowStages, row_stage_);
      if (++row_stage_ == kRowStages) row_stage_ = 0, phase_ ^= 1;
    }
  }

  // Leaves the sums for the kernel that joins them.
  __device__ __forceinline__ void Keep(const Task& task) const {
    const int top = threadIdx.x % 4 * 2;
    float* to = job_.parts + (task.place * kHeight + top) * kTileCols + Weights::Own();
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (top + 2 * i + e < task.tile.rows * job_.pieces)
          *reinterpret_cast<float2*>(to + (2 * i + e) * kTileCols) = {sums_[i + e],
                                                                      sums_[i + 2 + e]};
      }
    }
  }

  // Sixteen rows at a time, in a loop that is not unrolled, so that the epilogue appears once.
  __device__ __forceinline__ void Finish(const Tile& tile) const {
    if (job_.plain) return FinishPlainly(tile);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    auto& staged = shared_.staged[warp];
    const float factor = job_.FactorOf(tile);
#pragma unroll 1
    for (int top = 0; top < tile.rows * job_.pieces; top += 16) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kSums; i += 8) {
        if (2 * i != top) continue;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int from = i + e / 2 * 4 + e % 2;
          reinterpret_cast<float2&>(staged[e / 2 * 8 + lane % 4 * 2 + e % 2][lane / 4 * 2]) = {
              sums_[from], sums_[from + 2]};
        }
      }
      __syncwarp();
      const int row = lane / 2, col = lane % 2 * 8;
      const bool split = job_.pieces == 2;
      if (top + row >= tile.rows * job_.pieces || (split && row % 2 == 1)) continue;
      float sums[8];
#pragma unroll
      for (int n = 0; n < 8; ++n) sums[n] = staged[row][col + n];
      if (split) {
#pragma unroll
        for (int n = 0; n < 8; ++n) sums[n] += staged[row + 1][col + n];
      }
      job_.Finish(tile, (top + row) >> split, 16 * warp + col, factor, sums);
    }
  }

 private:
  // Straight from the registers: the lanes that have one row fill a sector of it.
  __device__ __forceinline__ void FinishPlainly(const Tile& tile) const {
    const Tensor& d = job_.results.d;
    const int col = tile.first_col + Weights::Own(), top = threadIdx.x % 4 * 2;
    const int rows = col < d.cols ? tile.rows - top : 0;
    const int64_t b = job_.offsets ? 0 : tile.member;
    auto* to = static_cast<uint16_t*>(d.data) + d.Index(b, tile.first_row + top - b * d.rows, col);
    const float factor = job_.FactorOf(tile);
#pragma unroll
    for (int i = 0; i < kSums; i += 4, to += 8 * d.row_stride) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float left = sums_[i + e] * factor, right = sums_[i + 2 + e] * factor;
        const uint32_t pair = d.type == DataType::kF16 ? PackPair<DataType::kF16>(left, right)
                                                       : PackPair<DataType::kBF16>(left, right);
        if (2 * i + e < rows) *reinterpret_cast<uint32_t*>(to + e * d.row_stride) = pair;
      }
    }
  }

  __device__ __forceinline__ void FetchRows(const Task& task, int slab, int stage) const {
    hopper::Barrier& full = shared_.full[stage];
    slab += task.first_slab;
    full.arrive_and_expect_tx(kRowBytes);
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      hopper::LoadPanel<true>(job_.packed_map, 0, task.tile.first_row * job_.pieces,
                              slab * kSlabDepth + p * kSlabDepth / kPanels, shared_.rows[stage][p],
                              full);
    }
    if constexpr (kScalesRows) {
      cute::SM90_BULK_COPY_G2S::copy(&FloatAt(job_.row_scales, 0, slab, task.tile.first_row & ~3),
                                     hopper::WordOf(full), shared_.row_scales[stage],
                                     4 * kRowScales);
    }
  }

  __device__ __forceinline__ static void Decode(const typename Weights::Slab& weights,
                                                uint32_t (&decoded)[kSteps][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int c = i % 2, word = i / 2;
      uint32_t& a = decoded[i / 4][i % 4];
      if constexpr (kType == kElement) {
        a = weights.words[c][word];
      } else {
        a = WeightPair<kType, kElement, kRecipe>(weights.words[c][word * Weights::kLaneWords / 16],
                                                 weights.scales[c], word);
      }
      cute::warpgroup_fence_operand(a);
    }
  }

  __device__ __forceinline__ void StartProducts(const uint32_t (&weights)[kSteps][4],
                                                float* target) const {
    const uint32_t rows = cute::cast_smem_ptr_to_uint(shared_.rows[row_stage_]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      hopper::MultiplyStep<kType, kHeight>(
          weights[step], rows + step / hopper::kSteps * kHeight * kBoxRowBytes,
          step % hopper::kSteps, target, /*add=*/kRecipe != Recipe::kNone || step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void AddScaled(const float (&part)[kSums],
                                            const typename Weights::Slab& weights,
                                            const Tile& tile) {
    const float* row_scales =
        shared_.row_scales[row_stage_] + tile.first_row % 4 + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      float scale = __uint_as_float(weights.scales[i / 2 % 2]);
      if constexpr (kScalesRows) scale *= row_scales[i / 4 * 8 + i % 2];
      sums_[i] += part[i] * scale;
    }
  }

  const Job& job_;
  Shared& shared_;
  Weights columns_;
  float sums_[kSums];
  int row_stage_ = 0;
  int phase_ = 0;
};

template <typename B>
__global__ void __launch_bounds__(kThreads, B::kResident)
    MultiplyKernel(const __grid_constant__ Job job) {
  cudaTriggerProgrammaticLaunchCompletion();
  // The packing kernel cuts the groups into bands.
  if (job.offsets) cudaGridDependencySynchronize();
  B block(job, hopper::SharedMemory<typename B::Shared>());
  // A task's loads are under way while the one before is finished.
  Task done;
  for (int turn = 0;; ++turn) {
    const Task task = TaskOf(job, turn);
    if (task.slabs > 0) block.Start(task);
    if (done.slabs > 0) done.place < 0 ? block.Finish(done.tile) : block.Keep(done);
    if (task.slabs == 0) return;
    block.Multiply(task);
    done = task;
  }
}

template <DataType kType, DataType kElement, Recipe kRecipe = Recipe::kNone, int kIndex = 0>
cudaError_t LaunchMultiply(const Job& job, cudaStream_t stream) {
  if constexpr (kHeights[kIndex] < MostHeight(kRecipe)) {
    if (job.height != kHeights[kIndex])
      return LaunchMultiply<kType, kElement, kRecipe, kIndex + 1>(job, stream);
  }
  using B = Block<kType, kElement, kRecipe, kHeights[kIndex]>;
  return LaunchWithSharedMemory<Start::kEarly>(MultiplyKernel<B>, job.blocks, kThreads,
                                               sizeof(typename B::Shared) + hopper::kBoxAlignment,
                                               stream, job);
}

}  // namespace gemmd::kernels::weights
