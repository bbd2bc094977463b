// Holds the public enums and limits to the API: whatever is added there stops the build here.
#include <initializer_list>

#include <grpcpp/support/status_code_enum.h>

#include "gemmd/client.h"
#include "gemmd/v1/service.pb.h"

namespace gemmd::v1 {
namespace {

template <typename Ours, typename Theirs>
struct Pair {
  Ours ours;
  Theirs theirs;
};

// Whether `pairs` have equal numbers, which run without a gap from 0 or 1 to the API's `last`.
template <typename Ours, typename Theirs>
constexpr bool Mirrors(Theirs last, std::initializer_list<Pair<Ours, Theirs>> pairs) {
  int number = pairs.begin()->theirs == 0 ? 0 : 1;
  for (const auto& [ours, theirs] : pairs) {
    if (static_cast<int>(ours) != number || theirs != number) return false;
    ++number;
  }
  return number == last + 1;
}

static_assert(Mirrors<gemmd::DataType>(DataType_MAX, {{gemmd::DataType::kF64, DATA_TYPE_F64},
                                                      {gemmd::DataType::kF32, DATA_TYPE_F32},
                                                      {gemmd::DataType::kF16, DATA_TYPE_F16},
                                                      {gemmd::DataType::kBF16, DATA_TYPE_BF16},
                                                      {gemmd::DataType::kF8E4M3, DATA_TYPE_F8_E4M3},
                                                      {gemmd::DataType::kF8E5M2, DATA_TYPE_F8_E5M2},
                                                      {gemmd::DataType::kF8E8M0, DATA_TYPE_F8_E8M0},
                                                      {gemmd::DataType::kF4E2M1, DATA_TYPE_F4_E2M1},
                                                      {gemmd::DataType::kI8, DATA_TYPE_I8},
                                                      {gemmd::DataType::kI16, DATA_TYPE_I16},
                                                      {gemmd::DataType::kI32, DATA_TYPE_I32},
                                                      {gemmd::DataType::kI64, DATA_TYPE_I64},
                                                      {gemmd::DataType::kU8, DATA_TYPE_U8},
                                                      {gemmd::DataType::kC64, DATA_TYPE_C64},
                                                      {gemmd::DataType::kC128, DATA_TYPE_C128}}));

static_assert(Mirrors<gemmd::Order>(
    Order_MAX, {{gemmd::Order::kDefault, ORDER_UNSPECIFIED},
                {gemmd::Order::kRowMajor, ORDER_ROW_MAJOR},
                {gemmd::Order::kColumnMajor, ORDER_COLUMN_MAJOR},
                {gemmd::Order::kRowMajorInterleaved, ORDER_ROW_MAJOR_INTERLEAVED},
                {gemmd::Order::kColumnMajorInterleaved, ORDER_COLUMN_MAJOR_INTERLEAVED},
                {gemmd::Order::kCute, ORDER_CUTE}}));

static_assert(Mirrors<gemmd::Recipe>(Recipe_MAX, {{gemmd::Recipe::kNone, RECIPE_UNSPECIFIED},
                                                  {gemmd::Recipe::kPerTensor, RECIPE_PER_TENSOR},
                                                  {gemmd::Recipe::kPerLine, RECIPE_PER_LINE},
                                                  {gemmd::Recipe::kBlock1d, RECIPE_BLOCK_1D},
                                                  {gemmd::Recipe::kBlock2d, RECIPE_BLOCK_2D},
                                                  {gemmd::Recipe::kMxfp8, RECIPE_MXFP8},
                                                  {gemmd::Recipe::kMxfp4, RECIPE_MXFP4},
                                                  {gemmd::Recipe::kNvfp4, RECIPE_NVFP4}}));

static_assert(Mirrors<gemmd::Orientation>(
    Orientation_MAX, {{gemmd::Orientation::kRowwise, ORIENTATION_ROWWISE},
                      {gemmd::Orientation::kColumnwise, ORIENTATION_COLUMNWISE}}));

static_assert(Mirrors<gemmd::ScaleLayout>(
    ScaleLayout_MAX, {{gemmd::ScaleLayout::kCompact, SCALE_LAYOUT_COMPACT},
                      {gemmd::ScaleLayout::kSwizzled, SCALE_LAYOUT_SWIZZLED}}));

static_assert(Mirrors<gemmd::Transpose>(
    Transpose_MAX, {{gemmd::Transpose::kNone, TRANSPOSE_NONE},
                    {gemmd::Transpose::kTranspose, TRANSPOSE_TRANSPOSE},
                    {gemmd::Transpose::kConjugateTranspose, TRANSPOSE_CONJUGATE_TRANSPOSE},
                    {gemmd::Transpose::kConjugate, TRANSPOSE_CONJUGATE}}));

static_assert(Mirrors<gemmd::Activation>(Activation_MAX,
                                         {{gemmd::Activation::kNone, ACTIVATION_UNSPECIFIED},
                                          {gemmd::Activation::kRelu, ACTIVATION_RELU},
                                          {gemmd::Activation::kGeluTanh, ACTIVATION_GELU_TANH},
                                          {gemmd::Activation::kGeluErf, ACTIVATION_GELU_ERF},
                                          {gemmd::Activation::kSilu, ACTIVATION_SILU}}));

static_assert(Mirrors<gemmd::Precision>(Precision_MAX,
                                        {{gemmd::Precision::kFull, PRECISION_UNSPECIFIED},
                                         {gemmd::Precision::kTf32, PRECISION_TF32},
                                         {gemmd::Precision::kSplit, PRECISION_SPLIT}}));

static_assert(Mirrors<gemmd::Function>(Function_MAX,
                                       {{gemmd::Function::kAdd, FUNCTION_ADD},
                                        {gemmd::Function::kSubtract, FUNCTION_SUBTRACT},
                                        {gemmd::Function::kMultiply, FUNCTION_MULTIPLY},
                                        {gemmd::Function::kDivide, FUNCTION_DIVIDE},
                                        {gemmd::Function::kSqrt, FUNCTION_SQRT},
                                        {gemmd::Function::kRelu, FUNCTION_RELU},
                                        {gemmd::Function::kGeluTanh, FUNCTION_GELU_TANH},
                                        {gemmd::Function::kGeluErf, FUNCTION_GELU_ERF},
                                        {gemmd::Function::kSilu, FUNCTION_SILU}}));

static_assert(Mirrors<gemmd::GroupPacking>(GroupPacking_MAX,
                                           {{gemmd::GroupPacking::kPadded, GROUP_PACKING_PADDED},
                                            {gemmd::GroupPacking::kTight, GROUP_PACKING_TIGHT}}));

static_assert(Mirrors<gemmd::Varying>(Varying_MAX, {{gemmd::Varying::kNeither, VARYING_UNSPECIFIED},
                                                    {gemmd::Varying::kRows, VARYING_ROWS},
                                                    {gemmd::Varying::kCols, VARYING_COLS}}));

static_assert(Mirrors<gemmd::ErrorReason>(
    ErrorReason_MAX, {{gemmd::ErrorReason::kUnspecified, ERROR_REASON_UNSPECIFIED},
                      {gemmd::ErrorReason::kInvalidField, ERROR_REASON_INVALID_FIELD},
                      {gemmd::ErrorReason::kOutOfBounds, ERROR_REASON_OUT_OF_BOUNDS},
                      {gemmd::ErrorReason::kBufferNotFound, ERROR_REASON_BUFFER_NOT_FOUND},
                      {gemmd::ErrorReason::kWrongInstance, ERROR_REASON_WRONG_INSTANCE},
                      {gemmd::ErrorReason::kLeaseExpired, ERROR_REASON_LEASE_EXPIRED},
                      {gemmd::ErrorReason::kBufferSealed, ERROR_REASON_BUFFER_SEALED},
                      {gemmd::ErrorReason::kBufferBusy, ERROR_REASON_BUFFER_BUSY},
                      {gemmd::ErrorReason::kLimitExceeded, ERROR_REASON_LIMIT_EXCEEDED},
                      {gemmd::ErrorReason::kReplyTooLarge, ERROR_REASON_REPLY_TOO_LARGE},
                      {gemmd::ErrorReason::kOverloaded, ERROR_REASON_OVERLOADED},
                      {gemmd::ErrorReason::kOutOfMemory, ERROR_REASON_OUT_OF_MEMORY},
                      {gemmd::ErrorReason::kDeviceCheck, ERROR_REASON_DEVICE_CHECK},
                      {gemmd::ErrorReason::kExecutionFailed, ERROR_REASON_EXECUTION_FAILED},
                      {gemmd::ErrorReason::kDependencyFailed, ERROR_REASON_DEPENDENCY_FAILED},
                      {gemmd::ErrorReason::kRepeatedRequest, ERROR_REASON_REPEATED_REQUEST},
                      {gemmd::ErrorReason::kShuttingDown, ERROR_REASON_SHUTTING_DOWN},
                      {gemmd::ErrorReason::kFeatureDisabled, ERROR_REASON_FEATURE_DISABLED},
                      {gemmd::ErrorReason::kBadCredentials, ERROR_REASON_BAD_CREDENTIALS},
                      {gemmd::ErrorReason::kNotAnOperator, ERROR_REASON_NOT_AN_OPERATOR},
                      {gemmd::ErrorReason::kDeviceFailed, ERROR_REASON_DEVICE_FAILED},
                      {gemmd::ErrorReason::kStreamExpired, ERROR_REASON_STREAM_EXPIRED},
                      {gemmd::ErrorReason::kProgramNotFound, ERROR_REASON_PROGRAM_NOT_FOUND}}));

static_assert(Mirrors<ErrorCode>(grpc::UNAUTHENTICATED,
                                 {{ErrorCode::kCancelled, grpc::CANCELLED},
                                  {ErrorCode::kUnknown, grpc::UNKNOWN},
                                  {ErrorCode::kInvalidArgument, grpc::INVALID_ARGUMENT},
                                  {ErrorCode::kDeadlineExceeded, grpc::DEADLINE_EXCEEDED},
                                  {ErrorCode::kNotFound, grpc::NOT_FOUND},
                                  {ErrorCode::kAlreadyExists, grpc::ALREADY_EXISTS},
                                  {ErrorCode::kPermissionDenied, grpc::PERMISSION_DENIED},
                                  {ErrorCode::kResourceExhausted, grpc::RESOURCE_EXHAUSTED},
                                  {ErrorCode::kFailedPrecondition, grpc::FAILED_PRECONDITION},
                                  {ErrorCode::kAborted, grpc::ABORTED},
                                  {ErrorCode::kOutOfRange, grpc::OUT_OF_RANGE},
                                  {ErrorCode::kUnimplemented, grpc::UNIMPLEMENTED},
                                  {ErrorCode::kInternal, grpc::INTERNAL},
                                  {ErrorCode::kUnavailable, grpc::UNAVAILABLE},
                                  {ErrorCode::kDataLoss, grpc::DATA_LOSS},
                                  {ErrorCode::kUnauthenticated, grpc::UNAUTHENTICATED}}));

// Generated code does not say how many fields a message has, so the build counts them.
static_assert(sizeof(ServerLimits) == GEMMD_LIMITS_FIELDS * sizeof(int64_t),
              "ServerLimits, its Decode and gemmctl info need each field of the API's Limits");

}  // namespace
}  // namespace gemmd::v1
