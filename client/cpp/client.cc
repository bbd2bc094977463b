#include "gemmd/client.h"

#include <algorithm>
#include <cstdlib>

#include "client/cpp/decode.h"
#include "client/cpp/encode.h"
#include "client/cpp/instance.h"
#include "client/cpp/pipeline.h"
#include "client/cpp/staging.h"

namespace gemmd {
namespace {

using client::CallContext;
using client::DeadlineAfter;
using client::Instance;

std::string AddressOf(const ClientOptions& options) {
  if (!options.address.empty()) return options.address;
  const char* address = std::getenv("GEMMD_SERVER");
  return address != nullptr && *address != '\0' ? address : "127.0.0.1:50051";
}

bool IsShared(const BufferRef* buffer) { return buffer->hold && buffer->hold->shared(); }

v1::ExecuteResponse Execute(client::Request& request, Instance& instance,
                            const CallContext& context) {
  if (context.options.request_id.empty() && (request.creates_buffers || !request.writes.empty())) {
    request.message.mutable_options()->set_request_id(client::NewRequestId());
  }
  return instance.control().Call<v1::ExecuteResponse>(request.message, context.deadline);
}

// Runs a program that uses no shared memory as a unary call.
ProgramResult RunUnary(client::Request& request, Instance& instance, const CallContext& context) {
  auto temporaries = PlaceOperands(request, instance, context);
  DetourLargeResults(request, instance);
  v1::ExecuteResponse response;
  try {
    response = Execute(request, instance, context);
  } catch (const Error& error) {
    if (error.reason() != ErrorReason::kReplyTooLarge) throw;
    DetourAllResults(request);
    response = Execute(request, instance, context);
  }
  temporaries.clear();
  client::Fetches fetches;
  ProgramResult result = Decode(response, request.slots, instance.leases(), fetches);
  if (!fetches.downloads.empty()) instance.transfers().Read(fetches.downloads, context);
  return result;
}

Buffer LookUp(Instance& instance, const BufferRef& buffer, client::Deadline deadline) {
  v1::GetBufferRequest request;
  client::Encode(buffer, *request.mutable_buffer());
  return client::Decode(instance.control().Call<v1::GetBufferResponse>(request, deadline).buffer(),
                        buffer.hold);
}

// Chunks go by id, so that they all meet one version of a named buffer.
std::string IdOf(Instance& instance, const BufferRef& buffer, client::Deadline deadline) {
  return buffer.id.empty() ? LookUp(instance, buffer, deadline).ref.id : buffer.id;
}

// `matrix` with every buffer given by id, and with the description that it leaves to its buffer.
Matrix Resolve(Instance& instance, Matrix matrix, client::Deadline deadline) {
  auto* buffer = std::get_if<BufferRef>(&matrix.source);
  if (buffer == nullptr) return matrix;
  if (matrix.rows == 0 && matrix.cols == 0 && buffer->offset == 0) {
    const Buffer found = LookUp(instance, *buffer, deadline);
    if (found.matrix) return found.matrix;
  }
  buffer->id = IdOf(instance, *buffer, deadline);
  if (!matrix.scales) return matrix;
  Scales scales = *matrix.scales;
  scales.matrix = Resolve(instance, scales.matrix, deadline);
  scales.multiplier = Resolve(instance, scales.multiplier, deadline);
  return matrix.WithScales(std::move(scales));
}

// The upload that puts `host` where a described buffer has `resident`.
client::Upload UploadOf(const Matrix& host, const Matrix& resident, std::string_view name) {
  client::CheckSize(resident, host.bytes(), name);
  const auto& buffer = std::get<BufferRef>(resident.source);
  return {buffer.id, buffer.offset, host.bytes().Slice(0, resident.layout().SpanBytes())};
}

}  // namespace

struct Client::Impl {
  explicit Impl(const ClientOptions& options) : instance(AddressOf(options), options) {}

  template <typename Response, typename Request>
  Response Call(const Request& request, const CallOptions& options) {
    return instance.control().Call<Response>(request, DeadlineAfter(options.timeout));
  }

