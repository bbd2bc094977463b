// Work: a thread owns several of the output's aligned 16-byte vectors, and gathers each from the
//       words of the input that cover it. The ends of a row that fill no vector are stored
//       bytewise.
#include "kernels/device/grid.cuh"
#include "kernels/device/loose_bytes.cuh"
#include "kernels/elementwise/copy_rows.cuh"

namespace gemmd::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsEach = 2;
// Shorter rows are mostly ends.
constexpr int64_t kLeastRowBytes = 64;

// A tensor of bytes.
Tensor AsBytes(Tensor tensor) {
  for (int64_t* count : {&tensor.cols, &tensor.row_stride, &tensor.batch_stride})
    *count = BytesOf(tensor.type, *count);
  tensor.type = DataType::kU8;
  return tensor;
}

template <typename Unit>
__global__ void __launch_bounds__(kThreads)
    CopyRowsKernel(const __grid_constant__ Tensor input, const __grid_constant__ Tensor output,
                   int64_t vectors_across, int64_t blocks) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    LooseBytes<Unit> bytes[kVectorsEach];
    char* targets[kVectorsEach];
    int counts[kVectorsEach];
#pragma unroll
    for (int v = 0; v < kVectorsEach; ++v) {
      int64_t b = (block * kVectorsEach + v) * kThreads + threadIdx.x;
      const int64_t vector = SplitOff(b, vectors_across);
      const int64_t i = SplitOff(b, output.rows);
      char* row = static_cast<char*>(output.data) + output.Index(b, i, 0);
      const int64_t start = 16 * vector - reinterpret_cast<uintptr_t>(row) % 16;
      const int64_t begin = std::max<int64_t>(start, 0);
      const int64_t end = b < output.batch ? std::min(start + 16, output.cols) : 0;
      targets[v] = row + begin;
      counts[v] = std::max<int64_t>(end - begin, 0);
      bytes[v].Fetch(static_cast<const char*>(input.data) + input.Index(b, i, 0) + begin,
                     std::clamp<int64_t>(i < input.rows ? input.cols - begin : 0, 0, counts[v]));
    }
#pragma unroll
    for (int v = 0; v < kVectorsEach; ++v) {
      uint4 value = bytes[v].Get();
      if (counts[v] == 16) {
        *reinterpret_cast<uint4*>(targets[v]) = value;
        continue;
      }
#pragma unroll 1
      for (int done = 0; done < counts[v]; done += sizeof(Unit)) {
        *reinterpret_cast<Unit*>(targets[v] + done) = value.x;
        constexpr int kBits = 8 * sizeof(Unit);
        value = {__funnelshift_r(value.x, value.y, kBits), __funnelshift_r(value.y, value.z, kBits),
                 __funnelshift_r(value.z, value.w, kBits), value.w >> kBits};
      }
    }
  }
}

}  // namespace

std::optional<cudaError_t> TryCopyRows(const ops::Convert<Tensor>& op, cudaStream_t stream) {
  const DataType type = op.output.type;
  if (op.input.quantized() || op.conjugate || op.input.elements.type != type ||
      type == DataType::kF4E2M1 || op.input.elements.col_stride != 1 || op.output.col_stride != 1 ||
      BytesOf(type, op.output.cols) < kLeastRowBytes) {
    return std::nullopt;
  }
  const Tensor output = AsBytes(op.output);
  const bool aligned =
      (reinterpret_cast<uintptr_t>(output.data) | output.row_stride | output.batch_stride) % 16 ==
      0;
  const int64_t across = CeilDiv(output.cols + (aligned ? 0 : 15), 16);
  const int64_t blocks = CeilDiv(output.batch * output.rows * across, kThreads * kVectorsEach);
  return LaunchBlocks(BitsOf(type) == 8 ? CopyRowsKernel<uint8_t> : CopyRowsKernel<uint16_t>,
                      blocks, kThreads, stream, AsBytes(op.input.elements), output, across, blocks);
}

}  // namespace gemmd::kernels
