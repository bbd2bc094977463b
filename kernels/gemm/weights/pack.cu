// The order of k within a slab is free as long as both sides agree. Each of a quad's lanes decodes
// 32 adjacent weights, and the tensor cores take one word from each lane in turn, so the rows are
// shuffled to match and the weights never are. Rows are padded with zeros to whole slabs.
// Work: a thread owns eight elements. For groups, one more block cuts them into bands.
#include <cub/block/block_scan.cuh>

#include "kernels/device/halves.cuh"
#include "kernels/gemm/weights/job.cuh"

namespace gemmd::kernels::weights {
namespace {

using enum DataType;

constexpr int kRun = 8;
constexpr int kSlabThreads = kSlabDepth / kRun;

__device__ void CutIntoBands(const Job& job) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage storage;
  const int groups = job.skip && *job.skip != 0 ? 0 : job.groups;
  int count = 0;
  for (int first = 0; first < groups; first += kThreads) {
    const int group = first + threadIdx.x;
    const int begin = job.offsets[min(group, groups)], end = job.offsets[min(group + 1, groups)];
    int before, total;
    Scan(storage).ExclusiveSum(static_cast<int>(CeilDiv(end - begin, job.band_rows())), before,
                               total);
    Band* band = job.bands + count + before;
    for (int row = begin; row < end; row += job.band_rows())
      *band++ = {group, row, min(job.band_rows(), end - row)};
    count += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) *job.band_count = count;
}

// Lane 4 q + w of a slab has some of the words that go with the weights of a quad's lane q. They
// leave as vectors of one word for each q.
template <int kWords>
__device__ __forceinline__ void StoreSlab(const uint32_t (&words)[kWords], bool real, void* to) {
  __shared__ uint4 slabs[kThreads / kSlabThreads][4 * kWords];
  const int lane = threadIdx.x % kSlabThreads;
  uint4* slab = slabs[threadIdx.x / kSlabThreads];
  __syncwarp();
#pragma unroll
  for (int w = 0; w < kWords; ++w)
    reinterpret_cast<uint32_t*>(slab + lane % 4 * kWords + w)[lane / 4] = words[w];
  __syncwarp();
  if (real && lane < 4 * kWords) static_cast<uint4*>(to)[lane] = slab[lane];
}

template <DataType kType>
__global__ void __launch_bounds__(kThreads) PackKernel(const __grid_constant__ Job job) {
  const Tensor& rows = job.rows.elements;
  int64_t row =
      (int64_t{blockIdx.x - (job.offsets != nullptr)} * kThreads + threadIdx.x) / kSlabThreads;
  const int64_t slab = SplitOff(row, job.slabs);
  int64_t b = row;
  const int64_t i = SplitOff(b, rows.rows);
  const bool real = b < rows.batch;
  const Run run = {b, i, slab * kSlabDepth + threadIdx.x % kSlabThreads * kRun};
  constexpr TypeSet kTypes =
      TypesWhere([](DataType type) { return kType == kF8E4M3 ? type == kType : IsHalf(type); });
  AwaitEarlierKernels();
  if (job.offsets && blockIdx.x == 0) return CutIntoBands(job);
  float values[kRun] = {};
  if (real) LoadRun<kTypes>(rows, run, values);
  auto* to = static_cast<RawOf<BitsOf(kType)>*>(job.packed.data) +
             job.packed.Index(0, row * job.pieces, slab * kSlabDepth);

  if constexpr (kType == kF8E4M3) {
    uint32_t words[2] = {};
#pragma unroll
    for (int n = 0; n < kRun; ++n) words[n / 4] |= uint32_t{Encode<kType>(values[n])} << n % 4 * 8;
    StoreSlab(words, real, to);
    if (real && threadIdx.x % kSlabThreads == 0)
      FloatAt(job.row_scales, 0, slab, row) =
          job.rows.quantized() ? ScaleOf(job.rows, b, i, run.j) : 1;
  } else {
    const bool fp4 = job.weights.elements.type == kF4E2M1;
    for (int piece = 0; piece < job.pieces; ++piece, to += job.packed.row_stride) {
      uint32_t words[4];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        words[p] = fp4 ? PackPair<kType>(values[p], values[p + 4])
                       : PackPair<kType>(values[2 * p], values[2 * p + 1]);
      }
      StoreSlab(words, real, to);
#pragma unroll
      for (float& value : values)
        value = isfinite(value) ? value - Decode<float, kType>(Encode<kType>(value)) : 0;
    }
  }
}

}  // namespace

cudaError_t Pack(const Job& job, cudaStream_t stream) {
  const DataType type = job.packed.type;
  const int64_t threads = job.packed.rows / job.pieces * job.slabs * kSlabThreads;
  return LaunchBlocks<Start::kEarly>(type == kF16    ? PackKernel<kF16>
                                     : type == kBF16 ? PackKernel<kBF16>
                                                     : PackKernel<kF8E4M3>,
                                     CeilDiv(threads, kThreads) + (job.offsets != nullptr),
                                     kThreads, stream, job);
}

}  // namespace gemmd::kernels::weights
