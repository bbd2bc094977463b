// The server's side of ExecuteStream.
#pragma once

#include <absl/container/flat_hash_set.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include "gemmd/v1/program.pb.h"
#include "server/rpc/services.h"

namespace gemmd::server {

using ProgramReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, v1::ExecuteStreamResponse>;

// All open streams. It outlives them. Thread-safe.
class ProgramStreams {
 public:
  explicit ProgramStreams(Services& services);

  // The reactor deletes itself when its stream is done.
  ProgramReactor* Open(grpc::CallbackServerContext& context, Tenant tenant);

  // Makes every stream, open now or later, stop taking programs and end with UNAVAILABLE once it
  // has answered those that it has.
  void Drain();

 private:
  class Stream;

  Services& services_;
  RpcMetrics& metrics_;
  absl::Mutex mutex_;
  absl::flat_hash_set<Stream*> streams_;
  bool draining_ = false;
};

}  // namespace gemmd::server
