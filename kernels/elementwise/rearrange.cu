// Copies between a strided matrix and a nested layout.
// Work: a thread moves a few elements, and neighbouring threads follow the matrix's contiguous
// axis.
#include <utility>

#include "gemmd/kernels/rearrange.h"
#include "kernels/device/words.cuh"

namespace gemmd::kernels {
namespace {

template <typename Word>
__global__ void __launch_bounds__(kElementThreads)
    RearrangeKernel(const __grid_constant__ ops::Rearrange<Tensor> op, const MoveGrid<Word> grid) {
  AwaitEarlierKernels();
  grid.ForEach([&](int64_t b, int64_t i, int64_t j) {
    Word* there =
        static_cast<Word*>(op.packed.data) + b * op.packed.batch_stride + op.layout.Index(i, j);
    if (i >= op.matrix.rows || j >= op.matrix.cols) return Move<Word>{nullptr, there};
    Word* here = static_cast<Word*>(op.matrix.data) + op.matrix.Index(b, i, j);
    return op.packs ? Move<Word>{here, there} : Move<Word>{there, here};
  });
}

}  // namespace

cudaError_t Launch(const ops::Rearrange<Tensor>& given, cudaStream_t stream) {
  ops::Rearrange<Tensor> op = given;
  if (!op.matrix.RunsAlongRows()) {
    op.matrix = Transposed(op.matrix);
    std::swap(op.layout.rows, op.layout.cols);
  }
  const Layout walked = op.Walked();
  return WithWord(BytesOf(op.matrix.type, 1), [&]<typename Word>() {
    return MoveGrid<Word>(walked).Launch(RearrangeKernel<Word>, stream, op);
  });
}

}  // namespace gemmd::kernels
