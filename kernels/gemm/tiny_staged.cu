// Tiny products of any type, order and alignment, in ordinary arithmetic.
// Work:   a block owns as many members as fit in its shared memory, and a thread 4 x 4 of one.
// Memory: the block's threads take the members' elements in the order of memory, so that accesses
//         are coalesced however small or odd a member is. In shared memory the lines of a step of k
//         are adjacent, and a thread reads four at once. D leaves the same way.
// Edges:  a patch that sticks out multiplies whatever lies there, and those sums are not stored.
#include <algorithm>

#include <cuda_pipeline_primitives.h>

#include "kernels/device/grid.cuh"
#include "kernels/gemm/tiny.cuh"

namespace gemmd::kernels::tiny {
namespace {

constexpr int kPatch = 4;
// Small enough that several blocks share a multiprocessor, and some are always loading.
constexpr int kSharedBytes = 36 << 10;

// How one matrix of each member is walked, and where its elements are in shared memory. It goes in
// pieces: vectors where the two orders agree and all is aligned, and otherwise elements.
struct Walk {
  bool vectors;
  Divisor inner;
  Divisor pieces;  // Of one member.
  int inner_stride;
  int outer_stride;
  int inner_step;
  int outer_step;
  int start;  // Within a member's part of shared memory.
  int members_at_once;

  Walk(const Matrices& matrices, int bytes, int row_step, int col_step, int start_at)
      : start(start_at) {
    const bool as_is =
        matrices.rows == 1 || (matrices.cols > 1 && matrices.col_stride <= matrices.row_stride);
    vectors = bytes >= 4 && as_is == matrices.along_rows() && (as_is ? col_step : row_step) == 1 &&
              matrices.HasVectors(16 / bytes, bytes);
    const int width = vectors ? 16 / bytes : 1;
    inner = Divisor((as_is ? matrices.cols : matrices.rows) / width);
    pieces = Divisor(matrices.rows * matrices.cols / width);
    inner_stride = width * (as_is ? matrices.col_stride : matrices.row_stride);
    outer_stride = as_is ? matrices.row_stride : matrices.col_stride;
    inner_step = width * (as_is ? col_step : row_step);
    outer_step = as_is ? row_step : col_step;
    members_at_once = std::max(kThreads / pieces.value(), 1);
  }

  struct Piece {
    int offset;  // In memory.
    int within;  // The member's part.
  };
  __device__ Piece operator[](int index) const {
    const int x = inner.SplitOff(index);
    return {x * inner_stride + index * outer_stride, start + x * inner_step + index * outer_step};
  }

