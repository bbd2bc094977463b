// Gathering and scattering by index.
// Work: a thread moves a few words of the picked elements. A word is an element or, where whole
//       contiguous rows are picked, as many bytes up to 16 as their alignment allows.
#include "common/ops/indexing.h"
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/device/words.cuh"

namespace gemmd::kernels {
namespace {

using Gather = ops::Gather<Tensor>;
using Scatter = ops::Scatter<Tensor>;

// Calls `f(b, i, j)` for this thread's share of the elements, following the contiguous axis.
template <typename F>
__device__ __forceinline__ void ForEachElement(const Layout& layout, F&& f) {
  const bool along_rows = layout.RunsAlongRows();
  ForEachNumber(layout.elements(), [&](int64_t b) {
    const int64_t inner = SplitOff(b, along_rows ? layout.cols : layout.rows);
    const int64_t outer = SplitOff(b, along_rows ? layout.rows : layout.cols);
    f(b, along_rows ? outer : inner, along_rows ? inner : outer);
  });
}

__global__ void __launch_bounds__(kElementThreads)
    CheckIndicesKernel(const __grid_constant__ ops::CheckIndices<Tensor> op) {
  AwaitEarlierKernels();
  ForEachElement(op.checked, [&](int64_t b, int64_t i, int64_t j) { CheckIndex(op, b, i, j); });
}

// With kWholeRows, a thread looks up its row's index once.
template <typename Word, bool kWholeRows>
__global__ void __launch_bounds__(kElementThreads)
    GatherKernel(const __grid_constant__ Gather op, const MoveGrid<Word> grid) {
  AwaitEarlierKernels();
  if (IsSet(op.skip)) return;
  grid.ForEach([&](int64_t b, int64_t i, int64_t j) {
    const int64_t row = WordAt<int64_t>(op.indices, b, i, kWholeRows ? 0 : j);
    return Move<Word>{GatheredWord<Word>(op, b, row, j), &WordAt<Word>(op.output, b, i, j)};
  });
}

__global__ void __launch_bounds__(kElementThreads)
    GatherValuesKernel(const __grid_constant__ Gather op) {
  AwaitEarlierKernels();
  if (IsSet(op.skip)) return;
  ForEachElement(op.output, [&](int64_t b, int64_t i, int64_t j) { GatherValue(op, b, i, j); });
}

// The last row of updates that goes where row i does. Only the places that an index names are ever
// touched, so the time does not grow with the output.
__device__ __forceinline__ long long& WinnerOf(const Scatter& op, int64_t b, int64_t i, int64_t j) {
  return WordAt<long long>(op.winners, b, WordAt<int64_t>(op.indices, b, i, j), j);
}

// Launched twice: to clear the winners, and then to `compete`.
__global__ void __launch_bounds__(kElementThreads)
    WinnersKernel(const __grid_constant__ Scatter op, const Layout indices, bool compete) {
  AwaitEarlierKernels();
  if (IsSet(op.skip)) return;
  ForEachElement(indices, [&](int64_t b, int64_t i, int64_t j) {
    if (compete) {
      atomicMax(&WinnerOf(op, b, i, j), static_cast<long long>(i));
    } else {
      WinnerOf(op, b, i, j) = 0;
    }
  });
}

// With kWholeRows, a thread looks up its row's index and winner once.
template <typename Word, bool kWholeRows>
__global__ void __launch_bounds__(kElementThreads)
    ScatterKernel(const __grid_constant__ Scatter op, const MoveGrid<Word> grid) {
  AwaitEarlierKernels();
  if (IsSet(op.skip)) return;
  grid.ForEach([&](int64_t b, int64_t i, int64_t j) {
    const int64_t col = kWholeRows ? 0 : j;
    Word* to = &WordAt<Word>(op.output, b, WordAt<int64_t>(op.indices, b, i, col), j);
    return Move<Word>{&WordAt<Word>(op.updates, b, i, j),
                      !op.winners || WinnerOf(op, b, i, col) == i ? to : nullptr};
  });
}

// Returns the bytes in a word.
int64_t WidenIfWholeRows(const Tensor& indices, Tensor& from, Tensor& to) {
  return indices.col_stride == 0 ? WidenRows(from, to) : BytesOf(from.type, 1);
}

}  // namespace

cudaError_t Launch(const ops::CheckIndices<Tensor>& op, cudaStream_t stream) {
  return LaunchForEach(CheckIndicesKernel, op.checked.elements(), stream, op);
}

cudaError_t Launch(const Gather& given, cudaStream_t stream) {
  Gather op = given;
  if (op.input.quantized())
    return LaunchForEach(GatherValuesKernel, op.output.elements(), stream, op);
  return WithWord(WidenIfWholeRows(op.indices, op.input.elements, op.output), [&]<typename Word>() {
    const auto kernel =
        op.indices.col_stride == 0 ? GatherKernel<Word, true> : GatherKernel<Word, false>;
    return MoveGrid<Word>(op.output).Launch(kernel, stream, op);
  });
}

cudaError_t Launch(const Scatter& given, cudaStream_t stream) {
  Scatter op = given;
  if (op.winners) {
    const Layout indices =
        Layout::RowMajor(DataType::kI64, op.indices.rows, op.winners.cols, op.winners.batch);
    for (const bool compete : {false, true}) {
      if (const cudaError_t error =
              LaunchForEach(WinnersKernel, indices.elements(), stream, op, indices, compete))
        return error;
    }
  }
  return WithWord(WidenIfWholeRows(op.indices, op.updates, op.output), [&]<typename Word>() {
    const auto kernel =
        op.indices.col_stride == 0 ? ScatterKernel<Word, true> : ScatterKernel<Word, false>;
    return MoveGrid<Word>(op.updates).Launch(kernel, stream, op);
  });
}

}  // namespace gemmd::kernels
