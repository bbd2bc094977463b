#include "gemmd/client.h"

#include <algorithm>
#include <utility>

#include "client/cpp/replicas/catalog.h"
#include "client/cpp/replicas/instance.h"
#include "client/cpp/replicas/pipeline.h"
#include "client/cpp/replicas/reads.h"
#include "client/cpp/replicas/router.h"
#include "client/cpp/replicas/staging.h"
#include "client/cpp/wire/decode.h"
#include "client/cpp/wire/encode.h"

namespace gemmd {
namespace {

using client::CallContext;
using client::DeadlineAfter;
using client::Instance;
using client::Needs;

bool IsShared(const BufferRef* buffer) { return buffer->hold && buffer->hold->shared(); }

// A program that uses no shared memory, as a unary call.
class UnaryRun {
 public:
  UnaryRun(client::Request& request, const CallContext& context)
      : request_(request), context_(context) {}

  ProgramResult Attempt(Instance& instance) {
    if (placed_on_ != &instance) {
      placed_on_ = nullptr;
      temporaries_ = PlaceOperands(request_, instance, context_);
      placed_on_ = &instance;
      DetourLargeResults(request_, instance);
    }
    const v1::ExecuteResponse response = ExecuteWithRoom(instance);
    // If a download fails, the program must run anew.
    temporaries_.clear();
    placed_on_ = nullptr;
    has_own_id_ = false;
    client::Fetches fetches;
    ProgramResult result = Decode(response, request_.slots, instance.leases(), fetches);
    if (!fetches.downloads.empty()) instance.transfers().Read(fetches.downloads, context_);
    return result;
  }

 private:
  v1::ExecuteResponse ExecuteWithRoom(Instance& instance) {
    try {
      return Execute(instance);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kNotFound) placed_on_ = nullptr;
      if (error.reason() != ErrorReason::kReplyTooLarge) throw;
    }
    DetourAllResults(request_);
    return Execute(instance);
  }

  v1::ExecuteResponse Execute(Instance& instance) {
    const bool changes = request_.creates_buffers || !request_.writes.empty();
    if (changes && context_.options.request_id.empty() && !std::exchange(has_own_id_, true)) {
      request_.message.mutable_options()->set_request_id(client::NewRequestId());
    }
    return instance.control().Attempt<v1::ExecuteResponse>(request_.message, context_.deadline);
  }

  client::Request& request_;
  const CallContext& context_;
  const Instance* placed_on_ = nullptr;
  std::vector<std::shared_ptr<client::Hold>> temporaries_;
  bool has_own_id_ = false;
};

// The upload that puts `host` where a described buffer has `resident`.
client::Upload UploadOf(const Matrix& host, const Matrix& resident, std::string_view name) {
  client::CheckSize(resident, host.bytes(), name);
  const auto& buffer = std::get<BufferRef>(resident.source);
  return {buffer.id, buffer.offset, host.bytes().Slice(0, resident.storage().SpanBytes())};
}

Buffer PutOn(Instance& instance, const Matrix& matrix, const CallContext& context) {
  Buffer buffer = instance.CreateBuffer({.description = matrix}, {}, context.deadline);
  std::vector<client::Upload> uploads;
  uploads.reserve(3);
  uploads.push_back(UploadOf(matrix, buffer.matrix, "the matrix"));
  if (matrix.scales) {
    const Scales& places = *buffer.matrix.scales;
    uploads.push_back(UploadOf(matrix.scales->matrix, places.matrix, "scales.matrix"));
    if (places.multiplier) {
      uploads.push_back(
          UploadOf(matrix.scales->multiplier, places.multiplier, "scales.multiplier"));
    }
  }
  instance.transfers().Write(uploads, context);
  return buffer;
}

}  // namespace

struct Client::Impl : client::Router {
  using Router::Router;
};

Client::Client(const ClientOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Client::~Client() {
  // Callbacks that the pipelines wait for may still call this client.
  if (impl_) impl_->fleet().Close();
}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&& other) noexcept {
  if (impl_ && this != &other) impl_->fleet().Close();
  impl_ = std::move(other.impl_);
  return *this;
}

ProgramResult Client::Run(const Program& program, const CallOptions& options) {
  client::Request request(program, options);
  // Only a result on the stream proves that the server has let go of shared memory.
  if (std::ranges::any_of(request.reads, IsShared) ||
      std::ranges::any_of(request.writes, IsShared)) {
    return Submit(program, options).get();
  }
  const CallContext context(options);
  UnaryRun run(request, context);
  return impl_->Run(Needs::Of(request), context.deadline,
                    [&](Instance& instance) { return run.Attempt(instance); });
}

