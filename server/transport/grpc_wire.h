// What crosses the boundary with gRPC: the bytes of messages, and the status of a call. This is the
// only place that uses internal names of gRPC and protobuf, which an upgrade can remove.
#pragma once

#include <array>
#include <functional>

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>
#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>
#include <grpcpp/support/status.h>

#include "gemmd/v1/program.pb.h"
#include "server/base/limits.h"

namespace gemmd::server {

// An arena whose first block is part of it, so that a small message needs no allocation.
template <size_t kBytes>
class SmallArena {
 public:
  SmallArena() : arena_(first_block_.data(), kBytes) {}
  google::protobuf::Arena* get() { return &arena_; }

 private:
  alignas(16) std::array<char, kBytes> first_block_;
  google::protobuf::Arena arena_;
};

// Replaces `request` by what `bytes` encode; large payloads share their memory. Two bytes on the
// wire can become a hundred in memory, so a message with far more parts than `limits` allow is
// refused before any of them is built. The exact limits are the decoder's to enforce.
absl::Status Parse(const grpc::ByteBuffer& bytes, const Limits& limits,
                   google::protobuf::Message& request);

grpc::Status Serialize(const google::protobuf::Message& response, grpc::ByteBuffer& bytes);

// The same status in gRPC's form, with its reason and its retry hint.
grpc::Status ToGrpc(const absl::Status& status);

// Runs `send`, which hands a response to gRPC. That writes to the socket and takes longer than a
// small product, so a lane that has many to answer leaves it to gRPC's threads.
void Send(bool one_of_many, absl::AnyInvocable<void()> send);

// Handlers for grpc::Service::MarkMethodRawCallback, which takes them over.
using ProgramReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, v1::ExecuteStreamResponse>;
grpc::internal::MethodHandler* NewUnaryHandler(
    std::function<grpc::ServerUnaryReactor*(grpc::CallbackServerContext*, const grpc::ByteBuffer*,
                                            grpc::ByteBuffer*)>
        handle);
grpc::internal::MethodHandler* NewStreamHandler(
    std::function<ProgramReactor*(grpc::CallbackServerContext*)> open);

}  // namespace gemmd::server
