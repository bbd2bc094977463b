// What the kernels for tiny products take, and which of them runs.
#include <algorithm>
#include <bit>

#include "gemmd/kernels/tiny_gemm.h"
#include "kernels/gemm/forms.h"
#include "kernels/gemm/tiny.cuh"

namespace gemmd::kernels {
namespace tiny {
namespace {

// Keeps offsets within a member in an int.
constexpr int64_t kMostStride = 1 << 24;

constexpr int64_t kMostSideOfSpans = 1024;
// Less would leave most of a tile of the tensor cores empty.
constexpr int kLeastWorkOfSpans = 2048;

cudaError_t LaunchBatch(DataType type, const Batch& batch, cudaStream_t stream) {
  if (std::max({batch.m(), batch.n(), batch.k()}) > kMostSide)
    return LaunchSpans(type, batch, stream);
  if (IsHalf(type)) {
    if (const auto result = TryTensorCores(type, batch, stream)) return *result;
    if (batch.m() * batch.n() * batch.k() >= kLeastWorkOfSpans && FitsAsSpans(batch))
      return LaunchSpans(type, batch, stream);
  }
  return LaunchStaged(type, batch, stream);
}

Matrices MatricesOf(const Tensor& tensor, const void* const* each, int alignment) {
  const uint64_t bits =
      each ? alignment
           : reinterpret_cast<uintptr_t>(tensor.data) |
                 (tensor.batch > 1 ? BytesOf(tensor.type, tensor.batch_stride) : 0);
  return {tensor.data,
          const_cast<void* const*>(each),
          tensor.batch_stride,
          static_cast<int>(tensor.rows > 1 ? tensor.row_stride : 0),
          static_cast<int>(tensor.cols > 1 ? tensor.col_stride : 0),
          static_cast<int>(tensor.rows),
          static_cast<int>(tensor.cols),
          1 << std::countr_zero(bits | 16)};
}

Batch BatchOf(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& shape,
              const MemberAddresses& members) {
  const bool as_is = shape.results.d.RunsAlongRows();
  const ops::Product<Tensor> product = WithRowMajorResult(shape);
  const int alignment = members.alignment;
  return {MatricesOf(product.a.elements, as_is ? members.a : members.b, alignment),
          MatricesOf(Transposed(product.b.elements), as_is ? members.b : members.a, alignment),
          MatricesOf(product.results.c, members.c, alignment),
          MatricesOf(product.results.d, members.d, alignment),
          members.count,
          arithmetic.alpha.real,
          arithmetic.beta.real};
}

}  // namespace
}  // namespace tiny

bool TinyGemmTakes(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product) {
  const DataType type = product.results.d.type;
  auto compact = [](const Tensor& tensor) {
    return (tensor.rows <= 1 || tensor.row_stride <= tiny::kMostStride) &&
           (tensor.cols <= 1 || tensor.col_stride <= tiny::kMostStride);
  };
  const int64_t side = std::max({product.m(), product.n(), product.k()});
  const bool fits =
      side <= tiny::kMostSide || (IsHalf(type) && side <= tiny::kMostSideOfSpans &&
                                  tiny::FitsAsSpans(tiny::BatchOf(arithmetic, product, {})));
  return fits && IsWideFloat(type) && product.a.elements.type == type &&
         IsPlainProduct(arithmetic, product) && compact(product.a.elements) &&
         compact(product.b.elements) && compact(product.results.c) && compact(product.results.d);
}

cudaError_t TinyGemm(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product,
                     cudaStream_t stream) {
  return TinyGemm(arithmetic, product, {.count = product.batch()}, stream);
}

cudaError_t TinyGemm(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& shape,
                     const MemberAddresses& members, cudaStream_t stream) {
  if (members.count == 0 || shape.m() == 0 || shape.n() == 0) return cudaSuccess;
  return tiny::LaunchBatch(shape.results.d.type, tiny::BatchOf(arithmetic, shape, members), stream);
}

}  // namespace gemmd::kernels