void Client::Submit(Program program, Callback<ProgramResult> done, const CallOptions& options) {
  client::Pipeline::Submit(*impl_, std::move(program), std::move(done), CallContext(options));
}

void Client::Flush() { client::Stream::FlushHeld(); }

Buffer Client::CreateBuffer(const BufferSpec& spec, const CallOptions& options) {
  const client::Deadline deadline = DeadlineAfter(options.timeout);
  return impl_->Run({.keeps = true}, deadline, [&](Instance& instance) {
    return instance.CreateBuffer(spec, options.request_id, deadline);
  });
}

Buffer Client::Put(const Matrix& matrix, const CallOptions& options) {
  const CallContext context(options);
  client::CheckSize(matrix, matrix.bytes(), "the matrix");
  return impl_->Run({.keeps = true}, context.deadline,
                    [&](Instance& instance) { return PutOn(instance, matrix, context); });
}

Matrix Client::Fetch(const Matrix& matrix, const CallOptions& options) {
  if (matrix.window && !matrix.scales) return Run(Convert{.input = matrix}, options).output;
  const auto* buffer = std::get_if<BufferRef>(&matrix.source);
  if (buffer == nullptr) return matrix;
  const CallContext context(options);
  return impl_->Run(Needs::Of(*buffer), context.deadline,
                    [&](Instance& instance) { return client::Fetch(instance, matrix, context); });
}

void Client::Write(const BufferRef& to, const Bytes& bytes, const CallOptions& options) {
  const CallContext context(options);
  try {
    impl_->Run(Needs::Of(to), context.deadline, [&](Instance& instance) {
      const client::Upload upload = {IdOf(instance, to, context.deadline), to.offset, bytes};
      instance.transfers().Write({&upload, 1}, context);
    });
  } catch (const Error&) {
    if (to.hold) to.hold->Retire();  // A chunk may yet land.
    throw;
  }
}

void Client::Read(const BufferRef& from, std::span<std::byte> memory, const CallOptions& options) {
  const CallContext context(options);
  impl_->Run(Needs::Of(from), context.deadline,
             [&](Instance& instance) { client::Read(instance, from, memory, context); });
}

std::vector<Buffer> Client::Publish(const std::vector<Publication>& buffers,
                                    const CallOptions& options) {
  return client::Publish(*impl_, buffers, DeadlineAfter(options.timeout));
}

Buffer Client::GetBuffer(const BufferRef& buffer, const CallOptions& options) {
  const client::Deadline deadline = DeadlineAfter(options.timeout);
  return impl_->Run(Needs::Of(buffer), deadline,
                    [&](Instance& instance) { return LookUp(instance, buffer, deadline); });
}

std::vector<Buffer> Client::ListBuffers(const std::string& name_prefix,
                                        const CallOptions& options) {
  return client::ListBuffers(*impl_, name_prefix, DeadlineAfter(options.timeout));
}

void Client::DeleteBuffer(const BufferRef& buffer, const CallOptions& options) {
  client::DeleteBuffer(*impl_, buffer, DeadlineAfter(options.timeout));
}

SharedBlock Client::AllocateShared(int64_t bytes, const CallOptions& options) {
  const client::Deadline deadline = DeadlineAfter(options.timeout);
  return impl_->Run({.keeps = true}, deadline,
                    [&](Instance& instance) { return instance.AllocateShared(bytes, deadline); });
}

int64_t Client::GetMxfp8ScalesSize(int64_t count, int64_t rows, int64_t cols, Varying varying,
                                   const CallOptions& options) {
  v1::GetMxfp8ScalesSizeRequest request;
  request.set_count(count);
  request.set_rows(rows);
  request.set_cols(cols);
  request.set_varying(static_cast<v1::Varying>(varying));
  return impl_->Call<v1::GetMxfp8ScalesSizeResponse>({}, request, DeadlineAfter(options.timeout))
      .bytes();
}

ServerInfo Client::GetServerInfo(const CallOptions& options) {
  return client::Decode(impl_->Call<v1::GetServerInfoResponse>({}, v1::GetServerInfoRequest(),
                                                               DeadlineAfter(options.timeout)));
}

Tenants Client::ListTenants(const CallOptions& options) {
  return client::ListTenants(*impl_, DeadlineAfter(options.timeout));
}

}  // namespace gemmd
