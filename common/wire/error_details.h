// Carries an ErrorReason in a gRPC status, as a standard google.rpc.ErrorInfo.
#pragma once

#include <string>

#include <grpcpp/support/status.h>

#include "gemmd/v1/call.pb.h"

namespace gemmd::wire {

grpc::Status StatusWithReason(grpc::StatusCode code, const std::string& message,
                              gemmd::v1::ErrorReason reason);

// ERROR_REASON_UNSPECIFIED if the status carries no reason that this build knows.
gemmd::v1::ErrorReason ReasonOf(const grpc::Status& status);

}  // namespace gemmd::wire
