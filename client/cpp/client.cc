#include "gemmd/client.h"

#include <algorithm>
#include <future>
#include <optional>
#include <utility>

#include "client/cpp/calls/blocking.h"
#include "client/cpp/calls/crowd.h"
#include "client/cpp/calls/panels.h"
#include "client/cpp/calls/prepared_work.h"
#include "client/cpp/calls/product_work.h"
#include "client/cpp/calls/program_work.h"
#include "client/cpp/replicas/catalog.h"
#include "client/cpp/replicas/instance.h"
#include "client/cpp/replicas/pipeline.h"
#include "client/cpp/replicas/reads.h"
#include "client/cpp/replicas/router.h"
#include "client/cpp/replicas/staging.h"
#include "client/cpp/wire/decode.h"

namespace gemmd {
namespace {

using client::CallContext;
using client::DeadlineAfter;
using client::Footprint;
using client::Instance;
using client::Needs;

// Only a result on the stream proves that the server has let go of shared memory.
bool UsesSharedMemory(const Footprint& footprint) {
  const auto shared = [](const BufferRef* one) { return one->hold && one->hold->shared(); };
  return std::ranges::any_of(footprint.reads, shared) ||
         std::ranges::any_of(footprint.writes, shared);
}

// What `make_work` throws goes to the callback, as every other failure does.
template <typename MakeWork>
void SubmitWork(client::Router& router, const MakeWork& make_work, Callback<ProgramResult> done,
                const CallOptions& options) {
  std::unique_ptr<client::Work> work;
  try {
    work = make_work();
  } catch (const Error& error) {
    return done(Outcome<ProgramResult>(error));
  }
  client::Pipeline::Submit(router, std::move(work), std::move(done), options);
}

// Nothing if the product fails in time. It changes no buffer, so a unary call can then try again,
// with the retries and the errors that a blocking call has.
std::optional<ProgramResult> TryOnStream(client::Router& router, const Program& product,
                                         const CallOptions& options) {
  const auto promise = std::make_shared<std::promise<Outcome<ProgramResult>>>();
  SubmitWork(
      router, [&] { return std::make_unique<client::ProductWork>(product); },
      [promise](Outcome<ProgramResult> outcome) { promise->set_value(std::move(outcome)); },
      options);
  Outcome<ProgramResult> outcome = promise->get_future().get();
  if (outcome.ok()) return std::move(outcome.value());
  if (outcome.error().code() == ErrorCode::kDeadlineExceeded) throw Error(outcome.error());
  return std::nullopt;
}

}  // namespace

struct Client::Impl : client::Router {
  using Router::Router;

  client::Crowd crowd;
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
  const CallContext context(options);
  const client::Crowd::Member member(impl_->crowd);
  if (member.should_share() && client::ProductWork::Suits(program, options)) {
    if (auto result = TryOnStream(*impl_, program, options)) return *std::move(result);
  }
  client::ProgramWork work(program, options);
  if (UsesSharedMemory(work.footprint())) return Submit(program, options).get();
  if (client::SuitsPanels(program, options)) {
    auto result = impl_->Run(
        Needs::Of(work.footprint()), context.deadline,
        [&](Instance& instance) { return client::RunInPanels(instance, program, context); });
    if (result) return *std::move(result);
  }
  return client::RunBlocking(*impl_, work, context);
}

void Client::Submit(Program program, Callback<ProgramResult> done, const CallOptions& options) {
  const auto make_work = [&]() -> std::unique_ptr<client::Work> {
    if (client::ProductWork::Suits(program, options)) {
      return std::make_unique<client::ProductWork>(std::move(program));
    }
    return std::make_unique<client::ProgramWork>(std::move(program), options);
  };
  impl_->crowd.NoteSubmit();
  SubmitWork(*impl_, make_work, std::move(done), options);
}

PreparedProgram Client::Prepare(Program program, const CallOptions& options) {
  const CallContext context(options);
  PreparedProgram result;
  result.prepared_ = std::make_shared<client::Prepared>(std::move(program));
  client::Prepared& prepared = *result.prepared_;
  impl_->Run(Needs::Of(prepared.manifest()), context.deadline, [&](Instance& instance) {
    result.returning_steps_ =
        prepared.PrepareOn(instance, prepared.DetoursFor({}, instance), context)->returning_steps;
  });
  return result;
}

PreparedResult Client::Run(const PreparedProgram& program, std::vector<Matrix> inputs,
                           const CallOptions& options) {
  client::PreparedWork work(program.prepared_, inputs, program.repeat_);
  if (UsesSharedMemory(work.footprint())) return Submit(program, std::move(inputs), options).get();
  ProgramResult result = client::RunBlocking(*impl_, work, CallContext(options));
  return {program.returning_steps_, std::move(result.results), std::move(result.stats)};
}

void Client::Submit(const PreparedProgram& program, std::vector<Matrix> inputs,
                    Callback<PreparedResult> done, const CallOptions& options) {
  const auto make_work = [&] {
    return std::make_unique<client::PreparedWork>(program.prepared_, std::move(inputs),
                                                  program.repeat_);
  };
  auto with_steps = [steps = program.returning_steps_,
                     done = std::move(done)](Outcome<ProgramResult> outcome) mutable {
    if (!outcome.ok()) return done(Outcome<PreparedResult>(outcome.error()));
    auto& [results, stats] = outcome.value();
    done(Outcome<PreparedResult>({std::move(steps), std::move(results), std::move(stats)}));
  };
  impl_->crowd.NoteSubmit();
  SubmitWork(*impl_, make_work, std::move(with_steps), options);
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
  return impl_->Run({.keeps = true}, context.deadline, [&](Instance& instance) {
    return client::Put(instance, matrix, BufferSpec().lease, context);
  });
}

Matrix Client::Fetch(const Matrix& matrix, const CallOptions& options) {
  if ((matrix.window && !matrix.scales) || std::holds_alternative<ViewRef>(matrix.source)) {
    return Run(Convert{.input = matrix}, options).output;
  }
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
