// Chooses the kernel for a format of weights.
#include "kernels/gemm/weights/multiply.cuh"

namespace gemmd::kernels::weights {

template <DataType kType>
cudaError_t Multiply(const Job& job, cudaStream_t stream) {
  using enum DataType;
  const DataType element = job.weights.elements.type;
  const Recipe recipe = job.weights.recipe;
  if constexpr (kType == kBF16) {
    if (recipe == Recipe::kMxfp4)
      return LaunchMultiply<kType, kF4E2M1, Recipe::kMxfp4>(job, stream);
    if (recipe == Recipe::kMxfp8) {
      return element == kF8E4M3 ? LaunchMultiply<kType, kF8E4M3, Recipe::kMxfp8>(job, stream)
                                : LaunchMultiply<kType, kF8E5M2, Recipe::kMxfp8>(job, stream);
    }
  }
  if constexpr (IsHalf(kType)) {
    if (recipe == Recipe::kNvfp4)
      return LaunchMultiply<kType, kF4E2M1, Recipe::kNvfp4>(job, stream);
    if (element == kF8E5M2) return LaunchMultiply<kType, kF8E5M2>(job, stream);
    if (element == kI8) return LaunchMultiply<kType, kI8>(job, stream);
  }
  return LaunchMultiply<kType, kF8E4M3>(job, stream);
}

template cudaError_t Multiply<DataType::kBF16>(const Job&, cudaStream_t);
template cudaError_t Multiply<DataType::kF16>(const Job&, cudaStream_t);
template cudaError_t Multiply<DataType::kF8E4M3>(const Job&, cudaStream_t);

}  // namespace gemmd::kernels::weights