  Instance instance;
  client::Pipeline pipeline{instance};
};

Client::Client(const ClientOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Client::~Client() {
  // Callbacks that the pipeline waits for may still call this client.
  if (impl_) impl_->pipeline.Close();
}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&& other) noexcept {
  if (impl_ && this != &other) impl_->pipeline.Close();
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
  return RunUnary(request, impl_->instance, CallContext(options));
}

void Client::Submit(Program program, Callback<ProgramResult> done, const CallOptions& options) {
  impl_->pipeline.Submit(std::move(program), std::move(done), CallContext(options));
}

void Client::Flush() { impl_->pipeline.Flush(); }

Buffer Client::CreateBuffer(const BufferSpec& spec, const CallOptions& options) {
  return impl_->instance.CreateBuffer(spec, options.request_id, DeadlineAfter(options.timeout));
}

Buffer Client::Put(const Matrix& matrix, const CallOptions& options) {
  const CallContext context(options);
  Instance& instance = impl_->instance;
  client::CheckSize(matrix, matrix.bytes(), "the matrix");
  Buffer buffer = instance.CreateBuffer({.description = matrix}, {}, context.deadline);
  std::vector<client::Upload> uploads = {UploadOf(matrix, buffer.matrix, "the matrix")};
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

Matrix Client::Fetch(const Matrix& matrix, const CallOptions& options) {
  if (matrix.window && !matrix.scales) return Run(Convert{.input = matrix}, options).output;
  const CallContext context(options);
  client::Fetches fetches;
  Matrix host = fetches.Add(Resolve(impl_->instance, matrix, context.deadline));
  host.window = matrix.window;
  impl_->instance.transfers().Read(fetches.downloads, context);
  return host;
}

void Client::Write(const BufferRef& to, const Bytes& bytes, const CallOptions& options) {
  const CallContext context(options);
  const client::Upload upload = {IdOf(impl_->instance, to, context.deadline), to.offset, bytes};
  try {
    impl_->instance.transfers().Write({&upload, 1}, context);
  } catch (const Error&) {
    if (to.hold) to.hold->Retire();  // A chunk may yet land.
    throw;
  }
}

void Client::Read(const BufferRef& from, std::span<std::byte> memory, const CallOptions& options) {
  const CallContext context(options);
  const client::Download download = {IdOf(impl_->instance, from, context.deadline), from.offset,
                                     memory};
  impl_->instance.transfers().Read({&download, 1}, context);
}

std::vector<Buffer> Client::Publish(const std::vector<Publication>& buffers,
                                    const CallOptions& options) {
  v1::PublishBuffersRequest request;
  for (const Publication& publication : buffers) {
    v1::Publication& field = *request.add_buffers();
    field.set_id(publication.buffer.id);
    field.set_name(publication.name);
  }
  const auto forget = [&] {
    for (const Publication& one : buffers) impl_->instance.leases().Forget(one.buffer.id);
  };
  v1::PublishBuffersResponse response;
  try {
    response = impl_->Call<v1::PublishBuffersResponse>(request, options);
  } catch (const Error& error) {
    // Without an answer they may have their names, and deleting them would leave the names empty.
    if (error.reason() == ErrorReason::kUnspecified) forget();
    throw;
  }
  forget();
  std::vector<Buffer> published;
  for (const v1::Buffer& one : response.buffers())
    published.push_back(client::Decode(one, nullptr));
  return published;
}

Buffer Client::GetBuffer(const BufferRef& buffer, const CallOptions& options) {
  return LookUp(impl_->instance, buffer, DeadlineAfter(options.timeout));
}

std::vector<Buffer> Client::ListBuffers(const std::string& name_prefix,
                                        const CallOptions& options) {
  const client::Deadline deadline = DeadlineAfter(options.timeout);
  v1::ListBuffersRequest request;
  request.set_name_prefix(name_prefix);
  std::vector<Buffer> buffers;
  do {
    const auto page = impl_->instance.control().Call<v1::ListBuffersResponse>(request, deadline);
    for (const v1::Buffer& one : page.buffers()) buffers.push_back(client::Decode(one, nullptr));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return buffers;
}

void Client::DeleteBuffer(const BufferRef& buffer, const CallOptions& options) {
  v1::DeleteBufferRequest request;
  client::Encode(buffer, *request.mutable_buffer());
  if (IsShared(&buffer)) buffer.hold->Retire();
  // Not repeated: by then a name might belong to a newer buffer.
  impl_->instance.control().Attempt<v1::DeleteBufferResponse>(request,
                                                              DeadlineAfter(options.timeout));
  impl_->instance.leases().Forget(buffer.id);
}

SharedBlock Client::AllocateShared(int64_t bytes, const CallOptions& options) {
  return impl_->instance.AllocateShared(bytes, DeadlineAfter(options.timeout));
}

int64_t Client::GetMxfp8ScalesSize(int64_t count, int64_t rows, int64_t cols, Varying varying,
                                   const CallOptions& options) {
  v1::GetMxfp8ScalesSizeRequest request;
  request.set_count(count);
  request.set_rows(rows);
  request.set_cols(cols);
  request.set_varying(static_cast<v1::Varying>(varying));
  return impl_->Call<v1::GetMxfp8ScalesSizeResponse>(request, options).bytes();
}

ServerInfo Client::GetServerInfo(const CallOptions& options) {
  return client::Decode(
      impl_->Call<v1::GetServerInfoResponse>(v1::GetServerInfoRequest(), options));
}

}  // namespace gemmd
