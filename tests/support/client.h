// The generated stub behind an interface that needs no gRPC header, which saves every test file
// most of its compile time.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gemmd/v1/service.pb.h"

namespace gemmd::test {

inline constexpr v1::ErrorReason kInvalid = v1::ERROR_REASON_INVALID_FIELD;
inline constexpr v1::ErrorReason kNotFound = v1::ERROR_REASON_BUFFER_NOT_FOUND;

// How a call ended.
struct Outcome {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::string message;
  v1::ErrorReason reason = v1::ERROR_REASON_UNSPECIFIED;
  std::optional<absl::Duration> retry_delay;

  bool ok() const { return code == absl::StatusCode::kOk; }
  std::string ToString() const;
};

template <typename Response>
struct Reply : Outcome {
  Response response;
};

// A call in flight.
template <typename Response>
struct Pending {
  std::future<Reply<Response>> future;
  std::function<void()> cancel;

  Reply<Response> Wait() { return future.get(); }

  // Waits, and throws if the call failed.
  Response Get() {
    Reply<Response> reply = Wait();
    if (!reply.ok()) throw std::runtime_error(reply.ToString());
    return std::move(reply.response);
  }
};

// One ExecuteStream call. One thread may read while another writes. Destruction cancels it.
class Stream {
 public:
  virtual ~Stream() = default;

  // False once the stream has ended.
  virtual bool Write(const v1::ExecuteStreamRequest& request) = 0;
  virtual void WritesDone() = 0;
  virtual std::optional<v1::ExecuteStreamResponse> Read() = 0;
  // Call it after Read has returned nothing.
  virtual Outcome Finish() = 0;
  virtual void Cancel() = 0;
};

#define GEMMD_UNARY_RPCS(X) \
  X(Gemm)                   \
  X(GemmStridedBatched)     \
  X(GemmArray)              \
  X(GemmGrouped)            \
  X(SwizzleScales)          \
  X(UnswizzleScales)        \
  X(BlockScalesToMxfp8)     \
  X(GetMxfp8ScalesSize)     \
  X(Execute)                \
  X(PrepareProgram)         \
  X(RunProgram)             \
  X(CreateBuffer)           \
  X(WriteBuffer)            \
  X(ReadBuffer)             \
  X(PublishBuffers)         \
  X(RenewBuffers)           \
  X(GetBuffer)              \
  X(ListBuffers)            \
  X(DeleteBuffer)           \
  X(DeleteBuffers)          \
  X(GetServerInfo)          \
  X(ListTenants)

struct ClientSetup {
  int max_reply_bytes = -1;   // No limit.
  std::string authorization;  // The value of that metadata.
  // PEM. An authority turns TLS on.
  std::string authority;
  std::string certificate;
  std::string key;
  absl::Duration ping_interval;  // Zero: it never pings.
};

// One connection of its own. It never retries. Thread-safe.
class Client {
 public:
  static constexpr absl::Duration kTimeout = absl::Seconds(60);

  explicit Client(const std::string& address, const ClientSetup& setup = {});
  ~Client();

  // Starts the RPC that takes `request`.
#define GEMMD_DECLARE_START(Rpc)                                    \
  Pending<v1::Rpc##Response> Start(const v1::Rpc##Request& request, \
                                   absl::Duration timeout = kTimeout) const;
  GEMMD_UNARY_RPCS(GEMMD_DECLARE_START)
#undef GEMMD_DECLARE_START

  // For a call that may fail.
  template <typename Request>
  auto Try(const Request& request) const {
    return Start(request).Wait();
  }

  // For a call that must succeed; throws if it does not.
  template <typename Request>
  auto Call(const Request& request) const {
    return Start(request).Get();
  }

  // Sends any bytes to any unary method, such as "/grpc.health.v1.Health/Check".
  Reply<std::string> TryBytes(const std::string& method, const std::string& request) const;

  std::unique_ptr<Stream> OpenStream() const;

  // False once a connection has been lost, until the next call makes another.
  bool connected() const;

  // Runs a program of one op.
  v1::OpResult Run(const v1::Op& op) const;

  // Makes a buffer that holds `bytes`, and returns its id.
  std::string Upload(std::string_view bytes) const;
  void Write(const std::string& id, std::string_view bytes, int64_t offset = 0) const;
  std::string Download(const std::string& id) const;
  void Delete(const std::string& id) const;

 private:
  struct Connection;
  std::unique_ptr<Connection> connection_;
};

// Fills `message` from protobuf's text format; throws if it is malformed.
void MergeText(std::string_view text, google::protobuf::Message& message);

template <typename Message>
Message Parse(std::string_view text) {
  Message message;
  MergeText(text, message);
  return message;
}

// The message on one line, with long payloads cut short.
std::string Brief(const google::protobuf::Message& message);

}  // namespace gemmd::test
