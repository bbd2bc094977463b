// Our enums have the numbers of the API's. This stops the build when the two drift apart.
#include "gemmd/functions.h"
#include "gemmd/recipe.h"
#include "gemmd/v1/program.pb.h"
#include "server/base/errors.h"
#include "server/program/nested_storage.h"

namespace gemmd::server {
namespace {

template <typename Ours, typename Theirs>
struct Pair {
  Ours ours;
  Theirs theirs;
};

// Whether the pairs agree, and name every value from the first of them to `last`.
template <typename Ours, typename Theirs>
consteval bool Mirrors(Theirs last, std::initializer_list<Pair<Ours, Theirs>> pairs) {
  int expected = pairs.begin()->theirs;
  for (const auto [ours, theirs] : pairs) {
    if (static_cast<int>(ours) != expected || theirs != expected) return false;
    ++expected;
  }
  return expected == last + 1;
}

static_assert(Mirrors<DataType>(v1::DataType_MAX, {{DataType::kF64, v1::DATA_TYPE_F64},
                                                   {DataType::kF32, v1::DATA_TYPE_F32},
                                                   {DataType::kF16, v1::DATA_TYPE_F16},
                                                   {DataType::kBF16, v1::DATA_TYPE_BF16},
                                                   {DataType::kF8E4M3, v1::DATA_TYPE_F8_E4M3},
                                                   {DataType::kF8E5M2, v1::DATA_TYPE_F8_E5M2},
                                                   {DataType::kF8E8M0, v1::DATA_TYPE_F8_E8M0},
                                                   {DataType::kF4E2M1, v1::DATA_TYPE_F4_E2M1},
                                                   {DataType::kI8, v1::DATA_TYPE_I8},
                                                   {DataType::kI16, v1::DATA_TYPE_I16},
                                                   {DataType::kI32, v1::DATA_TYPE_I32},
                                                   {DataType::kI64, v1::DATA_TYPE_I64},
                                                   {DataType::kU8, v1::DATA_TYPE_U8},
                                                   {DataType::kC64, v1::DATA_TYPE_C64},
                                                   {DataType::kC128, v1::DATA_TYPE_C128},
                                                   {DataType::kBool, v1::DATA_TYPE_BOOL}}));
static_assert(std::size(kDataTypes) == v1::DataType_MAX);
static_assert(Mirrors<Recipe>(v1::Recipe_MAX, {{Recipe::kNone, v1::RECIPE_UNSPECIFIED},
                                               {Recipe::kPerTensor, v1::RECIPE_PER_TENSOR},
                                               {Recipe::kPerLine, v1::RECIPE_PER_LINE},
                                               {Recipe::kBlock1d, v1::RECIPE_BLOCK_1D},
                                               {Recipe::kBlock2d, v1::RECIPE_BLOCK_2D},
                                               {Recipe::kMxfp8, v1::RECIPE_MXFP8},
                                               {Recipe::kMxfp4, v1::RECIPE_MXFP4},
                                               {Recipe::kNvfp4, v1::RECIPE_NVFP4}}));
static_assert(Mirrors<NestedStorage::Kind>(
    v1::Order_MAX, {{NestedStorage::Kind::kRowsInterleaved, v1::ORDER_ROW_MAJOR_INTERLEAVED},
                    {NestedStorage::Kind::kColumnsInterleaved, v1::ORDER_COLUMN_MAJOR_INTERLEAVED},
                    {NestedStorage::Kind::kCute, v1::ORDER_CUTE}}));
static_assert(Mirrors<Activation>(v1::Activation_MAX,
                                  {{Activation::kNone, v1::ACTIVATION_UNSPECIFIED},
                                   {Activation::kRelu, v1::ACTIVATION_RELU},
                                   {Activation::kGeluTanh, v1::ACTIVATION_GELU_TANH},
                                   {Activation::kGeluErf, v1::ACTIVATION_GELU_ERF},
                                   {Activation::kSilu, v1::ACTIVATION_SILU}}));
static_assert(Mirrors<Precision>(v1::Precision_MAX, {{Precision::kFull, v1::PRECISION_UNSPECIFIED},
                                                     {Precision::kTf32, v1::PRECISION_TF32},
                                                     {Precision::kSplit, v1::PRECISION_SPLIT}}));
static_assert(Mirrors<Function>(v1::Function_MAX,
                                {{Function::kAdd, v1::FUNCTION_ADD},
                                 {Function::kSubtract, v1::FUNCTION_SUBTRACT},
                                 {Function::kMultiply, v1::FUNCTION_MULTIPLY},
                                 {Function::kDivide, v1::FUNCTION_DIVIDE},
                                 {Function::kSqrt, v1::FUNCTION_SQRT},
                                 {Function::kRelu, v1::FUNCTION_RELU},
                                 {Function::kGeluTanh, v1::FUNCTION_GELU_TANH},
                                 {Function::kGeluErf, v1::FUNCTION_GELU_ERF},
                                 {Function::kSilu, v1::FUNCTION_SILU},
                                 {Function::kExp, v1::FUNCTION_EXP},
                                 {Function::kExpm1, v1::FUNCTION_EXPM1},
                                 {Function::kLog, v1::FUNCTION_LOG},
                                 {Function::kLog1p, v1::FUNCTION_LOG1P},
                                 {Function::kTanh, v1::FUNCTION_TANH},
                                 {Function::kSigmoid, v1::FUNCTION_SIGMOID},
                                 {Function::kErf, v1::FUNCTION_ERF},
                                 {Function::kSin, v1::FUNCTION_SIN},
                                 {Function::kCos, v1::FUNCTION_COS},
                                 {Function::kRsqrt, v1::FUNCTION_RSQRT},
                                 {Function::kNegate, v1::FUNCTION_NEGATE},
                                 {Function::kAbs, v1::FUNCTION_ABS},
                                 {Function::kSign, v1::FUNCTION_SIGN},
                                 {Function::kFloor, v1::FUNCTION_FLOOR},
                                 {Function::kCeil, v1::FUNCTION_CEIL},
                                 {Function::kRound, v1::FUNCTION_ROUND},
                                 {Function::kPower, v1::FUNCTION_POWER},
                                 {Function::kFloorDivide, v1::FUNCTION_FLOOR_DIVIDE},
                                 {Function::kRemainder, v1::FUNCTION_REMAINDER},
                                 {Function::kMinimum, v1::FUNCTION_MINIMUM},
                                 {Function::kMaximum, v1::FUNCTION_MAXIMUM},
                                 {Function::kEqual, v1::FUNCTION_EQUAL},
                                 {Function::kNotEqual, v1::FUNCTION_NOT_EQUAL},
                                 {Function::kLess, v1::FUNCTION_LESS},
                                 {Function::kLessEqual, v1::FUNCTION_LESS_EQUAL},
                                 {Function::kGreater, v1::FUNCTION_GREATER},
                                 {Function::kGreaterEqual, v1::FUNCTION_GREATER_EQUAL},
                                 {Function::kNot, v1::FUNCTION_NOT},
                                 {Function::kAnd, v1::FUNCTION_AND},
                                 {Function::kOr, v1::FUNCTION_OR},
                                 {Function::kXor, v1::FUNCTION_XOR},
                                 {Function::kWhere, v1::FUNCTION_WHERE}}));
static_assert(static_cast<int>(kLastFunction) == v1::Function_MAX);
static_assert(Mirrors<Reduction>(v1::Reduction_MAX,
                                 {{Reduction::kSum, v1::REDUCTION_SUM},
                                  {Reduction::kMean, v1::REDUCTION_MEAN},
                                  {Reduction::kProduct, v1::REDUCTION_PRODUCT},
                                  {Reduction::kSumOfSquares, v1::REDUCTION_SUM_OF_SQUARES},
                                  {Reduction::kMaximum, v1::REDUCTION_MAXIMUM},
                                  {Reduction::kMinimum, v1::REDUCTION_MINIMUM},
                                  {Reduction::kArgmax, v1::REDUCTION_ARGMAX},
                                  {Reduction::kArgmin, v1::REDUCTION_ARGMIN},
                                  {Reduction::kAny, v1::REDUCTION_ANY},
                                  {Reduction::kAll, v1::REDUCTION_ALL},
                                  {Reduction::kRunningSum, v1::REDUCTION_RUNNING_SUM}}));
static_assert(Mirrors<Normalization>(v1::Normalization_MAX,
                                     {{Normalization::kSoftmax, v1::NORMALIZATION_SOFTMAX},
                                      {Normalization::kLogSoftmax, v1::NORMALIZATION_LOG_SOFTMAX},
                                      {Normalization::kLayer, v1::NORMALIZATION_LAYER}}));
static_assert(Mirrors<Axis>(v1::Axis_MAX,
                            {{Axis::kRows, v1::AXIS_ROWS}, {Axis::kColumns, v1::AXIS_COLUMNS}}));
static_assert(Mirrors<Reason>(v1::ErrorReason_MAX,
                              {{Reason::kNone, v1::ERROR_REASON_UNSPECIFIED},
                               {Reason::kInvalidField, v1::ERROR_REASON_INVALID_FIELD},
                               {Reason::kOutOfBounds, v1::ERROR_REASON_OUT_OF_BOUNDS},
                               {Reason::kBufferNotFound, v1::ERROR_REASON_BUFFER_NOT_FOUND},
                               {Reason::kWrongInstance, v1::ERROR_REASON_WRONG_INSTANCE},
                               {Reason::kLeaseExpired, v1::ERROR_REASON_LEASE_EXPIRED},
                               {Reason::kBufferSealed, v1::ERROR_REASON_BUFFER_SEALED},
                               {Reason::kBufferBusy, v1::ERROR_REASON_BUFFER_BUSY},
                               {Reason::kLimitExceeded, v1::ERROR_REASON_LIMIT_EXCEEDED},
                               {Reason::kReplyTooLarge, v1::ERROR_REASON_REPLY_TOO_LARGE},
                               {Reason::kOverloaded, v1::ERROR_REASON_OVERLOADED},
                               {Reason::kOutOfMemory, v1::ERROR_REASON_OUT_OF_MEMORY},
                               {Reason::kDeviceCheck, v1::ERROR_REASON_DEVICE_CHECK},
                               {Reason::kExecutionFailed, v1::ERROR_REASON_EXECUTION_FAILED},
                               {Reason::kDependencyFailed, v1::ERROR_REASON_DEPENDENCY_FAILED},
                               {Reason::kRepeatedRequest, v1::ERROR_REASON_REPEATED_REQUEST},
                               {Reason::kShuttingDown, v1::ERROR_REASON_SHUTTING_DOWN},
                               {Reason::kFeatureDisabled, v1::ERROR_REASON_FEATURE_DISABLED},
                               {Reason::kBadCredentials, v1::ERROR_REASON_BAD_CREDENTIALS},
                               {Reason::kNotAnOperator, v1::ERROR_REASON_NOT_AN_OPERATOR},
                               {Reason::kDeviceFailed, v1::ERROR_REASON_DEVICE_FAILED},
                               {Reason::kStreamExpired, v1::ERROR_REASON_STREAM_EXPIRED},
                               {Reason::kProgramNotFound, v1::ERROR_REASON_PROGRAM_NOT_FOUND}}));

}  // namespace
}  // namespace gemmd::server
