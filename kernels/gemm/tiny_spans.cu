// Small 16-bit products on tensor cores, where odd sides leave no row aligned.
// Work:   a team of warps owns a member, and a warp 32 x 32 of it at a time.
// Memory: each matrix moves as one span of bytes, in aligned vectors, and lies in shared memory as
// it
//         does outside. Lanes pick their fragments from there element by element.
// Edges:  the last line stands in for those beyond it, and their sums are not stored.
#include <algorithm>

#include <cuda_pipeline_primitives.h>

#include "kernels/device/grid.cuh"
#include "kernels/device/halves.cuh"
#include "kernels/device/loose_bytes.cuh"
#include "kernels/gemm/tiny.cuh"

namespace gemmd::kernels::tiny {
namespace {

constexpr int kSide = 32;
constexpr int kStep = 16;
// Three blocks then fit a multiprocessor, and some are always loading.
constexpr int kMostSharedBytes = 72 << 10;

constexpr int64_t SpanOf(const Matrices& matrices) {
  return int64_t{matrices.rows - 1} * matrices.row_stride +
         int64_t{matrices.cols - 1} * matrices.col_stride + 1;
}

// In elements, with room to start anywhere in a vector.
constexpr int64_t RoomFor(const Matrices& matrices) { return RoundUp(SpanOf(matrices) + 7, 8); }

int64_t MemberBytes(const Batch& batch) {
  return 2 * (RoomFor(batch.a) + RoomFor(batch.b) + RoomFor(batch.d));
}

// One matrix of a member, outside and in shared memory.
class Span {
 public:
  __device__ Span(const Matrices& matrices, int64_t member, uint16_t* room) : room_(room) {
    uint16_t* first = matrices.Of<uint16_t>(member);
    begin_ = reinterpret_cast<uintptr_t>(first) % 16 / 2;
    end_ = begin_ + SpanOf(matrices);
    outside_ = first - begin_;
  }

  __device__ uint16_t* inside() const { return room_ + begin_; }
  __device__ uint16_t* after() const { return room_ + (end_ + 7) / 8 * 8; }

  // Its whole vectors. Before the first element, the rest of that one's vector is read too.
  __device__ void StartLoading(int rank, int team) const {
    for (int at = 8 * rank; at + 8 <= end_; at += 8 * team)
      CopyAsync(room_ + at, outside_ + at, /*reads=*/true);
  }

  // One of the up to seven elements after those.
  __device__ void LoadRest(int index) const {
    if (const int at = end_ / 8 * 8 + index; at < end_) room_[at] = outside_[at];
  }

  __device__ void Store(int rank, int team) const {
    const int head = min((begin_ + 7) / 8 * 8, end_), tail = max(end_ / 8 * 8, head);
    for (int at = head + 8 * rank; at < tail; at += 8 * team)
      *reinterpret_cast<uint4*>(outside_ + at) = *reinterpret_cast<const uint4*>(room_ + at);
    const int at = rank < 8 ? begin_ + rank : tail + rank - 8;
    if (at < (rank < 8 ? head : end_)) outside_[at] = room_[at];
  }

 private:
  uint16_t* outside_;
  uint16_t* room_;
  int begin_;
  int end_;
};

// A lane's four lines of a tile, eight apart. Of each step of k it has four adjacent elements: any
// order will do, as both operands have the same.
class Lines {
 public:
  __device__ Lines(const Matrices& matrices, const uint16_t* elements, int first)
      : stride_(matrices.col_stride) {
#pragma unroll
    for (int l = 0; l < 4; ++l) {
      const int line =
          min(first + 8 * l + static_cast<int>(threadIdx.x % 32 / 4), matrices.rows - 1);
      lines_[l] = elements + line * matrices.row_stride + threadIdx.x % 4 * 4 * stride_;
    }
  }

  // Of the lane's elements from `depth` on, the first `count` exist.
  __device__ __forceinline__ uint32_t Pair(int line, int pair, int depth, int count) const {
    auto element = [&](int e) -> uint32_t {
      return e < count ? lines_[line][(depth + e) * stride_] : 0;
    };
    return element(2 * pair) | element(2 * pair + 1) << 16;
  }

