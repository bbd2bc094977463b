#include "kernels/gemm/tensor_maps.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/device/driver.h"
#include "kernels/gemm/forms.h"

namespace gemmd::kernels {
namespace {

// Coordinates are 32-bit, and a box may start a little beyond the matrix.
constexpr int64_t kMostExtent = (int64_t{1} << 31) - 1024;
constexpr int64_t kMostStrideBytes = (int64_t{1} << 40) - 16;

// In bytes. That of an axis of length 1 means nothing, but must still be valid.
int64_t StrideBytes(const Tensor& tensor, int64_t extent, int64_t stride) {
  return extent > 1 ? BytesOf(tensor.type, stride) : 16;
}

}  // namespace

bool IsMappable(const Tensor& tensor) {
  const int64_t row = StrideBytes(tensor, tensor.rows, tensor.row_stride);
  const int64_t member = StrideBytes(tensor, tensor.batch, tensor.batch_stride);
  return !tensor.empty() && HasAlignedRows(tensor) && std::min(row, member) > 0 &&
         std::max(row, member) <= kMostStrideBytes &&
         std::max({tensor.rows, tensor.cols, tensor.batch}) <= kMostExtent;
}

cudaError_t MapRows(const Tensor& tensor, int box_rows, CUtensorMap& map) {
  const int element_bytes = BitsOf(tensor.type) / 8;
  auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array extents = {wide(tensor.cols), wide(tensor.rows), wide(tensor.batch)};
  const std::array strides = {wide(StrideBytes(tensor, tensor.rows, tensor.row_stride)),
                              wide(StrideBytes(tensor, tensor.batch, tensor.batch_stride))};
  const std::array<cuuint32_t, 3> box = {static_cast<cuuint32_t>(kBoxRowBytes / element_bytes),
                                         static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  const CUresult result = GEMMD_DRIVER_CALL(
      cuTensorMapEncodeTiled, &map,
      element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      extents.size(), tensor.data, extents.data(), strides.data(), box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace gemmd::kernels
