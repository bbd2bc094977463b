// Copies chosen rows of a matrix.
// Work: a thread owns one word of the output: an element or, where rows are contiguous, as many
//       bytes up to 16 as their alignment allows.
#include "common/ops/routing.h"
#include "gemmd/kernels/routing.h"
#include "kernels/device/words.cuh"

namespace gemmd::kernels {
namespace {

using GatherRows = ops::GatherRows<Tensor>;

// The columns and strides of both matrices count words.
template <typename Word>
__global__ void __launch_bounds__(kElementThreads)
    GatherRowsKernel(const __grid_constant__ GatherRows op) {
  AwaitEarlierKernels();
  if (IsSet(op.skip)) return;
  ForEachNumber(op.output.elements(), [&](int64_t i) {
    const int64_t j = SplitOff(i, op.output.cols);
    GatherElement<Word>(op, i, j);
  });
}

}  // namespace

cudaError_t Launch(const GatherRows& given, cudaStream_t stream) {
  GatherRows op = given;
  return WithWord(WidenRows(op.input, op.output), [&]<typename Word>() {
    return LaunchForEach(GatherRowsKernel<Word>, op.output.elements(), stream, op);
  });
}

}  // namespace gemmd::kernels