 private:
  const uint16_t* lines_[4];
  int stride_;
};

template <DataType kType>
__device__ __forceinline__ void MultiplyTile(const Batch& batch, int64_t member, const Span& a,
                                             const Span& b, const Span& d, int top, int left) {
  const Lines rows(batch.a, a.inside(), top), cols(batch.b, b.inside(), left);
  float sums[2][4][4] = {};
  auto step = [&](int depth, int count) {
    uint32_t fragments[2][4];
#pragma unroll
    for (int f = 0; f < 8; ++f)
      fragments[f / 4][f % 4] = rows.Pair(f / 4 * 2 + f % 2, f / 2 % 2, depth, count);
#pragma unroll
    for (int x = 0; x < 4; ++x) {
      if (left + 8 * x >= batch.n()) break;
      const uint32_t low = cols.Pair(x, 0, depth, count), high = cols.Pair(x, 1, depth, count);
      MultiplyAdd<kType>(sums[0][x], fragments[0], low, high);
      MultiplyAdd<kType>(sums[1][x], fragments[1], low, high);
    }
  };
  int depth = 0;
#pragma unroll 1
  for (; depth + kStep <= batch.k(); depth += kStep) step(depth, 4);
  if (depth < batch.k()) step(depth, batch.k() - depth - static_cast<int>(threadIdx.x % 4 * 4));

  top += threadIdx.x % 32 / 4;
  left += threadIdx.x % 4 * 2;
  auto store = [&](auto finish) {
#pragma unroll
    for (int e = 0; e < kSide; ++e) {
      const int down = e / 8, x = e / 2 % 4;
      const int i = top + 8 * down, j = left + 8 * x + e % 2;
      if (i < batch.m() && j < batch.n()) {
        d.inside()[i * batch.n() + j] =
            Encode<kType>(finish(i, j, sums[down / 2][x][down % 2 * 2 + e % 2]));
      }
    }
  };
  if (batch.alpha == 1 && !batch.c) return store([](int, int, float sum) { return sum; });
  store([&](int i, int j, float sum) { return batch.Finish<kType>(member, i, j, sum); });
}

template <DataType kType>
__global__ void __launch_bounds__(kThreads, 3)
    SpansKernel(const __grid_constant__ Batch batch, int team, int member_room, int64_t blocks) {
  extern __shared__ uint4 memory[];
  const int place = threadIdx.x / team, rank = threadIdx.x % team;
  const int across = (batch.n() + kSide - 1) / kSide;
  const int tiles = (batch.m() + kSide - 1) / kSide * across;
  AwaitEarlierKernels();
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t wanted = block * (blockDim.x / team) + place;
    const bool real = wanted < batch.count;
    const int64_t member = real ? wanted : 0;
    const Span a(batch.a, member, reinterpret_cast<uint16_t*>(memory) + place * member_room);
    const Span b(batch.b, member, a.after());
    const Span d(batch.d, member, b.after());
    if (block != blockIdx.x) __syncthreads();
    if (real) {
      a.StartLoading(rank, team);
      b.StartLoading(rank, team);
      if (rank < 16) Span(rank < 8 ? a : b).LoadRest(rank % 8);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    for (int tile = rank / 32; real && tile < tiles; tile += team / 32)
      MultiplyTile<kType>(batch, member, a, b, d, tile / across * kSide, tile % across * kSide);
    __syncthreads();
    if (real) d.Store(rank, team);
  }
}

}  // namespace

bool FitsAsSpans(const Batch& batch) {
  const Matrices& d = batch.d;
  const bool gapless =
      (d.cols == 1 || d.col_stride == 1) && (d.rows == 1 || d.row_stride == d.cols);
  return gapless && batch.k() > 0 && MemberBytes(batch) <= kMostSharedBytes;
}

cudaError_t LaunchSpans(DataType type, const Batch& batch, cudaStream_t stream) {
  const int bytes = MemberBytes(batch);
  const int tiles = CeilDiv(batch.m(), kSide) * CeilDiv(batch.n(), kSide);
  const int team = bytes > 32 << 10                ? kThreads
                   : tiles > 2 || bytes > 16 << 10 ? 128
                   : tiles > 1 || bytes > 8 << 10  ? 64
                                                   : 32;
  const int members = std::max(128 / team, 1);
  const int64_t blocks = CeilDiv(batch.count, members);
  // A large request for shared memory must always be the same.
  const int shared_bytes = members * bytes > 48 << 10 ? kMostSharedBytes : members * bytes;
  return LaunchWithSharedMemory<Start::kEarly>(
      type == DataType::kF16 ? SpansKernel<DataType::kF16> : SpansKernel<DataType::kBF16>, blocks,
      members * team, shared_bytes, stream, batch, team, bytes / 2, blocks);
}

}  // namespace gemmd::kernels::tiny
