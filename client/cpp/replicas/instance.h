// Everything that belongs to one server instance: its connections, and the memory that this
// process has on it. Calls that touch a buffer must go through the instance that holds it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "client/cpp/replicas/frequent_calls.h"
#include "client/cpp/replicas/leases.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/shared_memory.h"
#include "client/cpp/transport/transfer.h"
#include "gemmd/buffer.h"
#include "gemmd/server_info.h"

namespace gemmd::client {

// Thread-safe. Calls block and throw Error.
class Instance {
 public:
  Instance(std::shared_ptr<Connection> control, const ServerLimits& limits,
           const ClientOptions& options);

  Buffer CreateBuffer(const BufferSpec& spec, const std::string& request_id, Deadline deadline);
  SharedBlock AllocateShared(int64_t bytes, Deadline deadline);

  // Release 0.1 ignores the fields that it does not know, so it must never be sent a view or a
  // publication's settings. This is as of the server's last description of itself.
  bool is_release_0_1() const { return is_release_0_1_; }
  void NoteVersion(std::string_view version) { is_release_0_1_ = version.starts_with("0.1."); }
  // Throws kUnimplemented, naming `feature`, if the server is that release when asked again.
  void RequireRelease02(std::string_view feature, Deadline deadline);

  Connection& control() { return *control_; }
  const std::shared_ptr<Connection>& shared_control() { return control_; }
  Transfers& transfers() { return transfers_; }
  Leases& leases() { return *leases_; }
  FrequentCalls& frequent_calls() { return frequent_calls_; }
  int64_t max_message_bytes() const { return limits_.max_message_bytes; }
  // The size of a chunk, and the most that a call's operands, or its results, carry inline.
  int64_t chunk_bytes() const;

 private:
  const std::shared_ptr<Connection> control_;  // For everything but chunks.
  const ServerLimits limits_;
  const std::shared_ptr<Leases> leases_;
  Transfers transfers_;
  SharedMemoryPool shared_memory_;
  FrequentCalls frequent_calls_{control_};
  std::atomic<bool> is_release_0_1_ = false;
};

}  // namespace gemmd::client
