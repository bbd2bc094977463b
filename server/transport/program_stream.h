// The server's side of ExecuteStream.
#pragma once

#include <absl/container/flat_hash_set.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include "gemmd/v1/program.pb.h"
#include "server/calls/services.h"
#include "server/transport/authenticator.h"
#include "server/transport/grpc_wire.h"

namespace gemmd::server {

// All open streams. It outlives them. Thread-safe.
class ProgramStreams {
 public:
  ProgramStreams(Services& services, Authenticator& authenticator);

  // The reactor deletes itself when its stream is done.
  ProgramReactor* Open(grpc::CallbackServerContext& context);

  // A stream that is closed takes no more programs, and ends once it has answered those that it
  // has.

  // Closes the streams whose credentials no longer hold, and those past the connection age: gRPC
  // lets a stream keep its connection for ever. Also bounds the messages that wait on them.
  void Review();
  // Closes every stream, open now or later, with `why`.
  void CloseAll(const absl::Status& why);

 private:
  class Stream;

  Services& services_;
  Authenticator& authenticator_;
  RpcMetrics& metrics_;
  absl::Mutex mutex_;
  absl::flat_hash_set<Stream*> streams_;
  absl::Status closed_;
};

}  // namespace gemmd::server
