// Holds the client's own enums and limits to the API: whatever is added there stops the build here.
// server/decode/wire_enums.cc does the same for the enums of common/include.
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

static_assert(Mirrors<gemmd::Order>(
    Order_MAX, {{gemmd::Order::kDefault, ORDER_UNSPECIFIED},
                {gemmd::Order::kRowMajor, ORDER_ROW_MAJOR},
                {gemmd::Order::kColumnMajor, ORDER_COLUMN_MAJOR},
                {gemmd::Order::kRowMajorInterleaved, ORDER_ROW_MAJOR_INTERLEAVED},
                {gemmd::Order::kColumnMajorInterleaved, ORDER_COLUMN_MAJOR_INTERLEAVED},
                {gemmd::Order::kCute, ORDER_CUTE}}));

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
