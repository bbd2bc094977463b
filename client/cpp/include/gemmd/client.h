// The gemmd client.
//
//   gemmd::Client gpu({.address = "localhost:50051"});
//   auto a = gemmd::Matrix::Own<float>(2, 2, {1, 2, 3, 4});
//   auto b = gemmd::Matrix::Own<float>(2, 1, {5, 6});
//   gemmd::Matrix d = gpu.Run(gemmd::Gemm{.a = a, .b = b}).d;  // d.elements<float>() is {17, 39}
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gemmd/buffer.h"
#include "gemmd/error.h"
#include "gemmd/options.h"
#include "gemmd/program.h"
#include "gemmd/server_info.h"

namespace gemmd {

template <typename T>
using Callback = std::function<void(Outcome<T>)>;

// Which dimension differs between the members of a group.
enum class Varying : uint8_t { kNeither, kRows, kCols };

// The connections to a server, or to its replicas. Thread-safe; it does not survive a fork.
// Blocking calls throw Error. Operands and results may be of any size: large ones travel in
// parallel chunks.
class Client {
 public:
  // Throws kUnavailable, naming the address, if no server answers, kUnauthenticated if it does not
  // know the token or certificate, and kInvalidArgument for bad options or files.
  explicit Client(const ClientOptions& options = {});
  // Unfinished asynchronous calls complete with kCancelled first, so a callback must not destroy
  // its client. Buffers and results may outlive it.
  ~Client();
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;

  // Runs a program or one op, and waits for it.
  ProgramResult Run(const Program& program, const CallOptions& options = {});
  template <Operation Op>
  Reply<Op> Run(Op op, const CallOptions& options = {}) {
    return ReplyOf<Op>(Run(ProgramOf(std::move(op)), options));
  }

  // Starts a program or one op. Calls that wait together share a message, and those that touch the
  // same bytes of a buffer, one of them writing, run in the order submitted. Nothing bounds the
  // number in flight but the caller.
  //
  // `done` runs exactly once, on any thread, perhaps before Submit returns. It may submit more
  // calls, but must not throw or wait for another callback.
  void Submit(Program program, Callback<ProgramResult> done, const CallOptions& options = {});
  std::future<ProgramResult> Submit(Program program, const CallOptions& options = {}) {
    return Promise<ProgramResult>(options, std::move(program));
  }
  template <Operation Op>
  void Submit(Op op, std::type_identity_t<Callback<Reply<Op>>> done,
              const CallOptions& options = {}) {
    auto convert = [done = std::move(done)](Outcome<ProgramResult> outcome) {
      done(outcome.ok() ? Outcome(ReplyOf<Op>(std::move(outcome.value())))
                        : Outcome<Reply<Op>>(outcome.error()));
    };
    Submit(ProgramOf(std::move(op)), std::move(convert), options);
  }
  template <Operation Op>
  std::future<Reply<Op>> Submit(Op op, const CallOptions& options = {}) {
    return Promise<Reply<Op>>(options, std::move(op));
  }

  // Has a server check and keep `program`, whose host matrices are constants: borrowed ones are
  // copied now. A server that has forgotten it, or has never seen it, is given it again as needed.
  PreparedProgram Prepare(Program program, const CallOptions& options = {});
  // Run and Submit for a prepared program. It takes a matrix without scales for each of its inputs,
  // in host memory or in a buffer.
  PreparedResult Run(const PreparedProgram& program, std::vector<Matrix> inputs,
                     const CallOptions& options = {});
  void Submit(const PreparedProgram& program, std::vector<Matrix> inputs,
              Callback<PreparedResult> done, const CallOptions& options = {});
  std::future<PreparedResult> Submit(const PreparedProgram& program, std::vector<Matrix> inputs,
                                     const CallOptions& options = {}) {
    return Promise<PreparedResult>(options, program, std::move(inputs));
  }

  // Makes a buffer full of zeros.
  Buffer CreateBuffer(const BufferSpec& spec, const CallOptions& options = {});
  // Copies a host matrix, with its scales, into a new described buffer.
  Buffer Put(const Matrix& matrix, const CallOptions& options = {});
  // Copies a matrix in a buffer, with its scales, to the host.
  Matrix Fetch(const Matrix& matrix, const CallOptions& options = {});
  // Copy raw bytes. A failed write may have changed part of its range.
  void Write(const BufferRef& to, const Bytes& bytes, const CallOptions& options = {});
  void Read(const BufferRef& from, std::span<std::byte> memory, const CallOptions& options = {});
  // Names buffers in one step, replacing those that had the names, and seals those that are not to
  // be writable. They then outlive this process.
  std::vector<Buffer> Publish(const std::vector<Publication>& buffers,
                              const CallOptions& options = {});
  Buffer GetBuffer(const BufferRef& buffer, const CallOptions& options = {});
  // The tenant's buffers on each replica and the preloaded ones, or those with a name prefix.
  std::vector<Buffer> ListBuffers(const std::string& name_prefix = {},
                                  const CallOptions& options = {});
  void DeleteBuffer(const BufferRef& buffer, const CallOptions& options = {});

  // Needs a server on this host that runs with --shared_memory.
  SharedBlock AllocateShared(int64_t bytes, const CallOptions& options = {});

  // How many bytes BlockScalesToMxfp8 may write for a group; the varying extent is a sum.
  int64_t GetMxfp8ScalesSize(int64_t count, int64_t rows, int64_t cols, Varying varying,
                             const CallOptions& options = {});
  // Of the server, or of any one replica.
  ServerInfo GetServerInfo(const CallOptions& options = {});
  // Summed over the replicas. Only for operators.
  Tenants ListTenants(const CallOptions& options = {});

 private:
  struct Impl;

  template <Operation Op>
  static Program ProgramOf(Op&& op) {
    Program program;
    program.Add(std::forward<Op>(op));
    return program;
  }
  template <Operation Op>
  static Reply<Op> ReplyOf(ProgramResult&& result) {
    return {std::get<typename Op::Result>(std::move(result.results[0])), std::move(result.stats)};
  }
  template <typename T, typename... Work>
  std::future<T> Promise(const CallOptions& options, Work&&... work) {
    auto promise = std::make_shared<std::promise<T>>();
    Callback<T> fulfil = [promise](Outcome<T> outcome) {
      if (outcome.ok()) return promise->set_value(std::move(outcome.value()));
      promise->set_exception(std::make_exception_ptr(outcome.error()));
    };
    std::future<T> future = promise->get_future();
    Submit(std::forward<Work>(work)..., std::move(fulfil), options);
    Flush();
    return future;
  }
  // Calls submitted from a callback are held until it returns, so that they share a message. This
  // sends them now, because the caller may wait for a future.
  void Flush();

  std::unique_ptr<Impl> impl_;
};

}  // namespace gemmd
