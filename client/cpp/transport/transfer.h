// Moves bytes to and from buffers in parallel chunks.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/thread_pool.h"
#include "gemmd/bytes.h"
#include "gemmd/options.h"
#include "gemmd/v1/program.pb.h"

namespace gemmd::client {

struct Upload {
  std::string buffer_id;
  int64_t offset = 0;
  Bytes bytes;
};

struct Download {
  std::string buffer_id;
  int64_t offset = 0;
  std::span<std::byte> memory;
};

// A caller's options, with the timeout fixed at the start of the call.
struct CallContext {
  explicit CallContext(const CallOptions& call_options)
      : options(call_options), deadline(DeadlineAfter(call_options.timeout)) {}

  CallOptions options;
  Deadline deadline;
};

// Thread-safe. Transfers block, throw Error, and have let go of host memory when they end.
class Transfers {
 public:
  // `control` is the connection on which buffers are made.
  Transfers(std::shared_ptr<Connection> control, int connections, int64_t most_chunk_bytes);

  // Uploads that follow each other in one buffer share chunks, with zeros written between them, if
  // they are less than 256 bytes apart.
  void Write(std::span<const Upload> uploads, const CallContext& context);
  void Read(std::span<const Download> downloads, const CallContext& context);

  // At most the size that it was made with.
  int64_t ChunkBytesFor(int64_t total_bytes) const;
  // Runs `move`, which returns the bytes that it moved, for each chunk, in parallel.
  void ForEachChunk(int64_t chunks, int64_t total_bytes, const CallContext& context,
                    const std::function<int64_t(int64_t)>& move);
  // Runs a program that carries a chunk, and is safe to repeat.
  v1::ExecuteResponse Execute(const v1::ExecuteRequest& request, Deadline deadline);

  // Makes present and future transfers fail at their next chunk.
  void Cancel() { cancelled_ = true; }

 private:
  template <typename Response, typename Request>
  Response Send(const Request& request, int64_t bytes, Deadline deadline);

  const std::shared_ptr<Connection> control_;
  const int64_t most_chunk_bytes_;
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Connection>> bulk_;  // Null until needed.
  size_t turn_ = 0;
  ThreadPool threads_;
};

}  // namespace gemmd::client
