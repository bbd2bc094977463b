#include "server/backend/cuda/lt_descriptors.h"

namespace gemmd::server {
namespace {

cudaDataType CudaTypeOf(DataType type) {
  using enum DataType;
  switch (type) {
    case kF64:
      return CUDA_R_64F;
    case kF16:
      return CUDA_R_16F;
    case kBF16:
      return CUDA_R_16BF;
    case kF8E4M3:
      return CUDA_R_8F_E4M3;
    case kF8E5M2:
      return CUDA_R_8F_E5M2;
    case kI8:
      return CUDA_R_8I;
    case kI32:
      return CUDA_R_32I;
    case kC64:
      return CUDA_C_32F;
    case kC128:
      return CUDA_C_64F;
    default:
      return CUDA_R_32F;
  }
}

cublasComputeType_t ComputeTypeOf(const LtShape& shape) {
  if (shape.accumulator == DataType::kI32) return CUBLAS_COMPUTE_32I;
  if (shape.accumulator == DataType::kF64 || shape.accumulator == DataType::kC128)
    return CUBLAS_COMPUTE_64F;
  return shape.precision == Precision::kTf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

cublasOperation_t OperationOf(LtShape::Turn turn) {
  if (turn == LtShape::Turn::kNone) return CUBLAS_OP_N;
  return turn == LtShape::Turn::kTranspose ? CUBLAS_OP_T : CUBLAS_OP_C;
}

cublasLtMatmulMatrixScale_t ScaleModeOf(Recipe recipe) {
  if (recipe == Recipe::kPerLine) return CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  return recipe == Recipe::kBlock1d ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                    : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

// The constants are flags, and their unions are the combined epilogues.
uint32_t EpilogueOf(const LtShape& shape) {
  uint32_t epilogue = 0;
  if (shape.bias) epilogue |= CUBLASLT_EPILOGUE_BIAS;
  if (shape.activation == Activation::kRelu) epilogue |= CUBLASLT_EPILOGUE_RELU;
  if (shape.activation == Activation::kGeluTanh)
    epilogue |= shape.pre_activation ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU;
  return epilogue != 0 ? epilogue : uint32_t{CUBLASLT_EPILOGUE_DEFAULT};
}

}  // namespace

void LtDescriptors::Note(cublasStatus_t result) {
  if (status == CUBLAS_STATUS_SUCCESS) status = result;
}

template <typename T>
void LtDescriptors::Set(cublasLtMatmulDescAttributes_t attribute, T value) {
  Note(cublasLtMatmulDescSetAttribute(&matmul, attribute, static_cast<const void*>(&value),
                                      sizeof(T)));
}

void LtDescriptors::Describe(cublasLtMatrixLayoutOpaque_t& layout, const LtShape::Matrix& matrix,
                             int64_t rows, int64_t cols, const LtShape& shape) {
  Note(cublasLtMatrixLayoutInit(&layout, CudaTypeOf(matrix.data_type()), rows, cols, matrix.ld));
  auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    Note(cublasLtMatrixLayoutSetAttribute(&layout, attribute, &value, sizeof(value)));
  };
  if (shape.batch == 1) return;
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(shape.batch));
  if (shape.by_address) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, uint32_t{CUBLASLT_BATCH_MODE_POINTER_ARRAY});
  } else {
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
}

LtDescriptors::LtDescriptors(const LtShape& shape, const Pointers& pointers) {
  Note(cublasLtMatmulDescInit(&matmul, ComputeTypeOf(shape), CudaTypeOf(shape.accumulator)));
  const bool turned_a = shape.turn_a != LtShape::Turn::kNone;
  const bool turned_b = shape.turn_b != LtShape::Turn::kNone;
  Describe(a, shape.a, turned_a ? shape.k : shape.m, turned_a ? shape.m : shape.k, shape);
  Describe(b, shape.b, turned_b ? shape.n : shape.k, turned_b ? shape.k : shape.n, shape);
  Describe(c, shape.c ? shape.c : shape.d, shape.m, shape.n, shape);
  Describe(d, shape.d, shape.m, shape.n, shape);

  Set(CUBLASLT_MATMUL_DESC_TRANSA, OperationOf(shape.turn_a));
  Set(CUBLASLT_MATMUL_DESC_TRANSB, OperationOf(shape.turn_b));
  Set(CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(shape));
  if (shape.scalars_on_device) Set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  if (shape.bias) {
    Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
    Set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CudaTypeOf(shape.bias.data_type()));
    Set(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, shape.bias.batch_stride);
  }
  if (shape.pre_activation) {
    Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointers.pre_activation);
    Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, shape.pre_activation.ld);
    Set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, shape.pre_activation.batch_stride);
  }
  if (shape.recipe_a != Recipe::kNone) {
    Set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, ScaleModeOf(shape.recipe_a));
    Set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, ScaleModeOf(shape.recipe_b));
    Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.a_scales);
    Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.b_scales);
  }
}

}  // namespace gemmd::server
