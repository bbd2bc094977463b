// What crosses the boundary with gRPC: the bytes of a request, and the status of a call.
#pragma once

#include <absl/status/status.h>
#include <google/protobuf/duration.pb.h>
#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include "server/base/limits.h"

namespace gemmd::server {

// Replaces `request` by what `bytes` encode; large payloads share their memory. Two bytes on the
// wire can become a hundred in memory, so a message with far more parts than `limits` allow is
// refused before any of them is built. The exact limits are the decoder's to enforce.
absl::Status Parse(const grpc::ByteBuffer& bytes, const Limits& limits,
                   google::protobuf::Message& request);

// The same status in gRPC's form, with its reason and its retry hint.
grpc::Status ToGrpc(const absl::Status& status);

void SetDuration(absl::Duration duration, google::protobuf::Duration& message);

}  // namespace gemmd::server