  // Calls `f(member, piece)` for the thread's share. A thread keeps to one piece of many members,
  // so that it seldom has to work out a place.
  template <typename F>
  __device__ __forceinline__ void ForEach(int members, F f) const {
    int first = threadIdx.x;
    int index = pieces.SplitOff(first);
    if (first >= members_at_once) return;
#pragma unroll 1
    for (; index < pieces.value(); index += kThreads) {
      const Piece piece = (*this)[index];
#pragma unroll 4
      for (int member = first; member < members; member += members_at_once) f(member, piece);
    }
  }
};

struct Staging {
  int a_pitch;  // Elements from one step of k to the next.
  int b_pitch;  // Also from one row of D to the next.
  int member_pitch;
  int members;  // In a block.
  Divisor down;
  Divisor across;
  Walk a, b, d;
};

template <typename Acc>
struct alignas(16) Four {
  Acc values[kPatch];
};

// Starts to bring one operand of the members into their parts. `addresses` are three apart.
template <DataType kType, typename Raw, typename Acc>
__device__ __forceinline__ void Stage(const Walk& walk, int members, Raw* const* addresses,
                                      int pitch, Acc* parts) {
  if constexpr (sizeof(Raw) == sizeof(Acc)) {
    auto copy = [&]<int kBytes>() {
      walk.ForEach(members, [&](int member, Walk::Piece piece) {
        __pipeline_memcpy_async(parts + (member * pitch + piece.within),
                                addresses[3 * member] + piece.offset, kBytes);
      });
    };
    walk.vectors ? copy.template operator()<16>() : copy.template operator()<sizeof(Acc)>();
  } else {
    // Asynchronous copies are at least a word, so these pass through registers.
    const int count = members * walk.pieces.value();
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
      Raw values[kInFlight];
      int targets[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        int member = min(first + u * kThreads, count - 1);
        const auto [offset, within] = walk[walk.pieces.SplitOff(member)];
        values[u] = __ldca(addresses[3 * member] + offset);
        targets[u] = member * pitch + within;
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (first + u * kThreads < count) parts[targets[u]] = Decode<Acc, kType>(values[u]);
      }
    }
  }
}

template <DataType kType>
__global__ void __launch_bounds__(kThreads, kType == DataType::kF64 ? 4 : 5)
    StagedKernel(const __grid_constant__ Batch batch, const __grid_constant__ Staging staging,
                 int64_t blocks) {
  using Acc = AccOf<kType>;
  using Raw = RawOf<BitsOf(kType)>;
  extern __shared__ uint4 memory[];
  Acc* const parts = reinterpret_cast<Acc*>(memory);
  Raw** const addresses = reinterpret_cast<Raw**>(parts + staging.members * staging.member_pitch);
  int place = threadIdx.x;
  const int j = staging.across.SplitOff(place) * kPatch;
  const int i = staging.down.SplitOff(place) * kPatch;
  Acc* const part = parts + place * staging.member_pitch;
  AwaitEarlierKernels();

  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t first = block * staging.members;
    const int members = std::min<int64_t>(staging.members, batch.count - first);
    if (block != blockIdx.x) __syncthreads();
    if (const int u = threadIdx.x; u < members) {
      addresses[3 * u] = batch.a.Of<Raw>(first + u);
      addresses[3 * u + 1] = batch.b.Of<Raw>(first + u);
      addresses[3 * u + 2] = batch.d.Of<Raw>(first + u);
    }
    __syncthreads();
    Stage<kType>(staging.a, members, addresses, staging.member_pitch, parts);
    Stage<kType>(staging.b, members, addresses + 1, staging.member_pitch, parts);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();

    Four<Acc> sums[kPatch] = {};
    if (place < members) {
      const Acc* a = part + i;
      const Acc* b = part + staging.b.start + j;
#pragma unroll 2
      for (int p = 0; p < batch.k(); ++p, a += staging.a_pitch, b += staging.b_pitch) {
        const auto left = *reinterpret_cast<const Four<Acc>*>(a);
        const auto right = *reinterpret_cast<const Four<Acc>*>(b);
#pragma unroll
        for (int e = 0; e < kPatch * kPatch; ++e)
          sums[e / kPatch].values[e % kPatch] += left.values[e / kPatch] * right.values[e % kPatch];
      }
    }
    __syncthreads();
#pragma unroll
    for (int x = 0; x < kPatch; ++x) {
      if (place >= members || i + x >= batch.m()) continue;
      if (batch.alpha != 1 || batch.c) {
#pragma unroll
        for (int y = 0; y < kPatch; ++y) {
          if (j + y < batch.n())
            sums[x].values[y] = batch.Finish<kType>(first + place, i + x, j + y, sums[x].values[y]);
        }
      }
      *reinterpret_cast<Four<Acc>*>(part + (i + x) * staging.b_pitch + j) = sums[x];
    }
    __syncthreads();
    auto store = [&]<bool kVectors>() {
      staging.d.ForEach(members, [&](int member, Walk::Piece piece) {
        Raw* to = addresses[3 * member + 2] + piece.offset;
        const Acc* from = parts + (member * staging.member_pitch + piece.within);
        kVectors ? __stwb(reinterpret_cast<uint4*>(to), *reinterpret_cast<const uint4*>(from))
                 : __stwb(to, Encode<kType>(*from));
      });
    };
    staging.d.vectors ? store.template operator()<true>() : store.template operator()<false>();
  }
}

template <DataType kType>
cudaError_t LaunchType(const Batch& batch, cudaStream_t stream) {
  constexpr int kBytes = BitsOf(kType) / 8;
  constexpr int kElementBytes = sizeof(AccOf<kType>);
  // An odd number of vectors, which staggers the banks.
  auto odd = [](int64_t elements) { return static_cast<int>(elements) | 16 / kElementBytes; };
  const int a_pitch = odd(RoundUp(batch.m(), kPatch));
  const int b_pitch = odd(RoundUp(batch.n(), kPatch));
  const int member_pitch = odd(std::max(batch.k() * (a_pitch + b_pitch), batch.m() * b_pitch));
  const int member_bytes = member_pitch * kElementBytes + 3 * sizeof(void*);
  const Divisor down(CeilDiv(batch.m(), kPatch)), across(CeilDiv(batch.n(), kPatch));
  // A short batch is spread over the whole GPU.
  int members = std::max<int64_t>(
      1, std::min<int64_t>({kThreads / (down.value() * across.value()), kSharedBytes / member_bytes,
                            CeilDiv(batch.count, 2 * CurrentGpu().multiprocessors)}));
  // Where a block passes over many members at once, its last pass should be full too.
  if (const int pass = kThreads / (batch.m() * batch.n()); pass > 0 && members > 4 * pass) {
    members -= members % pass;
  }
  const Staging staging = {a_pitch,
                           b_pitch,
                           member_pitch,
                           members,
                           down,
                           across,
                           Walk(batch.a, kBytes, 1, a_pitch, 0),
                           Walk(batch.b, kBytes, 1, b_pitch, batch.k() * a_pitch),
                           Walk(batch.d, kBytes, b_pitch, 1, 0)};
  const int64_t blocks = CeilDiv(batch.count, members);
  return LaunchWithSharedMemory<Start::kEarly>(StagedKernel<kType>, blocks, kThreads,
                                               members * member_bytes, stream, batch, staging,
                                               blocks);
}

}  // namespace

cudaError_t LaunchStaged(DataType type, const Batch& batch, cudaStream_t stream) {
  using enum DataType;
  if (type == kF64) return LaunchType<kF64>(batch, stream);
  if (type == kF32) return LaunchType<kF32>(batch, stream);
  return type == kF16 ? LaunchType<kF16>(batch, stream) : LaunchType<kBF16>(batch, stream);
}

}  // namespace gemmd::kernels::tiny
